"""Runs many cases as successive Sessions of one job, since starting a job takes seconds."""

import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import paceline
from paceline.worker.process import WorkerProcess

ACCUSING = ("wrong", "replica", "evicted", "script", "poison")
"""No case has a fault, so such an alert would be false."""


@dataclass(frozen=True)
class Layout:
    """With no workers to launch, the cases run in the test's own process."""

    launched: int
    servers: int = 0
    transport: str | None = None
    max_slice: float | None = None

    @property
    def workers(self):
        return self.launched or 1

    def __str__(self):
        if not self.launched:
            return "alone"
        name = f"sync-{self.launched}+{self.servers}" if self.servers else f"allreduce-{self.launched}"
        return f"{name}-{self.transport}" if self.transport else name


@dataclass(frozen=True)
class Worker:
    index: int
    count: int
    folder: Path
    """The case's own, which all workers share."""


class Job:
    """Results go through files, so that a job which fails keeps those of the cases before."""

    def __init__(self, layout: Layout, cases: dict[str, Callable], folder: Path, **more):
        self.layout, self.folder, self.failure = layout, folder, None
        for name in cases:
            (folder / name).mkdir(parents=True, exist_ok=True)
        if not layout.launched:
            _run_all(cases, folder)
            return
        options = {
            "workers": layout.launched,
            "servers": layout.servers,
            "transport": layout.transport,
            "max_restarts": 0,
        } | more
        try:
            paceline.launch(_run_all, cases, folder, max_slice=layout.max_slice, **options)
        except paceline.PacelineError as error:
            self.failure = str(error)

    def results(self, name, warning=None):
        """What each worker returned. Paceline may have warned only with the text `warning`."""
        paths = [self.folder / name / f"worker-{index}.pt" for index in range(self.layout.workers)]
        outcomes = [torch.load(path, weights_only=False) for path in paths if path.exists()]
        for outcome in outcomes:
            if "error" in outcome:
                pytest.fail(outcome["error"], pytrace=False)
        if len(outcomes) < len(paths):
            pytest.fail(f"The job ended before this case. {self.failure}", pytrace=False)
        texts = [text for outcome in outcomes for text in outcome["warnings"]]
        assert [text for text in texts if warning is None or warning not in text] == []
        assert bool(texts) == bool(warning)
        assert [text for outcome in outcomes for text in outcome["accusations"]] == []
        return [outcome["result"] for outcome in outcomes]


def _is_in_a_job(cluster):
    return cluster.coordinator and WorkerProcess.current and WorkerProcess.current.client


def _run_all(cases, folder):
    cluster = paceline.Cluster.detect()
    for name, case in cases.items():
        began = time.time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", paceline.PacelineWarning)
            try:
                outcome = {"result": case(Worker(cluster.index, cluster.num_workers, folder / name))}
            except Exception:
                outcome = {"error": f"On worker {cluster.index}: {traceback.format_exc()}"}
        outcome["warnings"] = [str(w.message) for w in caught if w.category is paceline.PacelineWarning]
        faults = WorkerProcess.of(cluster).client.status().faults if _is_in_a_job(cluster) else []
        outcome["accusations"] = [fault.what for fault in faults if fault.kind in ACCUSING and fault.time > began]
        torch.save(outcome, folder / name / f"worker-{cluster.index}.pt")
