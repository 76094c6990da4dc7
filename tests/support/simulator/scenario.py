"""Draws a cluster, its scripts and its faults from a seed."""

from dataclasses import dataclass, replace
from random import Random

from msgspec import structs

from paceline.protocol import messages as m

RARE_POINTS = (
    "Initialize", "Initialized", "SendState", "LoadState", "CopyServerState", "Finalize", "Finish", "TakeSnapshot",
    "Reduce", "Vote", "AllReduceStats", "CollectiveRequest", "RunCollective", "Work", "Predict", "Merge", "Open",
    "Install", "Read", "Publish", "CopyShard", "MeasureNorm", "Next close", "Next step",
)  # fmt: skip
CUT_POINTS = (
    None, None, "in RunCollective", "after RunCollective", "in Reduce", "Vote", "in Ballot", "Summed", "Save",
    "Publish", "Connect", "in Connect", "in Copies", "Connected", "LoadState", "Finish",
)  # fmt: skip
PLAN_POINTS = (
    "Arrival",
    "in Reduce",
    "Ballot",
    "in Ballot",
    "in Ballot",
    "Summed",
    "Choice",
    "in Choice",
    "in Numbers",
)


@dataclass(frozen=True)
class Evaluate:
    pieces: int
    callers: str
    """ "all", "chief" or "odd"."""
    chief_first: bool
    known_length: bool
    predicts: bool


@dataclass(frozen=True)
class Save:
    callers: str


@dataclass(frozen=True)
class HandFed:
    counts: tuple[int, ...]
    """By worker index."""
    can_redo: bool
    """`step` and not `update`."""


@dataclass(frozen=True)
class Batches:
    length: int
    batch_size: int
    epochs: int
    ready: bool
    """Ready batches of three rows each, whose number is learnt by reading."""
    lookahead: int
    gan: bool
    reduces_stats: bool
    skip_batch: int | None
    """The whole batch with this position is skipped."""
    skip_slice: int | None
    nonfinite: int | None
    break_at: int | None
    stop_at: int | None
    every_third_step: Evaluate | Save | None


@dataclass(frozen=True)
class Epochs:
    count: int
    body: tuple[Batches | Evaluate | Save, ...]
    leaves_at: int | None = None
    """The epoch in which the script breaks out: after its body, or if it `leaves_first`, before."""
    leaves_first: bool = False


@dataclass(frozen=True)
class Files:
    """A `batches` call over Shards."""

    sizes: tuple[int, ...]
    batch_size: int
    epochs: int
    break_at = None


Statement = Batches | Files | Evaluate | Save | HandFed | Epochs


@dataclass(frozen=True)
class Program:
    spec: m.SessionSpec
    statements: tuple[Statement, ...]
    last_step: int | None
    save_every: int | None
    steps_itself: bool = False
    """It calls `backward` and `optimizer.step()`."""


@dataclass(frozen=True)
class Fault:
    kind: str
    delay: int
    """Ticks after the fault before."""
    point: str | None
    """Then it waits, for a while, until some task is at this point."""


@dataclass(frozen=True)
class Scenario:
    workers: int
    servers: int
    copies: int
    sessions: tuple[Program, ...]
    faults: tuple[Fault, ...]
    loss: float
    """The chance that a message is dropped, and that it is repeated."""
    heartbeats: float = 1.0
    """The chance that a report is sent before the next replaces it."""
    calls_model: bool = False
    """Under Hybrid, the scripts call the model themselves before each step."""


def draw(rng: Random) -> Scenario:
    workers, servers = rng.randint(1, 4), rng.choice([0, 0, 1, 2, 2, 3])
    copies = rng.randint(1, min(2, max(servers, 1)))
    sessions = tuple(_program(rng, number, workers, servers, copies) for number in range(rng.choice([1, 1, 2])))
    kinds = ["kill", "kill", "kill chief", "kill for good", "freeze", "freeze", "kill all", "coordinator"]
    kinds += ["interrupt", "terminate", "lose log"]
    kinds += ["kill ps"] * 4 + ["freeze ps", "drain ps"] if servers else ["collective"] * 2
    faults = tuple(
        Fault(
            rng.choice(kinds),
            rng.randrange(rng.choice([20, 100, 150 * (workers + servers)])),
            rng.choice(RARE_POINTS) if rng.random() < 0.4 else None,
        )
        for _ in range(rng.choice([0, 1, 2, 3, 4, 6]))
    )
    loss = rng.choice([0, 0.02, 0.1])
    # Drawn apart, so that a seed gives the same clusters and faults whatever is added here.
    extras = Random(repr(faults) + repr(sessions[0].statements))
    scenario = Scenario(workers, servers, copies, tuple(_varied(extras, program) for program in sessions), faults, loss)
    return scenario if servers else _steadier(extras, scenario)


