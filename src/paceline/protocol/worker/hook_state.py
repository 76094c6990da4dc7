"""Hands the state of chief-only hooks from one chief to the next, through the coordinator."""

from paceline.protocol import messages as m
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.ports import Operation, Ports


class HookHandover:
    """The session calls `before_hooks` and `after_hooks` around each event, if `is_needed`."""

    def __init__(self, membership: Membership, ports: Ports) -> None:
        self._membership = membership
        self._script = ports.script
        self.is_needed = ports.chief_hooks_keep_state and not ports.is_alone
        self._known: bytes | None = None
        """What the coordinator had when we last spoke of it."""
        self._led_since: int | None = None

    def before_hooks(self, leading: bool) -> Operation[None]:
        """Fetches the state if this worker has just begun to lead, or its own was replaced."""
        if leading and self._led_since != self._membership.loads:
            self._known = None
            yield from self.take_over()
        self._led_since = self._membership.loads if leading else None

    def after_hooks(self, leading: bool) -> Operation[None]:
        """Leaves the state with the coordinator if it has changed."""
        if leading and (state := self._script.chief_hook_state()) != self._known:
            yield from self._membership.call(m.HookState(state))
            self._known = state

    def take_over(self) -> Operation[None]:
        """Also before a checkpoint, which another worker than the chief may write."""
        if self.is_needed:
            answer = yield from self._membership.call(m.HookState(None))
            if isinstance(answer, m.HookState) and answer.state is not None and answer.state != self._known:
                self._known = answer.state
                self._script.load_hook_state(answer.state)
