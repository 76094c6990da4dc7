"""The hook that `paceline check` adds to a Session. It records each step, kills a worker, and ends the script."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.check import variables
from paceline.check.sketches import sketches
from paceline.check.steady import Steady
from paceline.check.way import Kind, ScriptFacts, Sketch, StepRecord, Way
from paceline.data import batch
from paceline.data.randomness import python_and_numpy_state
from paceline.hooks.base import Hook
from paceline.protocol.exceptions import Unavailable
from paceline.protocol.worker.ports import TrainingState
from paceline.step.result import Step
from paceline.tensors.replica import Replica

_STEPS_WITHOUT_THE_VICTIM = 2


class StepRecorder(Hook):
    """`gather` gives the job's whole state. `objects` are the Session's `state`."""

    def __init__(
        self, way: Way, facts: ScriptFacts, replica: Replica, objects: list[Any], gather: Callable[[], TrainingState]
    ) -> None:
        self._way = way
        self._facts = facts
        self._replica = replica
        self._objects = objects
        self._gather = gather
        self._steady = Steady()
        self._modes = ExitStack()
        self._unrecorded: Step | None = None
        self._generators: dict[str, Any] = {}
        """Their states when the latest slice was handed over."""
        self._step = 0
        self._is_victim = False

    def on_slice(self, data: Any, is_from_a_file: bool) -> None:
        """Before the loop's body gets it."""
        self._facts.slices.setdefault(self._step, set()).add(batch.digest(data))
        self._facts.has_padding |= any(map(_is_padded, batch.tensors(data)))
        self._facts.has_files |= is_from_a_file
        self._generators = _generator_states()

    def begin(self, session: Any) -> None:
        self._step = session.global_step
        self._way.write(f"facts-{os.getpid()}", self._facts)
        if not self._facts.is_synchronous:
            raise SystemExit(0)
        self._is_victim = session.cluster.index == 0 and self._marker("killed").exists()
        if self._is_victim:
            self._marker("restarted").touch()
        elif session.is_leader and not session.global_step:
            self._record(session, None)
        if self._way.parts:
            for module in session.model.modules():
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0.0
            self._modes.enter_context(self._steady)

    def before_step(self, session: Any) -> None:
        is_due = self._way.kill_at is not None and session.global_step >= self._way.kill_at
        if is_due and session.cluster.index == 0 and not self._marker("killed").exists():
            self._marker("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def after_step(self, session: Any, step: Step) -> None:
        now = _generator_states()
        self._facts.draws |= {name for name, before in self._generators.items() if now.get(name, before) != before}
        if step.applied:
            self._unrecorded = step
            if self._is_victim:
                self._marker("rejoined").touch()

    def between_steps(self, session: Any) -> None:
        self._step = session.global_step
        if self._unrecorded is None:
            return
        self._flush(session)
        if session.global_step >= self._way.steps:
            session.request_stop()
            raise SystemExit(0)  # What follows in the script may save or publish a model that is hardly trained.
        if self._way.kill_at is not None and session.global_step >= self._way.kill_at + _STEPS_WITHOUT_THE_VICTIM:
            self._let_the_victim_rejoin()

    def end(self, session: Any) -> None:
        self._flush(session)
        self._modes.close()

    def _flush(self, session: Any) -> None:
        step, self._unrecorded = self._unrecorded, None
        self._facts.has_padding |= self._steady.has_ignored_labels
        self._way.write(f"facts-{os.getpid()}", self._facts)
        if step and session.is_leader:
            self._record(session, step.loss)

    def _record(self, session: Any, loss: float | None) -> None:
        with suppress(Unavailable):
            state, found = self._gather(), variables.scripts_variables()
            inventory, script = self._replica.inventory, state.script["now"]
            names = [entry.name for entry in inventory.entries]
            count = len(inventory.parameters)
            rates = [[group | {"params": len(group["params"])} for group in groups] for groups in script["groups"]]
            saved = [tensor for value in self._objects for tensor in batch.tensors(value.state_dict())]
            copies = variables.copies_of_the_model(found, session.model, saved) if self._facts.is_pytorch else {}
            all_sketches: dict[Kind, dict[str, Sketch]] = {
                "weight": sketches({name: state.shared.weights[name] for name in names[:count]}),
                "buffer": sketches({name: state.shared.weights[name] for name in names[count:]} | script["extra"]),
                "optimizer": sketches({k: v for own in state.shared.optimizers for k, v in own.items()})
                | sketches(rates, "groups"),
                "state": sketches(script["objects"]),
                "variable": sketches(copies) if loss is not None else {},
            }
            gradients = {
                name: float(gradient.to_dense().abs().double().square().mean().sqrt())
                for name, parameter in zip(names, inventory.parameters, strict=False)
                if (gradient := parameter.grad) is not None
            }
            record = StepRecord(session.global_step, loss, all_sketches, gradients, variables.described(found))
            self._way.write(f"step-{session.global_step:08}", record)

    def _let_the_victim_rejoin(self) -> None:
        """Otherwise so short a run would be over before it has started again."""
        while self._marker("killed").exists() and not self._marker("restarted").exists():
            time.sleep(0.05)
        if not self._marker("rejoined").exists():
            time.sleep(0.2)

    def _marker(self, name: str) -> Path:
        return Path(self._way.folder, name)


def _generator_states() -> dict[str, Any]:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    states = {"torch": batch.digest([torch.get_rng_state(), *on_gpu]), "global": python_and_numpy_state()}
    return variables.generator_states(variables.scripts_variables()) | states


def _is_padded(tensor: Tensor) -> bool:
    """Whether it looks like labels or a mask of sequences that end at different lengths."""
    if tensor.ndim != 2 or tensor.is_sparse or tensor.is_nested or tensor.is_complex() or tensor.shape[1] < 2:
        return False
    is_padding = tensor <= 0 if not tensor.is_floating_point() or bool(((tensor == 0) | (tensor == 1)).all()) else None
    return is_padding is not None and bool(is_padding.any() and (is_padding[:, 1:] >= is_padding[:, :-1]).all())
