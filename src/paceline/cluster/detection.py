"""Reads every source that can describe a cluster, and picks the one to follow if they agree."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.cluster import flags, ranked, tensorflow
from paceline.cluster.parsing import Environ
from paceline.cluster.spec import ClusterSpec
from paceline.errors import ClusterError


def detect(environ: Environ, argv: Sequence[str], explicit: ClusterSpec | None = None) -> ClusterSpec:
    """The cluster that the first source describes, or a lone process. Raises ClusterError if another disagrees."""
    own = ranked.from_paceline_run(environ)
    starter = None if own else ranked.from_starter(environ)  # What started our launcher did not start this process.
    torchrun = ranked.from_torchrun(environ, starter)
    sources = (own, explicit, tensorflow.from_tf_config(environ), flags.from_flags(argv), torchrun, starter)
    if not (specs := [spec for spec in sources if spec]):
        flags.refuse_flags_without_hosts(argv)
        ranked.refuse_rank_without_size(environ)
        return ClusterSpec("nothing", workers=("127.0.0.1:0",))
    chosen, *others = specs
    if chosen is starter and not chosen.coordinator:
        raise ClusterError(ranked.no_first_host(chosen))
    for other in others:
        if not _agree(chosen, other):
            raise ClusterError(_disagreement(chosen, other))
    return replace(
        chosen,
        has_evaluator=any(spec.has_evaluator for spec in specs),
        cores=starter.cores if starter else None,
    )


def _agree(chosen: ClusterSpec, other: ClusterSpec) -> bool:
    if chosen.role == other.role == "evaluator" and not (chosen.coordinator and other.coordinator):
        return True
    if chosen.workers and not other.workers:
        # A script that writes addresses from ranks chooses their order, and may start each role in its own step.
        sizes = {chosen.tasks, chosen.tasks + 1 if chosen.has_evaluator or chosen.role == "evaluator" else 0}
        if other.source != ranked.TORCHRUN:
            return other.tasks in sizes | {chosen.num_workers, chosen.num_workers - 1, chosen.num_servers}
        if chosen.num_servers or chosen.has_evaluator:
            return other.tasks in sizes
    if not (chosen.workers and other.workers):
        return _identity(chosen) == _identity(other)
    return (_identity(chosen), chosen.workers, chosen.servers) == (_identity(other), other.workers, other.servers)


def _identity(spec: ClusterSpec) -> tuple[str, int, int, int]:
    return spec.role, spec.index, spec.num_workers, spec.num_servers


def _disagreement(chosen: ClusterSpec, other: ClusterSpec) -> str:
    if _identity(chosen) != _identity(other):
        found = f"{chosen}, but {other}"
    else:
        pairs = zip(chosen.workers + chosen.servers, other.workers + other.servers, strict=True)
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        found = f"{chosen.source} lists {first} where {other.source} lists {second}"
    return f"Two descriptions of the cluster disagree: {found}. Remove the one that is not meant, or make them agree."