def draw_resized(rng: Random) -> Scenario:
    """Servers join and leave. In half of the schedules nothing else goes wrong."""
    while True:
        scenario = draw(rng)
        if all(p.spec.mode.servers and p.spec.directory and not p.spec.mode.period for p in scenario.sessions):
            break
    sessions = tuple(
        replace(p, spec=structs.replace(p.spec, mode=structs.replace(p.spec.mode, takes_servers=True)))
        for p in scenario.sessions
    )
    faults = list(scenario.faults) * (rng.random() < 0.5)
    kinds = ["add ps", *rng.choices(["add ps", "remove ps", "remove ps"], k=rng.randint(0, 3))]
    for kind, place in zip(kinds[::-1], sorted(rng.randint(0, len(faults)) for _ in kinds)[::-1], strict=True):
        faults.insert(place, Fault(kind, rng.randrange(rng.choice([50, 400])), None))
    return replace(scenario, sessions=sessions, faults=tuple(faults))


def draw_cut(rng: Random) -> Scenario:
    """A cut model with replicas or copies, and faults that aim at its operations."""
    workers, size = rng.choice([(4, 2), (4, 2), (4, 4), (2, 2), (3, 3), (3, 1)])
    mode = m.Mode(False, ranks=workers, group_size=size, copies=2 if size == workers else rng.choice([1, 2]))
    program = _varied(rng, _program(rng, 0, workers, 0, 1, may_be_local=False))
    program = replace(program, spec=structs.replace(program.spec, mode=mode), steps_itself=rng.random() < 0.3)
    kinds = ["kill"] * 4 + ["freeze"] * 3 + ["kill chief", "kill for good", "terminate", "collective", "coordinator"]
    faults = tuple(
        Fault(rng.choice(kinds), rng.randrange(150 * workers), None) for _ in range(rng.choice([1, 1, 2, 3]))
    )
    scenario = _steadier(rng, Scenario(workers, 0, 1, (program,), faults, rng.choice([0, 0.05])))
    faults = tuple(replace(fault, point=rng.choice(CUT_POINTS)) for fault in faults)
    return replace(scenario, faults=faults, calls_model=rng.random() < 0.3)


def draw_silent(rng: Random) -> Scenario:
    """Any other scenario, with wrong gradients and flipped weights among its faults, or in their place."""
    scenario = rng.choice([draw, draw, draw_cut])(rng)
    kinds = rng.choice([["flip"], ["wrong"], ["wrong", "wrong"], ["flip", "wrong"]])
    faults = [Fault(kind, rng.randrange(200 * scenario.workers), None) for kind in kinds]
    faults += scenario.faults * (rng.random() < 0.6)
    rng.shuffle(faults)
    return replace(scenario, faults=tuple(faults))


