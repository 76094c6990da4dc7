"""The commands that start each thing we measure."""

import os
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.launch import Launch
from benchmarks.workloads import WORKERS

Entry = Callable[[str, Path], Launch]
"""From a workload's name and a job's folder to the processes to start."""

PACELINE = [sys.executable, "-m", "paceline"]
FRAMEWORKS = ("trainer", "accelerate", "lightning")
_SCRIPTS = Path(__file__).parent / "scripts"


def script(name: str, *arguments: object) -> list[str]:
    return [str(_SCRIPTS / f"{name}.py"), *map(str, arguments)]


def paceline_run(workers: int = WORKERS, servers: int = 0) -> list[str]:
    return [*PACELINE, "run", "--workers", str(workers), "--servers", str(servers)]


def torchrun(workers: int = WORKERS) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={workers}"]


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def alone(workload: str, folder: Path) -> Launch:
    return Launch([[sys.executable, *script("train_alone", workload, folder, index)] for index in range(WORKERS)])


def lone_session(workload: str, folder: Path, *, seconds: float) -> Launch:
    return Launch([[sys.executable, *script("lone_session", workload, folder, seconds)]], workers=1)


def framework(workload: str, folder: Path, *, name: str, start: list[str]) -> Launch:
    return Launch([[*start, *script("train_framework", name, workload, folder)]])


def ddp(workload: str, folder: Path, *, save_every: int = 0) -> Launch:
    restarts = f"--max-restarts={100 if save_every else 0}"
    return Launch([[*torchrun(), restarts, *script("train_ddp", workload, folder, save_every)]])


def tensorflow(workload: str, folder: Path, *, mode: str) -> Launch:
    addresses = free_addresses(1 + WORKERS)
    tasks = [("ps", 0), *(("worker", index) for index in range(WORKERS))]
    programs = [script("train_tensorflow", workload, folder, mode, *task, *addresses) for task in tasks]
    return Launch([[sys.executable, *program] for program in programs], servers=1)


def torchft(workload: str, folder: Path, *, timeouts: str) -> Launch:
    [address] = free_addresses(1)
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    lighthouse = ["env", f"PATH={folders}", "torchft_lighthouse", "--min_replicas=1", f"--bind={address}"]
    if timeouts == "tuned":
        lighthouse += ["--heartbeat_timeout_ms=300", "--join_timeout_ms=100", "--quorum_tick_ms=10"]
    # torchft leaves restarts to a scheduler. This one restarts at once, after SIGKILL (137) only.
    restart = ["sh", "-c", 'while "$@"; [ $? = 137 ]; do :; done; exit 1', "restart", sys.executable]
    workers = [
        [*restart, *script("train_torchft", workload, folder, index, address, timeouts)] for index in range(WORKERS)
    ]
    return Launch([lighthouse, *workers])


def paceline(
    workload: str, folder: Path, *, strategy: str, options: tuple[str, ...] = (), directory: bool = False
) -> Launch:
    servers = int(strategy != "allreduce")
    run = [*paceline_run(servers=servers), "--strategy", strategy]
    program = script("train_paceline", workload, folder, strategy, *([folder / "run"] if directory else []))
    return Launch([[*run, *options, *program]], servers=servers)


def with_secret(workload: str, folder: Path, *, entry: Entry, encryption: bool) -> Launch:
    settings = [f"PACELINE_SECRET={secrets.token_hex(16)}", *([] if encryption else ["PACELINE_ENCRYPTION=off"])]
    launch = entry(workload, folder)
    return replace(launch, commands=[["env", *settings, *command] for command in launch.commands])


def predicting(workload: str, folder: Path, *, workers: int, batch: int, counts: tuple[int, ...]) -> Launch:
    """One worker is a plain process, which pays for no coordinator."""
    start = [sys.executable] if workers == 1 else paceline_run(workers)
    return Launch([[*start, *script("predict_paceline", workload, folder, batch, *counts)]], workers)


def saving_rows(workload: str, folder: Path, *, rows: int) -> Launch:
    run = [*paceline_run(servers=1), "--strategy", "sync"]
    return Launch([[*run, *script("save_rows", workload, folder, rows)]], servers=1)


def open_rows(workload: str, folder: Path, *, part: str, rounds: int) -> Launch:
    return Launch([[*paceline_run(1, servers=1), *script("open_rows", part, folder, rounds)]], workers=1, servers=1)


def with_table(workload: str, folder: Path, *, strategy: str, table: str) -> Launch:
    launch = paceline(workload, folder, strategy=strategy)
    return replace(launch, commands=[["env", f"TABLE={table}", *command] for command in launch.commands])


def torchrec(workload: str, folder: Path, *, sharding: str) -> Launch:
    return Launch([[*torchrun(), *script("train_torchrec", workload, folder, sharding)]])


def saving(workload: str, folder: Path, *, strategy: str) -> Launch:
    program = script("save_dense", workload, folder)
    if strategy == "alone":
        return Launch([[sys.executable, *program]], workers=1)
    servers = int(strategy == "sync")
    return Launch([[*paceline_run(servers=servers), *program]], servers=servers)


def guarding(workload: str, folder: Path, *, flags: list[str], servers: int, seconds: float) -> Launch:
    command = [*paceline_run(servers=servers), *flags, *script("guards_paceline", workload, folder, seconds)]
    return Launch([command], servers=servers)


def joining(workload: str, folder: Path, *, workers: int) -> Launch:
    run = [*paceline_run(workers), "--max-restarts", "1000"]
    return Launch([[*run, *script("join_paceline", workload, folder)]], workers=workers)


_TCP = ("--transport", "tcp")
_ASYNC_TCP = partial(paceline, strategy="async", options=_TCP)

ENTRIES: dict[str, Entry] = {
    "alone": alone,
    "ddp": ddp,
    "ddp-restart": partial(ddp, save_every=100),
    "tf-async": partial(tensorflow, mode="async"),
    "tf-sync": partial(tensorflow, mode="sync"),
    "torchft": partial(torchft, timeouts="default"),
    "torchft-tuned": partial(torchft, timeouts="tuned"),
    "async": partial(paceline, strategy="async"),
    "async-tcp": _ASYNC_TCP,
    "async-encrypted": partial(with_secret, entry=_ASYNC_TCP, encryption=True),
    "async-authenticated": partial(with_secret, entry=_ASYNC_TCP, encryption=False),
    "sync": partial(paceline, strategy="sync"),
    **{f"{name}-open": partial(with_table, strategy=name, table="open") for name in ("async", "sync")},
    "sync-rowwise": partial(with_table, strategy="sync", table="rowwise"),
    "torchrec": partial(torchrec, sharding="column_wise"),
    "torchrec-table-wise": partial(torchrec, sharding="table_wise"),
    "sync-tcp": partial(paceline, strategy="sync", options=_TCP),
    "allreduce": partial(paceline, strategy="allreduce"),
    "allreduce-tcp": partial(paceline, strategy="allreduce", options=_TCP),
    "sync-ready": partial(paceline, strategy="sync", directory=True),
    "sync-bare": partial(paceline, strategy="sync", options=("--max-restarts", "0", "--lease", "3600")),
    **{name: partial(framework, name=name, start=[*paceline_run(), "--adopt"]) for name in FRAMEWORKS},
    **{f"{name}-ddp": partial(framework, name=name, start=torchrun()) for name in FRAMEWORKS},
}
