"""The `epochs` loop."""

import logging
from collections.abc import Generator

from paceline.errors import UsageError
from paceline.protocol.worker.protocol import WorkerProtocol
from paceline.step.loader import Loader
from paceline.step.transaction import Transaction
from paceline.worker.driver import run

_log = logging.getLogger("paceline")


class EpochNumbers:
    """Asks the worker protocol which epochs the script is to run."""

    def __init__(self, protocol: WorkerProtocol, loader: Loader, transaction: Transaction) -> None:
        self._protocol = protocol
        self._loader = loader
        self._transaction = transaction
        self._is_open = False

    def below(self, count: int) -> Generator[int, None, None]:
        """The numbers below `count` of the epochs whose body has not finished."""
        if self._is_open:
            raise UsageError("`epochs` loops cannot be nested. Use `range` for the outer one.")
        epochs, membership = self._protocol.epochs, self._protocol.membership
        loop, opening = run(epochs.enter())
        if loop.finished:
            self._loader.leave()
            epochs.skip(loop, opening)
        if 0 < count <= loop.finished and membership.view.leader:
            _log.warning(
                "The run has finished %d epochs of this `epochs` loop already, so the loop trains nothing. To train on "
                "new data, call batches(data, epochs=%d, resume=True) in its place.",
                loop.finished, count,
            )  # fmt: skip
        self._is_open = True
        try:
            for epoch in range(loop.finished, count):
                if not run(epochs.begin(epoch)):
                    return
                self._seed(membership.point.call, epoch)
                yield epoch
                self._loader.leave()
                self._transaction.send_leftovers()
                if not run(epochs.finish()):
                    return
            self._seed(membership.point.call, count)
        except GeneratorExit:
            epochs.break_out()
            raise
        finally:
            self._is_open = False
            epochs.end()

    def _seed(self, calls: int, epoch: int) -> None:
        """A script that has skipped to here must draw what the others draw."""
        if calls:
            self._transaction.seeding.between_calls(calls, epoch)