def _steadier(rng: Random, scenario: Scenario) -> Scenario:
    """Most jobs without servers get calls that are long enough for a plan, and faults that aim at its votes."""
    if rng.random() < 0.25:
        return scenario

    def longer(statement):
        match statement:
            case Batches(ready=True):
                return replace(statement, length=statement.length + 6)
            case Batches():
                size = rng.choice([4, 10, 11])
                spots = ("skip_batch", "skip_slice", "nonfinite", "break_at", "stop_at")
                moved = {name: (at + 3) * size for name in spots if (at := getattr(statement, name)) is not None}
                return replace(statement, batch_size=size, length=(statement.length + 4) * size + size // 3, **moved)
            case Files():
                return replace(statement, sizes=(*(3 * size for size in statement.sizes), 23, 24))
            case HandFed():
                return replace(statement, counts=tuple(count + 5 for count in statement.counts))
            case Epochs():
                return replace(statement, body=tuple(map(longer, statement.body)))
        return statement

    sessions = tuple(replace(each, statements=tuple(map(longer, each.statements))) for each in scenario.sessions)
    faults = tuple(replace(f, point=rng.choice(PLAN_POINTS)) if rng.random() < 0.6 else f for f in scenario.faults)
    return replace(scenario, sessions=sessions, faults=faults, heartbeats=rng.choice([0, 0.2, 1]))


def _varied(rng: Random, program: Program) -> Program:
    """Perhaps with fixed slices, its own steps, and a last `epochs` loop that the script breaks out of."""
    *earlier, last = program.statements
    if isinstance(last, Epochs) and rng.random() < 0.6:
        last = replace(last, count=last.count + 2, leaves_at=last.count, leaves_first=rng.random() < 0.5)
    spec = structs.replace(program.spec, slices=rng.choice([0, 0, 0, 2, 5]))
    steps_itself = spec.mode.slices_batches and rng.random() < 0.4
    return replace(program, spec=spec, statements=(*earlier, last), steps_itself=steps_itself)


def _program(rng: Random, number: int, workers: int, servers: int, copies: int, may_be_local: bool = True) -> Program:
    directory = f"run-{number}" if rng.random() < 0.8 else None
    kinds = [(None, None)]
    if servers:
        kinds += [(None, None), (1, None), (1, rng.randint(0, 2)), (max(workers - 1, 1), 0)]
    on_servers = bool(servers) and rng.random() < 0.95
    quorum, staleness = rng.choice(kinds) if on_servers else (None, None)
    period = rng.choice([None, None, None, 1, 3]) if staleness is None and may_be_local else None
    ranks = workers if not (on_servers or period) and rng.random() < 0.35 else 0
    mode = m.Mode(on_servers, quorum, staleness, on_servers and copies == 1 and directory is not None, period, ranks)
    if ranks:
        apart = Random(repr(rng.getstate()))
        size = apart.choice([size for size in range(1, ranks + 1) if ranks % size == 0])
        mode = structs.replace(mode, group_size=size, copies=apart.choice([1, 2, 2, 3]))
    gan = rng.random() < 0.2 and not period
    spec = m.SessionSpec(
        mode, {}, "", 1 + gan, rng.choice([None, 1.0]), directory=directory, stateful=rng.random() < 0.3
    )

    def maybe(chance, value):
        return value if rng.random() < chance else None

    def shared():
        callers = rng.choice(["all", "all", "chief", "odd"])
        if directory and rng.random() < 0.3:
            return Save(callers)
        return Evaluate(rng.randint(0, 4), callers, rng.random() < 0.3, rng.random() < 0.7, rng.random() < 0.25)

    def batches():
        ready = rng.random() < 0.25
        length = rng.randint(1, 4) if ready else rng.randint(1, 10)
        spots = [maybe(chance, rng.randrange(length)) for chance in (0.15, 0.15, 0.1, 0.15, 0.04)]
        size, reduces_stats = 1 if ready else rng.randint(2, 6), quorum is None and not ranks and rng.random() < 0.2
        if not ready and not gan and rng.random() < 0.2:
            return Files(tuple(rng.choice([0, 1, 3, 7]) for _ in range(rng.randint(1, 4))), size, rng.choice([1, 2]))
        return Batches(
            length,
            size,
            rng.choice([1, 1, 2]),
            ready,
            rng.choice([0, 2]),
            gan,
            reduces_stats,
            *spots,
            maybe(0.2, shared()),
        )

    def hand_fed():
        counts = [rng.randint(0, 4) for _ in range(5)] if rng.random() < 0.7 else [3] * 5
        return HandFed(tuple(counts), rng.random() < 0.5)

    def epochs():
        return Epochs(rng.randint(1, 3), (batches(), shared())[: rng.randint(1, 2)])

    makers = [batches, batches, batches, shared, shared, hand_fed, epochs]
    statements = tuple(rng.choice(makers)() for _ in range(rng.randint(1, 3)))
    return Program(spec, statements, maybe(0.15, rng.randint(0, 8)), maybe(0.5, rng.randint(1, 4)))
