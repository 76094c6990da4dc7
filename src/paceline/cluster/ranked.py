"""Reads the launchers that number their tasks and list no addresses: torchrun, srun, mpirun and our own."""

import os
import re
import zlib
from dataclasses import replace
from itertools import product

from paceline import addresses
from paceline.cluster.parsing import Environ, address, number, one_of, variable
from paceline.cluster.spec import ROLES, ClusterSpec, counted
from paceline.errors import ClusterError

TORCHRUN = "torchrun (RANK, WORLD_SIZE)"
SRUN = "srun (SLURM_PROCID, SLURM_STEP_ID)"
_PMI = "PMI"
_MPI_FAMILIES = ("OMPI_COMM_WORLD", "MV2_COMM_WORLD", _PMI)  # Open MPI, MVAPICH, and MPICH with its kin
# Below the ports that the kernel hands out, and below torchrun's 29400 and 29500.
_FIRST_PORT, _PORTS = 20000, 9000
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on, Slurm numbers a batch script and salloc's shell.
_RANGES = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_NODES = re.compile(rf"(?:[\w.-]|{_RANGES})+")


def from_paceline_run(environ: Environ) -> ClusterSpec | None:
    """The cluster from the variables that `paceline run` and `launch` set, or None without them."""
    if not (text := environ.get("PACELINE_COORDINATOR", "").strip()):
        return None
    coordinator = address("PACELINE_COORDINATOR", text)
    workers, servers = variable(environ, "PACELINE_WORKERS"), variable(environ, "PACELINE_SERVERS")
    host = addresses.split(coordinator)[0]
    return ClusterSpec(
        "paceline run (PACELINE_COORDINATOR)",
        one_of("PACELINE_ROLE is", environ.get("PACELINE_ROLE") or "worker", ROLES),
        variable(environ, "PACELINE_INDEX"), workers, servers,
        coordinator=coordinator, hosts=(host,), supervised=True,
        local_rank=variable(environ, "PACELINE_LOCAL_RANK"),
        local_tasks=max(1, workers + servers) if addresses.is_loopback(host) else 1,
    )  # fmt: skip


def from_torchrun(environ: Environ, starter: ClusterSpec | None = None) -> ClusterSpec | None:
    """The cluster from RANK and WORLD_SIZE, or None without them.

    Others set these too: Kubeflow's PyTorchJob, an indexed Job, a shell script. Where a script copied them from srun
    or mpirun, that `starter` knows which tasks share a host.
    """
    if (size := variable(environ, "WORLD_SIZE")) <= 1:
        return None
    local_tasks = variable(environ, "LOCAL_WORLD_SIZE")
    host = "127.0.0.1" if local_tasks == size else _master(environ)
    for name, value in (("RANK", environ.get("RANK", "").strip()), ("MASTER_ADDR", host)):
        if not value:
            raise ClusterError(f"WORLD_SIZE is {size}, but {name} is not set. Set it too, or unset WORLD_SIZE.")
    rank = variable(environ, "RANK")
    if starter and starter.tasks == size:
        if addresses.is_loopback(host) and starter.local_tasks < size:
            if not starter.coordinator:
                raise ClusterError(no_first_host(starter))
            host = starter.hosts[0]
        local_rank, local_tasks = starter.local_rank, local_tasks or starter.local_tasks
    else:
        local_rank = rank if addresses.is_loopback(host) else 0
    # torchrun's own store holds MASTER_PORT, and the ports next to it are where people put their next job.
    port = _port(environ, variable(environ, "MASTER_PORT", default=29500))
    spec = _by_rank(TORCHRUN, environ, rank, size, address("MASTER_ADDR", addresses.join(host, port)))
    run = environ.get("TORCHELASTIC_RUN_ID", "").strip()
    return replace(
        spec,
        local_rank=variable(environ, "LOCAL_RANK", default=local_rank),
        local_tasks=size if addresses.is_loopback(host) else max(1, local_tasks),
        spans_hosts=local_tasks < size if local_tasks else None,
        job="" if run in ("", "none") else f"torchrun-{run}",
    )


