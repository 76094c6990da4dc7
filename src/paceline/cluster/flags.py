"""Reads the flags with which TensorFlow's scripts describe a cluster, among the script's own."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from paceline.cluster.parsing import address_list, number, one_of
from paceline.cluster.spec import JOBS, ClusterSpec, by_job, listed
from paceline.errors import ClusterError

FLAGS = "the command line (--worker_hosts)"
_LISTS = ("worker_hosts", "ps_hosts", "chief_hosts", "evaluator_hosts")
_FLAG = re.compile(r"(--?[a-z][\w-]*)(?:=(.*))?", re.DOTALL | re.IGNORECASE)
_EXACT = re.compile(r"--?(ps[-_]hosts|worker[-_]hosts|job[-_]name|task[-_]index)")
_ADDRESSES = re.compile(r",|,?\S+:\d+,?")
# These two are matched against a flag's letters. The first says what is read as ours, the second what is asked about.
_SPELLINGS = {
    "worker_hosts": "workers?hosts?",
    "ps_hosts": "pshosts?",
    "chief_hosts": "(chief|master)hosts?",
    "evaluator_hosts": "evaluatorhosts?",
    "job_name": "jobname",
    "task_index": "taskindex",
}
_OF_HOSTS = "s?(hosts?|hostlist|addrs?|address|addresses|list|nodes|servers)?"
_LOOKALIKES = {
    "worker_hosts": f"worker{_OF_HOSTS}",
    "ps_hosts": f"(ps|paramserver|parameterserver){_OF_HOSTS}",
    "chief_hosts": f"chief{_OF_HOSTS}",
    "evaluator_hosts": "evalhosts",
    "task_index": "task|(task|worker|ps|node|replica|job)?(index|idx|id|rank|num|number)",
}


@dataclass(frozen=True)
class _Flag:
    """One flag of the command line, with its value."""

    name: str
    """As it was typed, with its dashes."""
    value: str

    @property
    def letters(self) -> str:
        return re.sub("[-_]", "", self.name.lower())

    @property
    def is_exact(self) -> bool:
        """Always ours. Any other spelling may be the script's own."""
        return bool(_EXACT.fullmatch(self.name))

    @property
    def lists_hosts(self) -> bool:
        return bool(self.value) and all(map(_ADDRESSES.fullmatch, self.value.split()))

    def means(self, ours: str) -> bool:
        return bool(re.fullmatch(_SPELLINGS[ours], self.letters))

    def resembles(self, ours: str) -> bool:
        # The first letter must match, or --es_hosts would be a misspelt --ps_hosts.
        is_typo = self.letters[0] == ours[0] and difflib.get_close_matches(
            self.letters, [ours.replace("_", "")], 1, 0.85
        )
        return bool(is_typo or re.fullmatch(_LOOKALIKES[ours], self.letters))


def from_flags(argv: Sequence[str]) -> ClusterSpec | None:
    """The cluster that `--worker_hosts`, `--job_name` and the like describe, or None if they describe none."""
    flags = _parse(argv)
    if not _describe_a_cluster(flags):
        return None
    ours = {name: flag for name in _SPELLINGS if (flag := _find(flags, name))}
    jobs = {
        name.removesuffix("_hosts"): found
        for name in _LISTS
        if name in ours and (found := address_list(ours[name].name, ours[name].value))
    }
    for name in _LISTS:
        _refuse_lookalikes(name, [flag for flag in flags if flag.lists_hosts and name not in ours])
    if "job_name" not in ours or not ours["job_name"].value:
        raise ClusterError("The command line lists hosts, but not which task this is. Add --job_name=worker or ps.")
    role = one_of(f"{ours['job_name'].name} is", ours["job_name"].value, JOBS)
    given = ours.get("task_index") or _task_id(flags)
    if not given:
        others = [str(index) for index in range(1, len(jobs.get(role, ())))]
        _refuse_lookalikes("task_index", [flag for flag in flags if flag.value in others])
    index = number(given.name, given.value) if given else 0
    if len(jobs.get("chief", ())) > 1:
        raise ClusterError(f"{ours['chief_hosts'].name} lists {len(jobs['chief'])} addresses. A job has one: list one.")
    if "chief" in jobs and jobs["chief"] != jobs.get("worker", ())[:1]:
        return by_job(FLAGS, jobs, role, index)
    spec = listed(FLAGS, jobs.get("worker", ()), jobs.get("ps", ()), role, index)
    return replace(spec, has_evaluator="evaluator" in jobs)


