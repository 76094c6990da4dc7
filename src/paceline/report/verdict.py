"""Says in one sentence what limits a run, and what to try. docs/report.md gives the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low

from paceline.coordinator.history import History, Worker
from paceline.report.alerts import findings
from paceline.report.formatting import duration, percent

PHASES = ("data", "compute", "exchange", "waiting", "other")
_FAULTS_LIMIT = 0.25
"""The share of the training time from which faults are the limit."""
_STRAGGLER_LIMITS = 0.2
"""The share of a step for which one worker must hold the others up."""
_SLOW = 1.5
"""How many times as long as the others a slow worker takes."""
_FEWEST_GRADIENTS = 3
_PRESENT = 0.9
"""The share of the others' steps, or examples, below which a worker's is worth a word."""

_CAUSES = {
    "data": (
        "Loading data limits this run: it takes {share} of {whose} time.",
        "Give the DataLoader more workers, or prepare the examples ahead of training.",
    ),
    "compute": (
        "Computing limits this run: the forward and backward passes take {share} of {whose} time.",
        "That is as it should be. More workers, faster devices or a lower precision would speed it up.",
    ),
    "exchange": (
        "The exchange limits this run: sending gradients and applying them takes {share} of {whose} time.",
        "Use larger batches or compression, or take more local steps between exchanges, as diloco does.",
    ),
    "waiting": (
        "Waiting limits this run: it takes {share} of {whose} time, though no one worker is always the last.",
        "Even out the cost of the batches, give each worker its own cores, or use backup workers or async.",
    ),
    "other": (
        "Work between the steps, such as evaluation, limits this run: it takes {share} of {whose} time.",
        "Evaluate less often, or on fewer examples.",
    ),
}
_WHEN_CUT = {
    "exchange": "Use larger batches, or a faster link.",
    "waiting": "Even out the cost of the batches, and give each worker its own cores.",
}
_ALONE = (
    "Applying the updates limits this run: the optimizer and the bookkeeping take {share} of {whose} time.",
    "Use larger batches, so that each update is for more examples.",
)


@dataclass
class Verdict:
    """What limits a run and what to try, for the top of the page and for the terminal."""

    cause: str
    """One of PHASES, "straggler", "faults" or "unknown"."""
    sentence: str
    advice: str = ""
    also: list[str] = field(default_factory=list)
    slow: int | None = None
    """The worker that it names."""
    alerts: list[str] = field(default_factory=list)
    """What the guards have found, which is no limit to the speed."""


def find_bottleneck(history: History) -> Verdict:
    """Blames faults first, then a worker that holds the others up, then the largest share of the workers' time."""
    workers = [worker for worker in history.workers if worker.gradients and worker.seconds]
    compared = [worker for worker in workers if worker.gradients >= _FEWEST_GRADIENTS]
    is_cut = history.strategy.startswith("hybrid")
    verdict = (history.lockstep and _straggler(compared, is_cut)) or _largest_share(history, workers)
    if verdict.slow is None and (found := _slowest(compared, _for_each_example(compared))):
        worker, own, usual = found
        verdict.slow = worker.index
        verdict.also.append(
            f"One worker is slow, but holds the others up little: {_named(worker)} takes {own / usual:.1f} times "
            "as long as they do for the same work."
        )
    if is_cut and verdict.cause in _WHEN_CUT:
        verdict.advice = _WHEN_CUT[verdict.cause]
    if history.lockstep and compared:
        verdict.also += _absence(compared)
    verdict.alerts = findings(history)
    lost = history.abandoned + sum(interval.stalled for interval in history.intervals)
    total = history.abandoned + sum(interval.seconds for interval in history.intervals)
    if not (lost and total):
        return verdict
    cost = f"{duration(lost)}, {percent(min(lost / total, 1))} of the training time"
    if lost / total < _FAULTS_LIMIT:
        verdict.also.append(f"Faults and restarts cost {cost}.")
        return verdict
    advice = "See the time line for what failed. A shorter lease notices a silent task sooner."
    if history.abandoned > lost / 2:
        advice = "Most of that went to steps that were taken again, so save checkpoints more often."
        advice += " With two copies of each shard, a lost server costs no steps." * bool(history.servers)
    otherwise = [f"Apart from that, {verdict.sentence[0].lower()}{verdict.sentence[1:]}"] * (verdict.cause != "unknown")
    sentence = f"Faults limit this run: they and the restarts cost {cost}."
    return Verdict("faults", sentence, advice, otherwise + verdict.also, verdict.slow, verdict.alerts)


