"""Faults that a job brings on itself, by step number and point in the protocol. Each happens once."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import psutil

import paceline
from paceline import fault_points
from paceline.collective.links import Link
from paceline.worker.process import WorkerProcess

CUT_GROUP = 4242
"""A worker that may be cut off takes this group id, by which nftables knows its packets."""
_UNDER_A_PLAN = {
    f"{side} {in_group}": f"{side} {request}"
    for side in ("before", "after")
    for in_group, request in {"Ballot": "Ready", "Choice": "StepChoice", "Numbers": "AllReduceStats"}.items()
}
"""A message in the group is also the point of the request that it replaces."""


@dataclass
class At:
    """When `worker` (any, if None) comes to `point` at or after `step`, it does `action` to `target`.

    A point is "body", "evaluate", "write", "connect", or "before"/"after" and the name of a request.
    """

    step: int
    action: str
    target: str = "self"
    worker: int | None = None
    point: str = "body"


class Injector:
    def __init__(self, plan, folder, index):
        self.plan, self.folder, self.index = plan, folder, index

    @cached_property
    def link(self):
        return WorkerProcess.of(paceline.Cluster.detect()).client

    def reach(self, point):
        """Does this worker's faults in their order."""
        points = (point, _UNDER_A_PLAN.get(point))
        for number, fault in enumerate(self.plan):
            mark = self.folder / f"fault-{number}"
            if fault.worker not in (None, self.index) or mark.exists():
                continue
            if fault.point not in points or self.link.view.step < fault.step:
                return
            if fault.action == "await":  # Every worker waits, or under Async the others would finish.
                while not (mark.exists() or self.holds(fault.target)):
                    time.sleep(0.05)
                mark.touch()
                continue
            with suppress(FileExistsError):
                mark.touch(exist_ok=False)
                self.act(fault)

    def count_hops(self):
        """Adds the points "hop 1" and so on, before each message of a vote over the network."""
        send, hops = Link.send, []

        def counted(link, data):
            if b"Ballot" in data:
                hops.append(data)
                self.reach(f"hop {len(hops)}")
            send(link, data)

        Link.send = counted
        fault_points.listeners.append(lambda point: hops.clear())

    def tasks(self):
        return {f"{task.role} {task.index}": task for task in self.link.status().tasks}

    def pid(self, target):
        if target == "self":
            return os.getpid()
        if target == "coordinator":
            return coordinator_pid()
        if target == "launcher":
            return os.getppid()
        return self.tasks()[target].pid

    def holds(self, condition):
        """Conditions are "worker 1 joining", "ps 0 serving", "worker 0 lost", "copies 2" and "checkpoint 10"."""
        name, _, state = condition.rpartition(" ")
        if name == "checkpoint":
            manifests = self.folder.glob("run/checkpoints/*/manifest.json")
            return any(json.loads(path.read_text())["step"] == int(state) for path in manifests)
        if name == "copies":
            return all(len(holders) == int(state) for holders in self.link.wait_status().shard_map.holders)
        return (task := self.tasks().get(name)) and task.state in state.split("|")

    def act(self, fault):
        print(f"fault: {fault}", flush=True)
        if fault.action.startswith("SIG"):
            pids = [self.pid(target) for target in fault.target.split(",")]
            for pid in pids:
                os.kill(pid, getattr(signal, fault.action))
        elif fault.action == "raise":
            raise ZeroDivisionError("planned")
        elif fault.action == "hold the GIL":
            ctypes.PyDLL(None).sleep(int(fault.target))
        elif fault.action == "pause coordinator":
            pid = self.pid("coordinator")
            os.kill(pid, signal.SIGSTOP)
            time.sleep(float(fault.target))
            os.kill(pid, signal.SIGCONT)
        elif fault.action == "nft":
            rule, _, seconds = fault.target.partition(" for ")
            table = f"table inet cut {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
            subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
            if seconds:
                self.healer = subprocess.Popen(["sh", "-c", f"sleep {seconds}; nft flush ruleset"])
        elif fault.action == "fill":
            with suppress(OSError), open(f"{fault.target}/filler", "wb") as filler:
                while True:
                    filler.write(bytes(4096))
        elif fault.action == "spoil":
            for folder in (self.folder / "run" / "checkpoints").iterdir():
                if not (folder / "manifest.json").exists():
                    shutil.rmtree(folder)
        elif fault.action == "heal":
            subprocess.run(["nft", "flush", "ruleset"], check=True)
        else:
            raise ValueError(fault.action)


def coordinator_pid():
    """For a task of `paceline run`, which is the parent of both."""
    (process,) = [p for p in psutil.Process().parent().children() if "paceline.coordinator" in cmdline(p)]
    return process.pid


def cmdline(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []
