"""Puts compression's residuals into a checkpoint, and takes them from one.

Residuals are owed to the model as a sum, whoever sends them. So a checkpoint has one sum, and on a resume one worker
takes all of it, which works for any number of workers.
"""

import warnings
from collections.abc import Iterator
from itertools import count
from typing import Any

import xxhash
from torch import Tensor

from paceline.backends.base import ModelState
from paceline.errors import PacelineWarning
from paceline.protocol.spec import SessionSpec
from paceline.tensors import tree


class SavedResiduals:
    """`StateStore` calls this. Only at the session's end can the writer have other workers' residuals than its own."""

    def __init__(self, model: ModelState, spec: SessionSpec) -> None:
        self._model = model
        self._context = model.context
        self._mode = spec.mode
        self._strategy = spec.strategy

    def hand_in(self) -> None:
        """Before this worker closes: leaves its residuals for the chief."""
        if (residuals := self._model.shared.residuals.export()) and self._context.cluster.coordinator:
            data = tree.dumps((self._stamp(), residuals))
            self._context.job.put("final", self._key(self._context.cluster.index), data)

    def capture(self, is_final: bool = False) -> dict[str, Any]:
        """The entry of a checkpoint's state, if there is one. Later steps do not change it."""
        sums = self._model.shared.residuals.export()
        for theirs in self._handed_in() if is_final and "compression" in self._strategy else ():
            for key, residual in theirs.items():
                ours = sums.get(key)
                sums[key] = residual if ours is None or ours.shape != residual.shape else ours.cpu() + residual
        if not sums:
            return {}
        return {"residuals": {"layout": self._layout(), "workers": self._context.cluster.num_workers, "sums": sums}}

    def restore(self, state: dict[str, Any], source: str) -> None:
        """On the worker that initializes the job, once the script has said which parameters train."""
        saved = state.get("residuals")
        if saved and saved["layout"] != self._layout():
            warnings.warn(
                f"{source} has what compression had left out under {saved['layout']['strategy']}. The strategy, the "
                "servers or the trained parameters differ now, so that is dropped, and everything else resumes.",
                PacelineWarning,
                stacklevel=2,
            )
            saved = None
        # Servers scale a term by its worker's share after it is sent. An all-reduce does so before.
        is_unscaled = saved and self._mode.servers and self._mode.is_lockstep
        scale = self._context.cluster.num_workers / saved["workers"] if saved and is_unscaled else 1.0
        self._model.shared.residuals.restore({key: r * scale for key, r in saved["sums"].items()} if saved else {})

    def _handed_in(self) -> Iterator[dict[str, Tensor]]:
        cluster = self._context.cluster
        for index in count():
            if index == cluster.index:
                continue
            if (data := self._context.job.get("final", self._key(index))) is not None:
                stamp, residuals = tree.loads(data)
                if stamp == self._stamp():
                    yield residuals
            elif index >= cluster.num_workers:  # Workers that have joined follow the listed ones.
                return

    def _stamp(self) -> tuple[int, int]:
        """Without servers, a worker that has closed takes part in the others' sums, and so sends its residuals."""
        view = self._context.job.view
        return view.history, 0 if self._mode.servers else view.step

    def _layout(self) -> dict[str, Any]:
        """What decides which elements a residual's key stands for."""
        replica = self._model.replica
        trained = [name for name, trains in replica.trainable().items() if trains]
        return {
            "strategy": self._strategy,
            "servers": self._context.cluster.num_servers if self._mode.servers else 0,
            "trained": xxhash.xxh3_64_hexdigest(repr((replica.inventory.digest, trained)).encode()),
        }

    def _key(self, index: int) -> str:
        return f"{self._context.session}/residuals {index}"
