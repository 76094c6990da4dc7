"""A worker's seat in a session: its one wait loop, and the duties that the coordinator hands it there.

Starting, resuming, joining, rejoining and rolling back all come down to these duties.
"""

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import xxhash
from msgspec import structs

from paceline.checkpoint.contents import Contents
from paceline.coordinator.link import LEFT_BEHIND, RetiredError
from paceline.coordinator.relay import Store, find_store
from paceline.data import batch
from paceline.errors import ClusterError, JobError, PacelineError, PacelineWarning, RestartRequired, public_name
from paceline.protocol import messages as m
from paceline.protocol.journal import Progress
from paceline.session.origin import Origin, read_or_newer
from paceline.session.saving import SavedJournal, Whole, Writer
from paceline.session.script import Phase, Script
from paceline.session.table_keeping import Holding, as_data, from_data
from paceline.storage.retention import Retention
from paceline.strategies.base import Engine, Unavailable
from paceline.tensors import codec, tree
from paceline.tensors.replica import SharedState
from paceline.tensors.tables.rows import RowsLost
from paceline.tracing import phases

_log = logging.getLogger("paceline")
_LARGEST_LEFT = 256 << 20
"""Bytes of a cut model's final weights that are left with the coordinator, for a script that is restarted later."""
Wants = Literal["batch", "step", "look", "close"]


