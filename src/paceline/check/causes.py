"""Says in words what differs between two runs, and what in the script most likely causes it."""

import math

from paceline.check.compare import Difference
from paceline.check.runs import Recording

UNSEEDED = (
    "an unseeded generator. Two runs of the script differ even alone. At its top, call torch.manual_seed, "
    "numpy.random.seed and random.seed (for Keras, keras.utils.set_random_seed). Inside the loop, draw from PyTorch's "
    "global generator, and not from one that the script has made."
)
OTHER_DATA = (
    "data that differs between workers. Give every worker the whole data, in the same order: seed any random split, "
    "sort lists of files, and do not divide it by the worker's index. `batches` does the sharing."
)
_OUTSIDE = (
    "state outside `state=`. A restarted script loses whatever is not in the model, the optimizers, `scheduler=` or "
    "`state=`. Pass an average of the weights or a scheduler there, and keep counters in a paceline.State."
)
_EACH_SLICE = (
    "code that runs for each slice, and should run once for each update, or state outside `state=`. A worker may "
    "carry several slices of a batch, and a batch may come again. Update an average, a scheduler or a counter only "
    "`if step.applied`, keep it in `state=`, and go by session.global_step, not by a count of the loop's turns."
)
_WHAT = {
    "weight": "the weight", "buffer": "the buffer", "optimizer": "the optimizer's", "state": "`state`'s",
    "variable": "the script's",
}  # fmt: skip


def describe(difference: Difference) -> str:
    """The step and the tensor."""
    if difference.kind is None:
        return f"Only one of the two runs takes step {difference.step}."
    what = f"{_WHAT[difference.kind]} {difference.name}"
    if not difference.step:
        return f"At step 0, before any training, {what} differs."
    size = f", by {difference.size:.2g} of what that step changed" if math.isfinite(difference.size) else ""
    return f"At step {difference.step}, {what} is the first to differ{size}."


def of_failure(run: Recording) -> str:
    """For a run that ended in an error, although the script had run alone."""
    is_data = any("MismatchError" in line and "`batches`" in line for line in run.output.splitlines())
    return OTHER_DATA if is_data else ""


def of_difference(way: str, difference: Difference, reference: Recording, run: Recording) -> str:
    """`way` is "workers", "kill" or "resume". The script is known to repeat itself alone."""
    facts, outputs = run.facts, reference.output + run.output
    if difference.kind == "variable":
        return _OUTSIDE if way == "resume" else _EACH_SLICE
    if not facts.slices:
        return "batches that the script feeds by hand, which depend on the workers. Loop over session.batches."
    if facts.has_files:
        return (
            "Shards, or a stream that has shards, whose batches depend on which worker reads which file. For one "
            "result, use a Dataset; or for a stream, pass --slices."
        )
    if "compression" in facts.strategy and "zstd" not in facts.strategy:
        return "compression, which rounds each worker's gradient. Leave it out to check the rest."
    if "global" in facts.draws and not facts.has_fixed_slices:
        return (
            "an unseeded generator: the step draws from NumPy's global one or from `random`, which Paceline seeds for "
            "each slice only if you pass slices=N or --slices N. Do that, or draw from PyTorch's."
        )
    if own := sorted(facts.draws - {"torch", "global"}):
        return (
            f"an unseeded generator: Paceline cannot seed the script's `{own[0]}` for each slice. Inside the loop, "
            "draw from PyTorch's global generator."
        )
    if "slices as one" in outputs:
        return (
            "a step that needs all slices at once, as SyncBatchNorm or a second update on a batch does, and that also "
            "draws random numbers or uses BatchNorm. A worker with several slices then runs them as one. Every update "
            "still covers the whole batch; for one result, make one update on each batch, and use BatchNorm."
        )
    if _has_other_data(difference, reference, run):
        return OTHER_DATA if way == "workers" else f"{_OUTSIDE} Here the data has come out differently."
    return (_OUTSIDE if way == "resume" else _EACH_SLICE) + _suspects(difference, reference, run)


def of_loss(whole: Recording, parts: Recording, count: int) -> str:
    """For a script whose batch gives another update in `count` parts."""
    ratio = (whole.steps[1].loss or 0) / (parts.steps[1].loss or math.nan)
    if math.isclose(ratio, count, rel_tol=0.2):
        return 'a loss that is no mean over examples, but a sum. Use reduction="mean", or divide by the slice\'s size.'
    if whole.facts.has_padding:
        return (
            "an unweighted token loss. It is a mean over tokens, and slices are weighted by their examples. Give the "
            "number of tokens as the weight: session.update(loss, (labels != -100).sum()), or return (mean, weight) "
            "from the Session's `loss`."
        )
    return (
        "a loss that is no mean over examples. If it divides by something else, such as a mask's sum or class "
        "weights, give that as the weight: session.update(loss, weight), or return (mean, weight) from the Session's "
        "`loss`. A loss that compares examples with each other sees only one slice of the batch."
    )


def _has_other_data(difference: Difference, reference: Recording, run: Recording) -> bool:
    ours, theirs = reference.facts.slices, run.facts.slices
    return any(ours[step] != theirs[step] for step in ours.keys() & theirs.keys() if step < difference.step)


def _suspects(difference: Difference, reference: Recording, run: Recording) -> str:
    ours, theirs = (
        next((record.variables for record in recording.steps if record.step == difference.step), {})
        for recording in (reference, run)
    )
    names = [f"`{name}`" for name in ours if theirs.get(name, ours[name]) != ours[name]]
    return f" These variables differ at that step: {', '.join(names[:6])}." if names else ""
