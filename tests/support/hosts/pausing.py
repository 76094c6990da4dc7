"""A Session that a test can hold at a step, and that leaves its outcome in the file RESULT.

PAUSE=n      says "paused" before global step n + 1, and waits for a line on stdin, or in the named pipe GATE.
AWAIT=n      from global step n, waits for every listed worker to be back, and dawdles until each has trained.
"""

import os
import sys
import time
from pathlib import Path

import torch

import paceline
from paceline.coordinator.remote import status


class Session(paceline.Session):
    def __init__(self, model, *arguments, **options):
        print("opening", file=sys.stderr, flush=True)
        self.watched, self.seen = model, []
        super().__init__(model, *arguments, **options)

    def step(self, *batch):
        self.seen.append(self.global_step)
        if os.environ.get("PAUSE") == str(self.global_step):
            del os.environ["PAUSE"]
            self.pause()
        if self.global_step >= int(os.environ.get("AWAIT", sys.maxsize)):
            self._await_workers()
        return super().step(*batch)

    def pause(self):
        print("paused", file=sys.stderr, flush=True)
        Path(os.environ["GATE"]).read_text() if "GATE" in os.environ else sys.stdin.readline()

    def _await_workers(self):
        while True:
            tasks = status(self.cluster.coordinator, 60).tasks
            workers = [task for task in tasks if task.role == "worker"]
            if all(task.connected and task.state != "starting" for task in workers):
                break
            time.sleep(0.1)
        if all(task.steps for task in workers):
            del os.environ["AWAIT"]
        else:
            time.sleep(1)

    def __exit__(self, kind, *details):
        super().__exit__(kind, *details)
        if kind is None:
            outcome = {"weights": self.watched.state_dict(), "seen": self.seen, "strategy": self.strategy.name}
            torch.save(outcome, os.environ["RESULT"])
