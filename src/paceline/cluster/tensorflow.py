"""Reads `TF_CONFIG`, the variable in which TensorFlow's schedulers describe a cluster."""

import difflib
import json
import warnings
from collections.abc import Sequence
from typing import Any

from paceline.cluster.parsing import Environ, address_list, number, one_of
from paceline.cluster.spec import CHIEFS, JOBS, ClusterSpec, by_job
from paceline.errors import ClusterError, PacelineWarning

_EXAMPLE = '{"cluster": {"worker": ["node-a:2222", "node-b:2222"]}, "task": {"type": "worker", "index": 0}}'


def from_tf_config(environ: Environ) -> ClusterSpec | None:
    """The cluster that TF_CONFIG describes, or None if it is unset or describes a lone worker."""
    if not (text := environ.get("TF_CONFIG", "").removeprefix("\ufeff").strip()):
        return None
    parsed = _parse(text)
    if isinstance(parsed, dict) and "sparsecluster" in parsed:
        raise ClusterError(
            "TF_CONFIG has a sparseCluster, which does not name the chief. Take enableDynamicWorker out of the TFJob, "
            "and add workers with `paceline run --join`."
        )
    config = _section("TF_CONFIG", parsed, ("cluster", "task"))
    task = _section('The "task" of TF_CONFIG', config.get("task"), ("type", "index"))
    jobs = _jobs(config.get("cluster"))
    if config.get("model_dir"):
        warnings.warn("The model_dir of TF_CONFIG is not used. Pass it as `directory`.", PacelineWarning, stacklevel=1)
    if jobs and "type" not in task:
        raise ClusterError(f'TF_CONFIG does not say which task this is. Give its "task" a "type": {_EXAMPLE}')
    kind = one_of("TF_CONFIG has the task type", task.get("type", "worker"), JOBS)
    if "index" not in task and len(jobs.get(kind, ())) > 1:
        raise ClusterError(f'TF_CONFIG does not say which {kind} this is. Give its "task" an "index", from 0.')
    index = number("The task index of TF_CONFIG", task.get("index", 0))
    if not jobs:
        if index or kind == "ps":
            raise ClusterError(f"TF_CONFIG makes this task {kind} {index}, but has no cluster. Add it: {_EXAMPLE}")
        return ClusterSpec("TF_CONFIG", "evaluator", has_evaluator=True) if kind == "evaluator" else None
    return by_job("TF_CONFIG", jobs, kind, index)


def _parse(text: str) -> Any:
    def keys_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if (key := key.strip().lower()) in found:
                raise ClusterError(f"TF_CONFIG has the key {key!r} twice in one object. Keep one.")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=keys_once)
    except json.JSONDecodeError as error:
        raise ClusterError(
            f"TF_CONFIG is not JSON: {error}, near {text[max(0, error.pos - 15) : error.pos + 15]!r}. "
            f"Write it with json.dumps, or in a shell as TF_CONFIG='{_EXAMPLE}'"
        ) from None


def _section(name: str, value: object, keys: Sequence[str]) -> dict[str, Any]:
    """Schedulers add keys of their own, so one is refused only if it looks like one of ours that is missing."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ClusterError(f"{name} is {value!r}, not a JSON object. Write TF_CONFIG as {_EXAMPLE}")
    missing = [key for key in keys if key not in value]
    for key in sorted(value.keys() - keys):
        if near := difflib.get_close_matches(key, missing, 1):
            raise ClusterError(f"{name} has the key {key!r}. Did you mean {near[0]!r}?")
        if key in JOBS and "cluster" in missing:
            raise ClusterError(f'{name} has the key {key!r} at its top. Put it under "cluster": {_EXAMPLE}')
    return value


def _jobs(cluster: object) -> dict[str, tuple[str, ...]]:
    jobs = {}
    for key, given in _section('The "cluster" of TF_CONFIG', cluster, ()).items():
        name = one_of("The cluster of TF_CONFIG has the key", key, JOBS)
        if found := address_list(f'The "{name}" of TF_CONFIG', given):
            jobs[name] = found
    if all(name in jobs for name in CHIEFS):
        raise ClusterError('TF_CONFIG lists both a "chief" and a "master", two names for one task. Keep "chief".')
    for name in (*CHIEFS, "evaluator"):
        if len(jobs.get(name, ())) > 1:
            raise ClusterError(f"TF_CONFIG lists {len(jobs[name])} addresses for {name!r}. A job has one: list one.")
    return jobs