def refuse_flags_without_hosts(argv: Sequence[str]) -> None:
    """Raises if the flags name a task of a cluster but no hosts, since every task would train alone.

    A `--job_name` that is no role is the script's own business.
    """
    exact = {flag.letters: flag.value for flag in _parse(argv) if flag.is_exact}
    role, index = exact.get("jobname", "").lower(), exact.get("taskindex", "0")
    if role == "ps" or (role == "worker" and index != "0"):
        raise ClusterError(
            f"The command line makes this task {role} {index}, but lists no hosts. Add --worker_hosts and --ps_hosts, "
            "or pass the script's own lists as cluster=paceline.Cluster(workers, servers, role=..., index=...)."
        )


def _describe_a_cluster(flags: list[_Flag]) -> bool:
    """A list under another spelling than ours needs a second flag beside it to say so."""
    exact = {flag.letters: flag.value for flag in flags if flag.is_exact}
    if exact.get("workerhosts") or exact.get("pshosts"):
        return True
    lists = [flag for flag in flags if flag.lists_hosts]
    if any(flag.means("job_name") and flag.value.lower() in JOBS for flag in flags):
        return any(flag.means(name) or flag.resembles(name) for flag in lists for name in _LISTS)
    named = {name for name in _SPELLINGS for flag in flags if flag.means(name)}
    return any(flag.means("worker_hosts") for flag in lists) and (len(named) > 1 or _task_id(flags) is not None)


def _find(flags: list[_Flag], ours: str) -> _Flag | None:
    """The last of our own spelling counts, as in argparse. Another spelling must not say something else."""
    found = [flag for flag in flags if flag.means(ours)]
    if not found:
        return None
    chosen = next((flag for flag in reversed(found) if flag.is_exact), found[-1])
    for flag in found:
        if not flag.is_exact and flag.value != chosen.value:
            raise ClusterError(
                f"The command line has both {flag.name}={flag.value} and {chosen.name}={chosen.value}. "
                f"Give --{ours} once."
            )
    return chosen


def _task_id(flags: list[_Flag]) -> _Flag | None:
    """It stands in for a missing --task_index, unless it is a name."""
    found = [flag for flag in flags if flag.letters == "taskid" and not any(map(str.isalpha, flag.value))]
    return found[-1] if found else None


def _refuse_lookalikes(missing: str, flags: list[_Flag]) -> None:
    for flag in flags:
        if flag.resembles(missing):
            default = "0" if missing == "task_index" else ""
            raise ClusterError(
                f"The command line describes a cluster, and has {flag.name}={flag.value} but no --{missing}. "
                f"Did you mean --{missing}? If {flag.name} is the script's own, add --{missing}={default}"
            )


def _parse(argv: Sequence[str]) -> list[_Flag]:
    """Not by argparse, which exits at an error. A list that the shell split at its spaces is put together again."""
    flags = []
    words = list(takewhile("--".__ne__, argv))
    for position, word in enumerate(words):
        if match := _FLAG.fullmatch(word):
            following = list(takewhile(lambda text: not text.startswith("--"), words[position + 1 :]))
            flag = _Flag(match[1], match[2] if match[2] is not None else following.pop(0) if following else "")
            more = takewhile(_ADDRESSES.fullmatch, following) if any(map(flag.means, _LISTS)) else ()
            flags.append(replace(flag, value=" ".join([flag.value, *more]).strip()))
    return flags