def from_starter(environ: Environ) -> ClusterSpec | None:
    """The cluster from mpirun or srun, if one started this very process, and not a torchrun on each node."""
    in_step = variable(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    family = next((name for name in _MPI_FAMILIES if variable(environ, f"{name}_SIZE") > 1), None)
    size = variable(environ, f"{family}_SIZE") if family else in_step
    if variable(environ, "WORLD_SIZE") > 1 and size == variable(environ, "GROUP_WORLD_SIZE"):
        return None
    # srun can set PMI's variables itself. Under mpirun, a step describes mpirun's daemons, one on each node.
    is_sruns_own = family == _PMI and size == in_step and "MPI_LOCALRANKID" not in environ
    srun = from_srun(environ) if is_sruns_own or not family else None
    return srun or (from_mpirun(environ, family) if family else None)


def from_mpirun(environ: Environ, family: str) -> ClusterSpec:
    """The cluster from one MPI `family` of variables.

    MPI names no host, so the coordinator is empty if the job has several and nothing else names the first.
    """
    source = f"mpirun ({family}_RANK, {family}_SIZE)"
    size = variable(environ, f"{family}_SIZE")
    rank = number(f"{family}_RANK", environ.get(f"{family}_RANK", ""))
    local_tasks = variable(environ, f"{family}_LOCAL_SIZE", "MPI_LOCALNRANKS")
    host = "127.0.0.1" if local_tasks == size else _master(environ)
    if not host or (0 < local_tasks < size and addresses.is_loopback(host)):
        nodes = environ.get("SLURM_JOB_NODELIST", "").strip()
        host = expand_nodes(nodes)[0] if nodes else ""
    job = environ.get("PMIX_NAMESPACE", "").strip() or environ.get("SLURM_JOB_ID", "").strip()
    port = _port(environ, variable(environ, "MASTER_PORT", default=zlib.crc32(job.encode()) if job else 29500))
    coordinator = address("MASTER_ADDR", addresses.join(host, port)) if host else ""
    is_one_host = addresses.is_loopback(host)
    return replace(
        _by_rank(source, environ, rank, size, coordinator),
        local_rank=variable(environ, f"{family}_LOCAL_RANK", "MPI_LOCALRANKID", default=rank if is_one_host else 0),
        local_tasks=size if is_one_host else max(1, local_tasks),
        job=f"mpi-{job}" if job else "",
    )


def no_first_host(mpirun: ClusterSpec) -> str:
    """The error message for an MPI job on several hosts that does not name the first."""
    return (
        f"{mpirun.source} started {mpirun.tasks} tasks, but does not say on which host rank 0 runs. Give every task "
        "that host's name, not localhost, as MASTER_ADDR: `-x MASTER_ADDR=node1` with Open MPI, "
        "`-genv MASTER_ADDR node1` with MPICH."
    )


def refuse_rank_without_size(environ: Environ) -> None:
    """Raises if a launcher gave this task a rank but no size, since every task would train alone."""
    for name in ("PMIX_RANK", "PMI_RANK", "PMI_ID"):
        if rank := variable(environ, name):
            raise ClusterError(
                f"{name} makes this task rank {rank}, but nothing says of how many. Set RANK from it for every task, "
                "with WORLD_SIZE and MASTER_ADDR."
            )


def from_srun(environ: Environ) -> ClusterSpec | None:
    """The cluster of a Slurm step, or None. sbatch and salloc set SLURM_NTASKS too, but start only one task."""
    is_step = any(environ.get(name) for name in ("SLURM_STEP_ID", "SLURM_STEP_NODELIST"))
    if not is_step or not environ.get("SLURM_PROCID") or ("SLURM_PTY_PORT" in environ and os.isatty(0)):
        return None
    step = variable(environ, "SLURM_STEP_ID")
    size = variable(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if step >= _FIRST_SPECIAL_STEP or size <= 1:
        return None
    nodes = expand_nodes(environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", ""))
    job = variable(environ, "SLURM_JOB_ID")
    host = nodes[0] if len(nodes) > 1 else "127.0.0.1"
    coordinator = address("SLURM_STEP_NODELIST", addresses.join(host, _port(environ, 101 * job + step)))
    spec = _by_rank(SRUN, environ, variable(environ, "SLURM_PROCID"), size, coordinator)
    counts = [
        int(tasks)
        for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        for _ in range(int(times or 1))
    ]
    return replace(
        spec,
        hosts=tuple(nodes) if len(nodes) > 1 else spec.hosts,
        local_rank=variable(environ, "SLURM_LOCALID"),
        local_tasks=dict(enumerate(counts)).get(variable(environ, "SLURM_NODEID"), -(-size // len(nodes))),
        cores=variable(environ, "SLURM_CPUS_PER_TASK") or None,
        job=f"slurm-{job}.{step}",
    )


def expand_nodes(text: str) -> list[str]:
    """The names in one of Slurm's node lists, such as `gpu[08-10,15],rack[1-2]n[1-4]`."""
    groups = _NODES.findall(text)
    if not groups or _NODES.sub("", text).strip(", "):
        raise ClusterError(f"SLURM_STEP_NODELIST is {text!r}. Use a list of nodes as srun sets it: node[01-04,07].")
    return [
        "".join(parts)
        for group in groups
        for parts in product(*(_numbers(p) if p.startswith("[") else [p] for p in re.split(f"({_RANGES})", group)))
    ]


def _numbers(ranges: str) -> list[str]:
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [str(n).zfill(len(first)) for first, last in bounds for n in range(int(first), int(last or first) + 1)]


def _master(environ: Environ) -> str:
    return environ.get("MASTER_ADDR", "").strip().strip("[]")


def _port(environ: Environ, seed: int) -> int:
    port = variable(environ, "PACELINE_PORT", default=_FIRST_PORT + seed % _PORTS)
    if not 0 < port <= 65535:
        raise ClusterError(f"PACELINE_PORT is {port}. Use a port from 1 to 65535 that is free on the first host.")
    return port


def _by_rank(source: str, environ: Environ, rank: int, size: int, coordinator: str) -> ClusterSpec:
    servers = variable(environ, "PACELINE_SERVERS")
    if rank >= size:
        raise ClusterError(f"{source} gives this task rank {rank} of {size}. Use a rank from 0 to {size - 1}.")
    if servers >= size:
        raise ClusterError(
            f"PACELINE_SERVERS is {servers}, but {source} started {counted(size, 'task')}, which leaves no worker. "
            "Start more tasks, or ask for fewer servers."
        )
    workers = size - servers
    role, index = ("worker", rank) if rank < workers else ("ps", rank - workers)
    hosts = (addresses.split(coordinator)[0],) if coordinator else ()
    return ClusterSpec(source, role, index, workers, servers, coordinator=coordinator, hosts=hosts)
