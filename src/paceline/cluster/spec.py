"""What one source says about a job, and whether such a job could run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from paceline import addresses
from paceline.errors import ClusterError

ROLES = ("worker", "ps", "evaluator")
CHIEFS = ("chief", "master")
JOBS = (*CHIEFS, *ROLES)
"""TensorFlow's names for the kinds of task."""


@dataclass(frozen=True)
class ClusterSpec:
    """One source's description of the job and of this task. `detect` compares them, and `Cluster` takes one."""

    source: str
    """As errors name it."""
    role: str = "worker"
    index: int = 0
    num_workers: int = 1
    num_servers: int = 0
    has_evaluator: bool = False
    coordinator: str = ""
    workers: tuple[str, ...] = ()
    servers: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    """The job's hosts, as far as the source names them."""
    local_rank: int = 0
    local_tasks: int = 1
    spans_hosts: bool | None = False
    """Whether other hosts take part even if `coordinator` is loopback here. None if the source cannot tell."""
    cores: int | None = None
    """What the scheduler gave this task."""
    job: str = ""
    supervised: bool = False

    @property
    def tasks(self) -> int:
        """How many workers and servers there are. The evaluator is not counted."""
        return self.num_workers + self.num_servers

    def __str__(self) -> str:
        return (
            f"{self.source} makes this task {self.role} {self.index} in a job of "
            f"{counted(self.num_workers, 'worker')} and {counted(self.num_servers, 'server')}"
        )


def listed(source: str, workers: tuple[str, ...], servers: tuple[str, ...], role: str, index: int) -> ClusterSpec:
    """The spec from every task's address. Workers need no port, so the coordinator takes the first worker's."""
    if role in CHIEFS:
        check_index(source, role, index, 1)
        role = "worker"
    if not workers:
        raise ClusterError(f"{source} lists no workers. List at least one, as host:port.")
    peers = {"worker": workers, "ps": servers}.get(role, ())
    check_index(source, role, index, 1 if role == "evaluator" else len(peers))
    everyone = workers + servers
    hosts = [addresses.split(address)[0] for address in everyone]
    if len(everyone) > 1:
        _check_reachable(source, workers, servers, hosts)
    machines = ["" if addresses.is_loopback(host) else host for host in hosts]
    first = 0 if role == "worker" else len(workers)
    own = machines[first + index] if peers else None
    return ClusterSpec(
        source, role, index, len(workers), len(servers),
        coordinator=workers[0], workers=workers, servers=servers, hosts=tuple(dict.fromkeys(hosts)),
        local_rank=machines[first : first + index].count(own or ""),
        local_tasks=len(machines) if not any(machines) else machines.count(own) if own else 1,
    )  # fmt: skip


def by_job(source: str, jobs: Mapping[str, tuple[str, ...]], kind: str, index: int) -> ClusterSpec:
    """The spec from TensorFlow's lists, in which the chief is not among the workers. Here it is the first of them."""
    chief = jobs.get("chief", ()) + jobs.get("master", ())
    if kind in CHIEFS:
        check_index(source, kind, index, len(chief))
    elif kind == "worker":
        check_index(source, kind, index, len(jobs.get(kind, ())))
        index += len(chief)
    spec = listed(source, chief + jobs.get("worker", ()), jobs.get("ps", ()), kind, index)
    return replace(spec, has_evaluator="evaluator" in jobs)


def _check_reachable(source: str, workers: tuple[str, ...], servers: tuple[str, ...], hosts: list[str]) -> None:
    address, count = Counter(workers + servers).most_common(1)[0]
    if count > 1:
        raise ClusterError(f"{source} lists {address} {count} times. Give each task a port of its own.")
    for address in (workers[0], *servers):
        if addresses.split(address)[1] == 0:
            raise ClusterError(f"{source} lists {address}, but other tasks cannot find port 0. Choose a port.")
    near, far = ([host for host in hosts if addresses.is_loopback(host) == wanted] for wanted in (True, False))
    if near and far:
        raise ClusterError(
            f"{source} lists both {near[0]} and {far[0]}, but no other host can reach loopback. "
            "List every task by the name that the others know its host by."
        )


def check_index(source: str, role: str, index: int, count: int) -> None:
    """Raises ClusterError unless `index` is one of the `count` tasks of its role."""
    if index >= count:
        remedy = {0: "Add its address.", 1: "Use index 0.", 2: "Use index 0 or 1."}.get(count)
        remedy = remedy or f"Use an index from 0 to {count - 1}."
        if count and role in ("worker", "ps"):
            remedy = f"{remedy[:-1]}, or add the missing addresses."
        things = counted(count, "server" if role == "ps" else role)
        raise ClusterError(f"{source} makes this task {role} {index}, but its cluster lists {things}. {remedy}")


def counted(count: int, thing: str) -> str:
    """Such as "1 worker" or "2 workers"."""
    return f"{count} {thing}{'' if count == 1 else 's'}"