class Seat:
    def __init__(self, opening: m.Open, engine: Engine, script: Script, origin: Origin, retention: Retention) -> None:
        self.engine, self.script = engine, script
        self.writer = Writer(engine.link, lambda: self.store, retention) if opening.terms.directory else None
        self.link, self.replica, self.terms = engine.link, engine.replica, opening.terms
        self.place = m.START
        self.step = 0
        """The global step as the script should see it; during a replay, as it was then."""
        self.adoptions = 0
        """How often the state was replaced, which makes a gradient in the making worthless."""
        self.idle: Callable[[], None] | None = None
        self.before_gathering: Callable[[], None] = lambda: None
        self._opening, self._origin = opening, origin
        self._in_step_with: int | None = None
        """The last step at which this worker had the session's state; None while it has only its own."""
        self._sat_out: int | None = None
        """The last step that it followed without a gradient, after which it had the model at least."""
        self._held: tuple[int, SharedState] | None = None
        self._holding, self._journal = Holding(), SavedJournal()
        self._has_final = False
        engine.at_home = lambda path: self.store.at_home(path)

    @cached_property
    def store(self) -> Store:
        """Only for a session with a directory, once it has a founder."""
        home, coordinator = self._opening.home, self.engine.context.cluster.coordinator
        assert home is not None
        found = coordinator and find_store(self.link.errand, coordinator, home, self._opening.session)
        return found or Store(home, home)

    def open(self) -> None:
        opened = self.call(self._opening)
        if not (isinstance(opened, m.Opened) and opened.replaying):
            self.wait("look")
        self.step = self.link.view.step

    def call(self, body: m.Body) -> m.Answer:
        """For requests that mean the same from a new incarnation."""
        while True:
            try:
                return self.link.call(body)
            except RetiredError:
                self.rejoin()

    def rejoin(self) -> None:
        if self.terms.mode.ranks:
            raise RestartRequired(LEFT_BEHIND)
        _log.warning("The job went on without this worker, which was out of reach. It joins again.")
        self.engine.close()
        self._journal = SavedJournal()  # A coordinator that has lost its log numbers histories anew.
        view, journal = self.link.view, self.link.journal
        in_step = journal is not None and view.current and journal.step == self._in_step_with
        memory = m.Memory(view.history, view.stop_at, journal if in_step else None)
        while True:
            with suppress(RetiredError):
                self.link.enter()
                self.link.call(structs.replace(self._opening, memory=memory))
                return

    def follow(self) -> None:
        """Takes in an answer's view, once the replica is up to date with it."""
        view = self.link.view
        if view.current:
            self.script.advance(view.updates)
            self._in_step_with = view.step

    def wait(self, wants: Wants, refresh: bool = True, **details: Any) -> m.Answer:
        """Parks until the coordinator lets this worker go on: with a Deal, an End, Ok or Closed."""
        place = m.END if wants == "close" else self.place
        request, adoptions = m.Next(place, wants, **details), self.adoptions
        while True:
            asked, request = request, m.Next(place, wants, request.reading)
            try:
                phases.enter("wait")
                answer = self.link.call(asked, self.idle)
                phases.enter("exchange")
                if isinstance(answer, m.Deal | m.Ok) or (isinstance(answer, m.End) and answer.live):
                    if refresh or self.adoptions != adoptions:
                        self.engine.refresh()
                    self.follow()
                    return answer
                if isinstance(answer, m.Conclude):
                    answer = self._carry_out(self._conclude)
                    self._has_final = not self._has_tables_on_servers
                if isinstance(answer, m.Closed):
                    self._take_final(answer, wants)
                if isinstance(answer, m.End | m.Closed):
                    return answer
                self._carry_out(lambda: self._on_duty(answer, request))  # noqa: B023
            except RetiredError:
                self.rejoin()
            except Unavailable:
                pass

    def freeze(self, with_optimizers: bool) -> tuple[SharedState, Progress]:
        """The shared state and the progress at one point. Raises Unavailable during a recovery."""
        read, progress = self._freeze(with_optimizers)
        return read(), progress

    def gather(self) -> Callable[[], Whole]:
        """Fixes the whole state as of now. Any thread may fetch it, which may raise Unavailable too."""
        self.before_gathering()
        read, progress = self._freeze(with_optimizers=True)
        if not self.link.view.current:
            raise Unavailable
        self.script.advance(progress.updates)
        progress.loops = dict(self.script.loops)  # Other workers may have finished an epoch that this one has not.
        script = self._capture()
        return lambda: Whole(read(), script, progress)

    def replace_held_weights(self, weights: dict[str, Any]) -> None:
        """The copy that is held is what a lost server would be filled from, and the next checkpoint too."""
        if self._held:
            self._held = (self._held[0], replace(self._held[1], weights=weights))

    def release_held(self) -> None:
        self._held = None

    def close(self) -> None:
        self._held = None
        self._holding.release()

    @property
    def _has_tables_on_servers(self) -> bool:
        return self.terms.mode.servers and bool(self.replica.inventory.tables)

    def _freeze(self, with_optimizers: bool) -> tuple[Callable[[], SharedState], Progress]:
        if self.writer:  # A server keeps one snapshot for each worker, and one of its tables.
            self.writer.wait() if with_optimizers and self._has_tables_on_servers else self.writer.wait_until_fetched()
        held, journal = self._held, self._journal
        frozen = self.call(m.Freeze(held[0] if held else None, with_optimizers, journal.told))
        if not isinstance(frozen, m.Frozen) or frozen.news is None or journal is not self._journal:
            raise Unavailable
        progress = journal.update(frozen.news, self.link.view.history)
        if held and held[0] == progress.step:
            return lambda: held[1], progress
        return self.engine.snapshot_later(with_optimizers), progress

    def _capture(self, with_mark: bool = True) -> dict[str, Any]:
        return self.script.capture(self.place.call, Phase.HAND_FED if self.place.after else Phase.INSIDE, with_mark)

    def _carry_out(self, duty: Callable[[], Any]) -> Any:
        """A duty that fails would fail on any worker, so all hear of it."""
        try:
            return duty()
        except ClusterError:
            raise  # But this is about what this worker can reach.
        except PacelineError as error:
            with suppress(PacelineError, RetiredError):
                self.link.call(m.Fail(public_name(error), str(error)))
            raise

    def _on_duty(self, duty: m.Answer, request: m.Next) -> None:
        match duty:
            case m.Reduce():
                self.engine.sit_out(duty)
                self._sat_out = self.link.view.step
            case m.Restore():
                self.link.call(m.Restored(duty.ticket, self._restore(duty.step)))
                self.adoptions += 1
            case m.Hold():
                shared, progress = self.freeze(with_optimizers=True)
                self._holding.hold(shared, self.store.url, progress.step)
                self._held, request.done = (progress.step, shared), duty.ticket
            case m.Share():
                self.follow()
                self.link.put("parcel", self._key(duty.ticket), self._parcel(duty.model))
                request.done = duty.ticket
            case m.CatchUp():
                self._catch_up(duty, request)
                self.adoptions += 1

    def _restore(self, step: int | None) -> Progress | None:
        if self._held and self._held[0] == step:
            self.engine.found(self._held[1])
            return None
        if step is not None and step == self._in_step_with and not self.terms.mode.servers:
            return None
        if self.writer:
            self.writer.wait()
            if step is not None and step == self._sat_out and not self.writer.newest():
                self._warn_of_missed_steps()
                return None
        shared, progress = self._newest_state(step)
        if self.terms.mode.anchored:
            self._held = (progress.step, shared or self.replica.export(with_optimizers=True))
        self.engine.found(shared)
        return progress

    def _newest_state(self, step: int | None) -> tuple[SharedState | None, Progress]:
        newest = self._origin.find(self.store.url if self._opening.home else None, bool(self.replica.optimizers))
        if newest is None:
            if self._in_step_with or (step and self.adoptions):
                lost = "A server" if self.terms.mode.servers else "Every worker that had the model"
                raise JobError(
                    f"{lost} was lost after step {step or self._in_step_with}, and there is no checkpoint to go back "
                    "to. Give the Session a `directory`; with servers, `--copies 2` also avoids the loss."
                )
            if step:
                warnings.warn(
                    f"Every worker was lost at step {step} with no checkpoint, so training starts again.",
                    PacelineWarning,
                    stacklevel=2,
                )
            self._origin.start_afresh(self.replica)
            return None, Progress(updates=[0] * len(self.replica.optimizers))
        path, contents = newest
        self.replica.inventory.check(contents.weights, f"The checkpoint {path}")
        if not self.replica.optimizers:
            of_weights_alone = {"now": {"extra": contents.weights, "objects": {}}}
            self.script.adopt_objects(contents.state.get("script", of_weights_alone))
            return SharedState(contents.weights, []), Progress(contents.step)
        whole = Whole.of(contents)
        self.script.check(whole.script, f"The checkpoint {path}")
        self.script.adopt(whole.script, generators=True)
        for other in whole.shared.strategy.keys() - {self.terms.strategy.partition(":")[0]}:
            warnings.warn(
                f"{path} has the state of the center's optimizer under the strategy {other}. Under "
                f"{self.terms.strategy} that is reset, and everything else resumes. To keep it, use {other}.",
                PacelineWarning,
                stacklevel=2,
            )
        _log.info(
            "%s step %d, from %s",
            "Resuming at" if step is None else f"Going back from step {step} to",
            whole.progress.step,
            path,
        )
        return whole.shared, whole.progress

    def _parcel(self, with_model: bool) -> bytes:
        parcel: dict[str, Any] = {"script": self._capture(with_mark=False)}
        if self.terms.mode.ranks:  # Each worker has its own pieces.
            return tree.dumps(parcel)
        if with_model:
            shared, entries = self.engine.export(with_optimizers=True, copy=False), self.replica.inventory.entries
            # A forward pass may have changed the buffers for a step that is not decided yet.
            shared.weights |= {
                entries[index].name: value for index, value in self.engine.shared.buffers.remembered().items()
            }
            parcel["shared"] = (shared.weights, shared.optimizers, shared.strategy)
        elif not self.terms.mode.servers:
            parcel["digest"] = self._digest()
        return tree.dumps(parcel)

    def _catch_up(self, duty: m.CatchUp, request: m.Next) -> None:
        self._held = None
        if duty.parcel is None:
            if self.terms.stateful and self._in_step_with is not None:
                self._warn_of_missed_steps()
            elif self.terms.stateful:
                warnings.warn(
                    "No worker that had this job's `state` and hook states is left, so they start afresh. "
                    "Give the Session a `directory`.",
                    PacelineWarning,
                    stacklevel=2,
                )
        elif data := self.link.get("parcel", self._key(duty.parcel)):
            parcel = tree.loads(data)
            self.script.adopt(parcel["script"], generators=False)
            if "shared" in parcel:
                self.engine.overwrite(SharedState(*parcel["shared"]))
            # A script that clamps its weights has not done so for the steps that it sat out.
            request.needs_model = "digest" in parcel and parcel["digest"] != self._digest()
        else:
            return
        request.done = duty.ticket

    def _warn_of_missed_steps(self) -> None:
        warnings.warn(
            f"This worker has had no slice since step {self._in_step_with or 0}, and those that had one are lost. The "
            f"model goes on from step {self.link.view.step}; `state` and hook states lack what the script did to "
            "them in between.",
            PacelineWarning,
            stacklevel=2,
        )

    def _conclude(self) -> m.Answer:
        alone = self.engine.context.cluster.coordinator is None
        if alone and not (self.writer or self.terms.mode.ranks):
            return self.link.call(m.Finish(""))
        self.script.finish()
        whole = self.gather()()
        whole.progress.forget_last_results()
        contents = whole.contents(self.replica.inventory)
        try:
            # Under this incarnation's name, so that an old chief that wakes cannot replace it.
            where = self.writer.write(contents) if self.writer else self._key(self.link.name)
            if not (self.writer or alone):
                tensors, tables = as_data(contents.weights, warn=bool(self.replica.optimizers))
                if self.terms.mode.ranks and sum(t.nbytes for t in batch.tensors(tensors)) > _LARGEST_LEFT:
                    tensors, contents.state["optimizers"] = {}, []
                self.link.put("final", where, tree.dumps((contents.step, tensors, tables, contents.state)))
        except RowsLost:
            raise Unavailable from None
        finally:
            if (self.terms.mode.servers or self.terms.mode.period) and not self._has_tables_on_servers:
                self.engine.overwrite(whole.shared)
        if not where:
            raise Unavailable
        self.engine.conclude(whole.shared)
        return self.link.call(m.Finish(self.store.at_home(where) if self.writer else where))

    def _take_final(self, closed: m.Closed, wants: Wants) -> None:
        in_step = self.terms.mode.quorum is None and not self.terms.mode.period and self.link.view.current
        if self._has_final or (in_step and not self.terms.mode.servers):
            return
        whole = None
        if self.writer:
            whole = Whole.of(read_or_newer(self.store.reach(closed.where), self.store.url, self._origin.maps))
        elif data := self.link.get("final", closed.where):
            step, tensors, tables, state = tree.loads(data)
            whole = Whole.of(Contents(step, tensors | from_data(tables), state))
        if whole is None or not (whole.shared.weights or self.engine.is_final or not self.replica.inventory.entries):
            raise JobError("The coordinator has lost this session's final weights. Give the Session a `directory`.")
        if not self.engine.is_final:
            self.engine.overwrite(whole.shared)
        if not in_step:
            self.script.adopt(whole.script | {"mark": None} if wants == "close" else whole.script, generators=False)
        for table in self.replica.inventory.tables:
            table.remote = None
        self._has_final = True

    def _digest(self) -> str:
        hasher = xxhash.xxh3_64()
        for parameter in self.engine.shared.inventory.parameters:
            for chunk in codec.chunks(tree.packed(parameter)):
                hasher.update(chunk)
        return hasher.hexdigest()

    def _key(self, name: int | str) -> str:
        return f"{self._opening.session}/{name}"
