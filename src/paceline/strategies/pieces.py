"""The engine of a model that is cut across workers, each of which updates its own pieces."""

from typing import Any

from torch import Tensor, nn

from paceline.errors import UsageError
from paceline.hybrid.body import Body
from paceline.hybrid.crew import Crew
from paceline.hybrid.custody import Custody
from paceline.hybrid.modules import Overrides, is_called
from paceline.hybrid.runner import Runner
from paceline.protocol import messages as m
from paceline.strategies.base import Context, Engine
from paceline.tensors import rules
from paceline.tensors.inventory import own_name
from paceline.tensors.replica import SharedState, decode_rates


class Pieces(Engine):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.plan is not None
        self._layout, birth = context.plan.layout, context.plan.birth
        self._crew = Crew(self.link, context.cluster, context.settings, context.device, context.session)
        self._custody = Custody(self._crew, self._layout, self.replica, birth, context.device)
        self.runner: Runner = Runner(self._crew, self._custody, self._layout, self.replica)
        self._door = Overrides()
        if is_called(model := self._layout.model):
            self._door.wrap(model, self.runner.call)
        self._hooks = [model.register_state_dict_post_hook(lambda *given: self._whole_state_dict(*given))]
        self._hooks += [optimizer.register_state_dict_pre_hook(_refuse_pieces) for optimizer in self.replica.optimizers]

    @property
    def traffic(self) -> tuple[int, int]:
        return self._crew.sent, self._crew.sent

    @property
    def is_final(self) -> bool:
        return self._custody.is_whole

    def exchange(self, ready: m.Ready) -> m.Decision:
        while True:
            answer = self.link.call(ready)
            if isinstance(answer, m.Reduce):
                answer = self._take_part(answer)
            if isinstance(answer, m.Decision):
                return answer

    def sit_out(self, reduce: m.Reduce) -> None:
        self._take_part(reduce)

    def refresh(self) -> None:
        pass

    def found(self, state: SharedState | None) -> None:
        self._custody.found(state or self.replica.export(with_optimizers=True, copy=False))

    def snapshot(self, with_optimizers: bool) -> SharedState:
        return self._custody.gather(with_optimizers)

    def expect_snapshot(self) -> None:
        """It goes to files."""

    def weights(self) -> SharedState:
        return self.snapshot(with_optimizers=False)

    def digest(self) -> str | None:
        return None if self.is_final else self._custody.digest()

    def conclude(self, state: SharedState) -> None:
        self._custody.join(state)

    def overwrite(self, state: SharedState) -> None:
        self._custody.become(state)

    def homes(self) -> dict[str, list[str]]:
        inventory, body = self.replica.inventory, self._custody.body
        names = [entry.name for entry in inventory.entries[: len(inventory.parameters)]]
        if body is None:
            return {name: ["worker 0, until the first batch"] for name in names}
        return {name: holding.homes() for name, holding in zip(names, body.holdings, strict=True)}

    def drawing(self) -> str:
        return self._layout.draw(self._custody.body.cuts if self._custody.body else None)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        finished = self.is_final
        self._custody.close()
        self._door.undo()
        self._crew.close(finished)

    def _take_part(self, reduce: m.Reduce) -> m.Answer:
        assert self._custody.body is not None
        with self._custody.body.guards.down():
            return self._update(self._custody.body, reduce)

    def _update(self, body: Body, reduce: m.Reduce) -> m.Answer:
        runner = self.runner
        with self._crew.together():
            gradients, squares = body.sum_gradients(reduce.optimizers, runner.unit / reduce.weight)
            buffers = self._changed_buffers(reduce.share)
        answer = self.link.call(m.Vote(reduce.round, squares, *self.traffic))
        runner.is_undecided, runner.last_weight = False, reduce.weight
        if not isinstance(answer, m.Decision) or answer.reason:
            self.replica.buffers.restore()
            return answer
        if answer.rates is not None:
            self.replica.set_groups(decode_rates(answer.rates), add_missing=not reduce.share)
        self.replica.apply(reduce.optimizers, gradients, answer.scale)
        self.replica.clear_gradients()
        body.after_update()
        if buffers:
            self.replica.merge_buffers(buffers)
        self.replica.buffers.remember()
        return answer

    def _changed_buffers(self, share: float) -> dict[int, list[rules.Term]]:
        """A stage's changes count for all the examples of its pipeline."""
        if not self.replica.inventory.buffers:
            return {}
        everyones = self._crew.world.everyones((share, self.replica.buffers.changed()))
        terms: dict[int, list[rules.Term]] = {}
        for rank, (_, theirs) in enumerate(everyones):
            if weight := sum(everyones[other][0] for other in self._layout.grid.line("stage", rank)):
                for index, value in theirs.items():
                    terms.setdefault(index, []).append((value, weight))
        return terms

    def _whole_state_dict(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        """So that whatever saves the model gets its weights, and not this worker's pieces."""
        is_cut = self.link.view.history > 0 and not self.is_final
        if module is self._layout.model and is_cut and not self._crew.is_together:
            inventory, whole = self.replica.inventory, self.weights().weights
            for key, value in state.items():
                if isinstance(value, Tensor) and (name := own_name(key.removeprefix(prefix))) in inventory.names:
                    state[key] = whole[inventory.entries[inventory.names[name]].name]


def _refuse_pieces(optimizer: object) -> None:
    raise UsageError(
        "The optimizer has only this worker's pieces of its state while the Session is open. Use session.save(), "
        "or call state_dict() after the Session has closed."
    )