def _absence(workers: list[Worker]) -> list[str]:
    rarest = min(workers, key=lambda worker: worker.gradients)
    most = max(worker.gradients for worker in workers)
    share = rarest.gradients / most
    return [f"Worker {rarest.index} took part in only {percent(share)} of the steps."] * (share < _PRESENT)


def _straggler(workers: list[Worker], is_cut: bool) -> Verdict | None:
    if (found := _slowest(workers, lambda worker: (worker.data + worker.compute) / worker.gradients)) is None:
        return None
    worker, own, usual = found
    if own - usual < _STRAGGLER_LIMITS * worker.seconds / worker.gradients:
        return None
    usual_data = median_low(other.data / other.gradients for other in workers if other is not worker)
    is_data = worker.data / worker.gradients - usual_data > (own - usual) / 2
    remedy = "use backup workers or async, which do not wait for it"
    usual_slice = median_low(other.examples / other.gradients for other in workers if other is not worker)
    if is_cut:
        remedy = "name other `stages`, so that it has less of the model"
    elif 0 < (own_slice := worker.examples / worker.gradients) < _PRESENT * usual_slice:
        remedy = (
            f"raise --max-slice, as its slices are down to {own_slice:,.0f} examples against {usual_slice:,.0f} "
            f"already; or {remedy}"
        )
    else:
        remedy = f"give the job more --slices than workers, so that it carries fewer; or {remedy}"
    return Verdict(
        "straggler",
        f"One slow worker limits this run: {_named(worker)} needs {duration(own)} for its part of a step, "
        f"the others need {duration(usual)}, and they wait for it.",
        f"Its extra time goes to {'loading data' if is_data else 'computing'}. "
        f"Look at what else runs on its host, or {remedy}.",
        slow=worker.index,
    )


def _slowest(workers: list[Worker], cost: Callable[[Worker], float]) -> tuple[Worker, float, float] | None:
    """With its cost and the others' usual one, if it stands out."""
    if len(workers) < 2:
        return None
    *others, slowest = sorted(workers, key=cost)
    usual = median_low(map(cost, others))
    return (slowest, cost(slowest), usual) if usual and cost(slowest) >= _SLOW * usual else None


def _for_each_example(workers: list[Worker]) -> Callable[[Worker], float]:
    """Or for each gradient, as the examples of a hand-fed `update` are not known."""
    by_examples = all(worker.examples for worker in workers)
    return lambda worker: (worker.data + worker.compute) / (worker.examples if by_examples else worker.gradients)


def _largest_share(history: History, workers: list[Worker]) -> Verdict:
    if not workers:
        return Verdict("unknown", "Too few steps were recorded to say what limits this run.")
    seconds = {phase: sum(getattr(worker, phase) for worker in workers) for phase in PHASES}
    cause = max(seconds, key=seconds.__getitem__)
    sentence, advice = _CAUSES[cause]
    if cause == "exchange" and history.servers:
        advice += " More servers share the load."
    elif cause == "exchange" and len(workers) == 1:
        sentence, advice = _ALONE
    whose = "the worker's" if len(workers) == 1 else "the workers'"
    return Verdict(cause, sentence.format(share=percent(seconds[cause] / sum(seconds.values())), whose=whose), advice)


def _named(worker: Worker) -> str:
    return f"worker {worker.index} on {worker.host}" if worker.host else f"worker {worker.index}"
