"""Hands the state of chief-only hooks from one chief to the next, through the coordinator."""

from paceline.protocol import messages as m
from paceline.session.hook import Hooks
from paceline.session.seat import Seat
from paceline.tensors import tree


class Succession:
    def __init__(self, seat: Seat, hooks: Hooks) -> None:
        self._seat, self._hooks = seat, hooks
        self._is_needed = hooks.chief_keeps_state and seat.engine.context.cluster.coordinator is not None
        self._known: bytes | None = None
        """What the coordinator had when we last spoke of it."""
        self._led_since: int | None = None

    def before_hooks(self, leading: bool) -> None:
        if leading and self._led_since != self._seat.adoptions:
            self._known = None
            self.take_over()
        self._led_since = self._seat.adoptions if leading else None

    def after_hooks(self, leading: bool) -> None:
        if (
            leading
            and self._is_needed
            and (state := tree.dumps(self._hooks.state_dict(chief_only=True))) != self._known
        ):
            self._seat.call(m.HookState(state))
            self._known = state

    def take_over(self) -> None:
        """Also before a checkpoint, which another worker than the chief may write."""
        if self._is_needed:
            answer = self._seat.call(m.HookState(None))
            if isinstance(answer, m.HookState) and answer.state not in (None, self._known):
                self._known = answer.state
                self._hooks.load_state_dict(tree.loads(answer.state or b""))
