"""`allreduce` at every step over a slow link: beside DDP, and with and without overlapping the backward pass."""

import json
import secrets
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.entries import script
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.link.network import DEVICE, Network, address, network
from benchmarks.report import print_table, ratios, spread
from benchmarks.rounds import Run, alternate, note
from benchmarks.workloads import WORKERS

NAMES = ["link-overlap", "link-no-overlap", "link-ddp"]
_PORT = 7001


def measure(run: Run) -> None:
    for workload in run.workloads or ["deep", "small"]:
        _measure(run, workload)


def _measure(run: Run, workload: str) -> None:
    environ = {"GLOO_SOCKET_IFNAME": DEVICE, "PACELINE_SECRET": secrets.token_hex(16), "PACELINE_TRANSPORT": "tcp"}
    rates: dict[str, list[float]] = {name: [] for name in NAMES}
    jobs: dict[str, Job] = {}
    with run.attempt("overlap", "the slow link"), ExitStack() as stack:
        for name in alternate(run.chosen(NAMES), run.rounds or 2):
            if name not in jobs:
                note(f"starting {name} on the slow link")
                commands = partial(_commands, name=name, hosts=stack.enter_context(network(WORKERS)))
                jobs[name] = stack.enter_context(Job(commands, workload, environ))
            with jobs[name].turn():
                rates[name].append(jobs[name].rate(run.seconds or 8))
        print_table(
            f"`allreduce` on `{workload}` over the slow link",
            ["Entry", "Examples a second", *(f"To `{other}`" for other in NAMES[1:])],
            [
                [
                    name,
                    spread(rates[name], ",.0f"),
                    *(spread(ratios(rates[name], rates[to]), ".2f") for to in NAMES[1:]),
                ]
                for name in run.chosen(NAMES)
            ],
        )


def _commands(workload: str, folder: Path, *, name: str, hosts: Network) -> Launch:
    cluster, commands = {"worker": [f"{address(host)}:{_PORT}" for host in range(WORKERS)]}, []
    for host in range(WORKERS):
        (scratch := folder / f"host-{host}").mkdir()
        if name == "link-ddp":
            torchrun = [
                f"--nnodes={WORKERS}",
                f"--node-rank={host}",
                f"--master-addr={address(0)}",
                "--nproc-per-node=1",
            ]
            # Its default of 25 MiB would put this whole model in one bucket.
            command = ["BUCKET_MIB=2", sys.executable, "-m", "torch.distributed.run", *torchrun]
            command += script("train_ddp", workload, folder, 0)
        else:
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})
            command = [f"TF_CONFIG={config}", f"OVERLAP={name == 'link-overlap':d}", sys.executable]
            command += script("train_paceline", workload, folder, "allreduce")
        commands.append(hosts.on(host, "env", f"TMPDIR={scratch}", *command))
    return Launch(commands)
