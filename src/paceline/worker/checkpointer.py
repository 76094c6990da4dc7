"""Starts checkpoints between steps, reports those that are complete, and leaves after SIGTERM."""

from collections.abc import Callable

from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.worker.checkpoint_writer import CheckpointWriter
from paceline.worker.driver import run
from paceline.worker.shutdown import Shutdown


class Checkpointer:
    """Does nothing in a session that writes no checkpoints, which has no `writer`."""

    def __init__(
        self,
        protocol: WorkerProtocol,
        writer: CheckpointWriter | None,
        shutdown: Shutdown,
        after_save: Callable[[str], None],
    ) -> None:
        self._protocol = protocol
        self._writer = writer
        self._shutdown = shutdown
        self._after_save = after_save

    def between_steps(self) -> None:
        """Once the script has done all that follows a step."""
        if self._writer:
            protocol = self._protocol
            if self._shutdown.received and (protocol.is_active or self._shutdown.is_overdue):
                run(protocol.work.leave())
            if protocol.saving.is_requested or protocol.view.save:
                run(protocol.saving.save_if_due())
            self.announce()

    def leave_if_overdue(self) -> None:
        """For long work that waits for nobody, such as an evaluation."""
        if self._shutdown.is_overdue:
            run(self._protocol.work.leave())

    def announce(self) -> None:
        """Tells the hooks of each checkpoint that has been published since the last call."""
        for path in self._writer.published() if self._writer else ():
            self._after_save(path)
