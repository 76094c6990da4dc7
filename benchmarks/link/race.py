"""One entry's run across the link, until its weights reach the target or its time is up."""

import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.entries import script
from benchmarks.job import Job
from benchmarks.launch import Launch
from benchmarks.link import snapshots
from benchmarks.link.network import DEVICE, Network, address, network
from benchmarks.link.recipes import RECIPES, TARGET
from benchmarks.link.snapshots import Point
from benchmarks.workloads import WORKERS

_PORT = 7001  # Each run has new namespaces, so it is free.


def race(name: str, seed: int, cap: float, score: Callable[[np.ndarray], float]) -> list[Point]:
    """The scored snapshots, up to the first that reaches the target or the last within `cap` seconds.

    A snapshot carries its own time, so scoring is off the clock. It uses only a core that is idle.
    """
    points: list[Point] = []
    environ = {
        "GLOO_SOCKET_IFNAME": DEVICE,
        "PACELINE_SECRET": secrets.token_hex(16),
        "PACELINE_TRANSPORT": "tcp",  # These hosts share memory, which would go around the link.
    }
    with (
        network(WORKERS + RECIPES[name].server) as hosts,
        Job(partial(_commands, hosts=hosts, seed=seed), name, environ) as job,
        ThreadPoolExecutor(1, "scoring") as idle,
    ):
        thread = idle.submit(threading.get_native_id).result()

        def is_decided() -> bool:
            return bool(points) and (points[-1].accuracy >= TARGET or points[-1].seconds > cap)

        def score_all() -> None:
            while not is_decided() and (path := snapshots.path_of(job.folder, len(points))).exists():
                points.append(snapshots.take(path, score))

        job.wait_for("every worker had stepped", (job.folder / "started").exists)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        end, scoring = time.monotonic() + cap, idle.submit(score_all)

        def is_over() -> bool:
            nonlocal scoring
            if scoring.done():
                scoring.result()
                scoring = idle.submit(score_all)
            return is_decided() or time.monotonic() > end

        job.wait_for("the target or the cap", is_over, extra_seconds=cap)
        job.kill()
        with suppress(PermissionError):  # On a busy machine, an idle thread would take minutes to finish.
            os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
        scoring.result()
        score_all()
    return [point for point in points if point.seconds <= cap]


def _commands(name: str, folder: Path, *, hosts: Network, seed: int) -> Launch:
    """Worker i is on host i, and the server on the next. Paceline's coordinator is on worker 0's."""
    recipe = RECIPES[name]
    snapshots.prepare(folder)
    cluster = {"worker": [f"{address(host)}:{_PORT}" for host in range(WORKERS)]}
    if recipe.server:
        cluster["ps"] = [f"{address(WORKERS)}:{_PORT}"]
    tasks = [(role, index) for role, addresses in cluster.items() for index in range(len(addresses))]
    commands = []
    for host, (role, index) in enumerate(tasks):
        (scratch := folder / f"host-{host}").mkdir()
        if recipe.is_peer:
            settings = [f"MASTER_ADDR={address(0)}", f"MASTER_PORT={_PORT}", f"RANK={index}", f"WORLD_SIZE={WORKERS}"]
        else:
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            settings = [f"TF_CONFIG={config}", f"PACELINE_STRATEGY={recipe.method}"]
        program = script("link_torch" if recipe.is_peer else "link_paceline", name, folder, hosts.counter, seed)
        commands.append(hosts.on(host, "env", f"TMPDIR={scratch}", *settings, sys.executable, *program))
    return Launch(commands, servers=int(recipe.server))
