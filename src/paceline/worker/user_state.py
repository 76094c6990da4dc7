"""The state that lives in a worker's script: rates, schedulers, `state`, hooks and random generators.

A restarted script runs its own code again, so its state is restored or replayed but never both: a
resume point holds the state as of one moment of the script, and is loaded when the replay gets there.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from paceline.errors import MismatchError, PacelineWarning, UsageError
from paceline.protocol.journal import Loop
from paceline.protocol.spec import Phase, ProgramPoint
from paceline.state import State
from paceline.tensors import tree
from paceline.tensors.replica import Replica
from paceline.worker.generators import ScriptGenerators
from paceline.worker.openings import Opening, capture_opening, load_opening
from paceline.worker.replayed_weights import ReplayedWeights
from paceline.worker.schedulers import Schedulers

_FIRST_CALL = -1
"""In place of an `epochs` loop's number: the opening of the script's first `batches` call."""


class ResumePoint(NamedTuple):
    """The script's state at one moment of its run."""

    call: int
    phase: int
    state: dict[str, Any]


class HookStates(Protocol):
    """The state of a session's hooks."""

    def have_state(self) -> bool: ...
    def state_dict(self, chief_only: bool = False) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class UserState:
    """The worker protocol's `ScriptPort`. It captures this state for a checkpoint or a peer, and loads it."""

    def __init__(
        self,
        replica: Replica,
        schedulers: Schedulers,
        objects: Mapping[str, Any],
        hooks: HookStates,
        is_local: bool,
        weights: ReplayedWeights,
        generators: ScriptGenerators,
    ) -> None:
        self._generators = generators
        self._weights = weights
        self._is_local = is_local
        """The schedule counts this worker's own steps."""
        self._replica = replica
        self.objects = objects
        self._hooks = hooks
        self._schedulers = schedulers
        self._updates = [0] * len(replica.optimizers)
        """What the schedulers have been advanced to."""
        self.loops: dict[int, Loop] = {}
        self._openings: dict[int, Opening] = {}
        """For each `epochs` loop, the state on which its next epoch began."""
        self._after_call: tuple[int, dict[str, Any]] | None = None
        """The last `batches` call that has ended, and the generators then. Its replay draws nothing."""
        self._own_rates = self._first_rates = self._rates()
        """Those with which this script opened its session, and the one that began the run."""
        self._is_replaying = self._is_closing = False
        """The script has entered one of Paceline's loops since it loaded a resume point; it has left the last."""
        self._due: ResumePoint | None = None
        self._settled: ResumePoint | None = None
        """The last point at which the script left Paceline's loops, if it has not trained since."""
        self._loaded: dict[str, Any] | None = None
        self._passed = (-1, -1)
        """The furthest call and phase that the script has come by."""
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise UsageError(
                    f"state[{name!r}] has no state_dict and load_state_dict. Wrap it in an object that has."
                )
            if any(value is scheduler for scheduler in schedulers.all):
                raise UsageError(f"state[{name!r}] is the `scheduler` too. Keep it in `state` only if you step it.")
        # This worker's optimizer never steps if there are servers, and has not yet during a replay.
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        tree.flatten(self._state() | {"hooks": hooks.state_dict()})  # Fail now, and not at the first save.

    @property
    def is_stateful(self) -> bool:
        """Whether some of it cannot be rebuilt from the model and the step."""
        return bool(self.objects) or self._hooks.have_state() or bool(self._replica.inventory.extra_state())

    @property
    def is_before_resume_point(self) -> bool:
        """The script is replaying code that had run when the checkpoint was taken."""
        return self._due is not None

    def advance(self, updates: Sequence[int]) -> None:
        """Steps each scheduler once for each update of its optimizer, on whichever worker that was made."""
        if self._schedulers.all and not self._is_local:
            self._schedulers.advance([now - before for before, now in zip(self._updates, updates, strict=True)])
        self._updates = [max(pair) for pair in zip(self._updates, updates, strict=True)]

    def advance_locally(self, optimizers: Sequence[int]) -> None:
        """Steps the schedulers of these optimizers, after a local step."""
        self._schedulers.advance([int(number in optimizers) for number in range(len(self._updates))])

    def settle(self, call: int, phase: Phase) -> None:
        """The script leaves one of Paceline's loops, so a checkpoint before its next step resumes from here."""
        self._passed = max(self._passed, (call, phase))
        if self._due is None:
            self._settled = ResumePoint(call, phase, tree.detach(self._state()))
            self._weights.settle()
            if phase == Phase.ENDED:
                self._after_call = (call, self._settled.state["random"])

    def train(self) -> None:
        """Training goes on from here, so any replay is over: a finished call may have been given more epochs."""
        if self._due:
            self._load_resume_point(self._due)
        self._settled = None
        self._weights.forget()

    def enter_loop(self) -> None:
        """The script begins a `batches` call or an epoch."""
        self._is_replaying = True

    def reach(self, call: int, phase: Phase) -> None:
        """Loads the resume point, if the replay has come as far."""
        self._passed = max(self._passed, (call, phase))
        if self._due and (call, phase) >= (self._due.call, self._due.phase):
            self._load_resume_point(self._due)
            self._weights.settle()
        elif self._due and self._after_call and (call, phase) == (self._after_call[0], Phase.ENDED):
            self._generators.follow(self._after_call[1])

    def begin_first(self, loop: int | None) -> None:
        """The script begins the first epoch of a loop, or with None its first `batches` call.

        A resumed one has had the checkpoint's `state` so far. The code that it is about to replay needs that of then.
        """
        number = _FIRST_CALL if loop is None else loop
        if self._due is None:
            self._openings[number] = capture_opening(self._replica, self.objects, self._generators)
        elif number in self._openings:
            load_opening(self._openings[number], self._replica, self.objects, self._generators, has_skipped=False)

    def finish_epoch(self, number: int, loop: Loop) -> None:
        """Records an epoch, and what the next one's opening code may read."""
        self.loops[number] = loop
        self._openings[number] = capture_opening(self._replica, self.objects, self._generators)

    def opening(self, number: int) -> bytes:
        """What `finish_epoch` recorded last, for another worker; empty if there is nothing."""
        return tree.dumps(self._openings[number]) if number in self._openings else b""

    def skip_epochs(self, number: int, loop: Loop, opening: bytes, is_current: bool) -> None:
        """Gives the script what the epochs that it skips had left: its resume point, or else their `opening`."""
        self.loops[number] = loop
        self.reach(loop.calls, Phase.EPOCH_ENDED)
        if opening and (self._due or not is_current):
            self._openings[number], before = tree.loads(opening), self._rates()
            load_opening(self._openings[number], self._replica, self.objects, self._generators, has_skipped=True)
            if self._due:
                self._warn_of_rates(before, self._has_schedule or self._own_rates != self._first_rates)

    def leave_epochs(self, number: int) -> None:
        """The script has decided to leave the loop. A new launch must see the `state` that made it."""
        if number in self._openings:
            self._openings[number] = self._openings[number] | {"objects": {}}

    def hold_weights(self) -> None:
        """After `load`, once the model has been loaded too."""
        if self._due:
            self._weights.hold(is_hand_fed=self._due.phase == Phase.HAND_FED)

    def undo_replayed_edits(self) -> None:
        """Before the weights are saved or sent, in case the replay has yet to reach its resume point."""
        if self._is_replaying:
            self._weights.undo()

    def close(self) -> None:
        """On every worker, when the script closes its session."""
        self._is_closing = True
        self.undo_replayed_edits()
        self._weights.finish()
        self.finish()

    def _load_resume_point(self, resume: ResumePoint) -> None:
        self._due = self._loaded = None
        before = self._rates()
        self._load(tree.detach(resume.state), whole=True)
        self._weights.resume()
        differ = any(a != b for pair in zip(before, self._rates(), strict=True) for a, b in zip(*pair, strict=False))
        self._warn_of_rates(before, self._has_schedule if resume.phase == Phase.EPOCH_ENDED else differ)

    @property
    def _has_schedule(self) -> bool:
        return any("initial_lr" in group for groups in self._replica.groups() for group in groups)

    def _rates(self) -> list[list[Any]]:
        return [[group.get("lr") for group in groups] for groups in self._replica.groups()]

    def _warn_of_rates(self, before: list[list[Any]], is_overridden: bool) -> None:
        if is_overridden and not (self._schedulers.all or self.objects):
            after = self._rates()
            warnings.warn(
                f"The checkpoint has learning rates {after} and this script has {before}; the checkpoint's are used. "
                "Pass a scheduler that steps with each update as `scheduler=`, and any other in `state=`, "
                "so that it resumes too.",
                PacelineWarning,
                stacklevel=2,
            )

    def has_passed_resume_point(self, point: ProgramPoint) -> bool:
        """After `load`: whether the script has run code that the loaded state has yet to go through."""
        return self._due is not None and max(self._passed, (point.call, -1)) >= (self._due.call, self._due.phase)

    def finish(self) -> None:
        """A script that closes before it reaches its resume point keeps all that it was opened with."""
        if self._loaded:
            self._load(self._loaded, whole=True, generators=False)

    def capture(self, point: ProgramPoint, for_peer: bool = False) -> dict[str, Any]:
        """A private copy, unless it is `for_peer`. Of the resume point it keeps what differs from the present."""
        now = self._state() if for_peer else tree.detach(self._state())
        here = ResumePoint(point.call, Phase.HAND_FED if point.after else Phase.INSIDE, now)
        resume = self._due or (None if for_peer else self._settled or here)
        return {
            "now": now,
            "hooks": tree.detach(self._hooks.state_dict()),
            "optimizers": [type(optimizer).__name__ for optimizer in self._replica.optimizers],
            "openings": dict(self._openings),
            "after call": self._after_call,
            "first rates": self._first_rates,
            "edits": self._weights.edits(self._is_closing) if resume else None,
            "mark": resume
            and (
                resume.call,
                int(resume.phase),
                {k: v for k, v in resume.state.items() if v is not now[k] and not tree.same(v, now[k])},
            ),
        }

    def check(self, captured: dict[str, Any], source: str) -> None:
        """Refuses what was captured with other optimizers or schedulers. `source` names it in the error."""
        ours = {
            "optimizers": [type(o).__name__ for o in self._replica.optimizers],
            "schedulers": len(self._schedulers.all),
        }
        theirs = {"optimizers": captured["optimizers"], "schedulers": len(captured["now"]["schedulers"])}
        for what in ours:
            if ours[what] != theirs[what]:
                raise MismatchError(
                    f"{source} has {what}: {theirs[what]}, and this Session has {ours[what]}. Use the same ones to "
                    "resume, or use a new directory and start from paceline.load_weights(...)."
                )

    def load(self, captured: dict[str, Any], generators: bool, is_early: bool = False) -> None:
        """`generators` only for the chief: on another worker they would repeat the chief's draws.

        A script that `is_early` keeps its own `State`: the code that it has yet to replay would count twice.
        """
        now, resume = captured["now"], captured["mark"]
        if is_early:
            now["objects"] |= {name: own.state_dict() for name, own in self.objects.items() if isinstance(own, State)}
        self._openings |= captured.get("openings", {})
        self._after_call = captured.get("after call")
        self._first_rates = captured.get("first rates", self._first_rates)
        self._weights.expect(captured.get("edits"))
        for state in (now, resume[2] if resume else {}):
            if not generators:
                state.pop("random", None)
        self._due = self._settled = self._loaded = None
        if resume and (resume[:2] != (0, Phase.HAND_FED) or now["loops"]):
            self._due = self._settled = ResumePoint(resume[0], resume[1], now | resume[2])
            self._loaded = now
        self._load(tree.detach(now) if self._due else now, whole=self._due is None, generators=self._due is None)
        self._hooks.load_state_dict(captured["hooks"])

    def load_objects(self, captured: dict[str, Any]) -> None:
        """For a session that only reads."""
        self._replica.inventory.set_extra_state(captured["now"]["extra"])
        for name, value in self.objects.items():
            if name in captured["now"]["objects"]:
                value.load_state_dict(captured["now"]["objects"][name])
            else:
                saved = list(captured["now"]["objects"])
                warnings.warn(
                    f"There is no saved state[{name!r}], so it starts afresh. Saved: {saved}.",
                    PacelineWarning,
                    stacklevel=2,
                )

    def chief_hook_state(self) -> bytes:
        """Of the hooks that run on the chief alone."""
        return tree.dumps(self._hooks.state_dict(chief_only=True))

    def load_hook_state(self, state: bytes) -> None:
        """From another chief's `chief_hook_state`."""
        self._hooks.load_state_dict(tree.loads(state))

    def _state(self) -> dict[str, Any]:
        inventory = self._replica.inventory
        return {
            "groups": self._replica.groups(),
            "trainable": self._replica.trainable(),
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers.all],
            "updates": self._updates,
            "objects": {name: value.state_dict() for name, value in self.objects.items()},
            "extra": inventory.extra_state(),
            "loops": {number: (loop.finished, loop.calls) for number, loop in self.loops.items()},
            "random": self._generators.save(),
        }

    def _load(self, state: dict[str, Any], whole: bool, generators: bool = True) -> None:
        """Unless `whole`, it leaves to the replay what the script itself may be about to do."""
        if whole or self._schedulers.all or self.objects:
            self._replica.set_groups(state["groups"], add_missing=whole)
        if whole:
            self._replica.set_trainable(state["trainable"])
        for scheduler, saved in zip(self._schedulers.all, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        self._updates = state["updates"]
        self.loops |= {number: Loop(*loop) for number, loop in state["loops"].items()}
        self.load_objects({"now": state})
        if generators and (saved := state.get("random")):
            self._generators.load(saved)
