"""Calls a session's hooks, with the state that the last chief's had."""

from paceline.hooks.base import Hooks, HookSession
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.session.framework import Framework
from paceline.session.gate import Gate
from paceline.worker.driver import run


class HookRunner:
    """`session` is what the hooks get."""

    def __init__(
        self, hooks: Hooks, session: HookSession, protocol: WorkerProtocol, gate: Gate, framework: Framework
    ) -> None:
        self._hooks = hooks
        self._has_hooks = bool(hooks)
        self._session = session
        self._protocol = protocol
        self._gate = gate
        self._framework = framework

    def fire(self, event: str, *arguments: object) -> None:
        """Calls the method `event` of each hook that runs on this worker."""
        if self._has_hooks:
            view = self._protocol.view
            with self._framework.around_hooks(event, arguments):
                leading = view.chief if event == "end" else view.leader
                self._call(event, leading, leading, arguments)

    def after_save(self, path: str) -> None:
        """The worker that wrote the checkpoint tells all its hooks, whether or not it leads."""
        self._call("after_save", self._protocol.view.leader, True, (path,))

    def _call(self, event: str, leading: bool, calls_all: bool, arguments: tuple[object, ...]) -> None:
        handover = self._protocol.hook_handover
        if handover.is_needed:
            run(handover.before_hooks(leading))
        with self._gate.lent():
            self._hooks.fire(event, self._session, calls_all, *arguments)
        if handover.is_needed:
            run(handover.after_hooks(leading))
