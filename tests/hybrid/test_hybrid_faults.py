"""A cut model goes on after a death, with the same weights: from replicas, or from copies of its pieces."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from itertools import groupby

import pytest
import torch
from torch.testing import assert_close

import paceline
from cutting import surviving
from launching.commands import PACELINE, Command

pytestmark = pytest.mark.timeout(400)
slow = pytest.mark.slow
REPLICAS = {
    "stages": "stages=2",
    "split": "split=blocks,split_size=2",
    "shards": "shard_size=2",
}
WITHOUT_REPLICAS = {
    "stages": "stages=blocks.0+blocks.1+head",
    "split": "split=blocks",
    "shards": "shard=true",
    "stages and shards": "stages=2,shard=true",
    "split and shards": "split=blocks,split_size=2,shard=true,recompute=true",
    "stages and split": "stages=2,split=blocks",
}
POINTS = ["forward", "backward", "optimizer", "write pieces"]


class Job:
    def __init__(self, folder):
        self.folder, self._commands = folder, []

    def start(self, layout, faults, *flags, workers=4, model="tower", loop="step", env=None):
        self.faults, self.model = faults, model
        job = {"faults": faults, "model": model, "loop": loop}
        job["usual"] = surviving.SLICES // (workers if faults else 4)
        (self.folder / "job.json").write_text(json.dumps(job))
        imports = ["--import", "transformers.models.llama.modeling_llama"] * (model == "llama")
        flags = ["--strategy", f"hybrid:{layout}", "--lease", surviving.LEASE, "--max-restarts", 50, *imports, *flags]
        return self.launch("--workers", workers, *flags, env=env)

    def launch(self, *flags, env=None):
        self._commands.append(Command([*PACELINE, "run", *flags, surviving.__file__, self.folder], env=env))
        return self._commands[-1]

    def run(self, *arguments, **options):
        (self.folder / "go").touch()
        command = self.start(*arguments, **options)
        assert command.finish() == 0
        assert len(list(self.folder.glob("fault-*"))) == len(self.faults)
        self.output = command.output
        return self

    def assert_one_process(self, workers=range(4)):
        results = [torch.load(self.folder / f"result-{index}") for index in workers]
        (steps,) = {result.pop("step") for result in results}
        for result in results:
            assert_close(result, surviving.plain(self.model, steps), rtol=0, atol=1e-6)

    def assert_survived(self):
        """Only those that were killed have had another process, and none has read a checkpoint."""
        self.assert_one_process()
        kills = Counter(worker for worker, _, name in self.faults if name != "SIGSTOP")
        assert [len(self.lines(f"pids-{index}")) for index in range(4)] == [1 + kills[index] for index in range(4)]
        assert "Resuming" not in self.output and "Going back" not in self.output and "Warning" not in self.output

    def lines(self, name):
        path = self.folder / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def slices_carried(self, index):
        return [int(count) for count, _ in groupby(count for _, count in self.lines(f"carried-{index}"))]

    def close(self):
        for command in self._commands:
            command.close()


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.close()


def every_rank(name, shift):
    """Each point once, each on another rank. The first victim is also struck while it comes back."""
    faults = [[(number + shift) % 4, point, name] for number, point in enumerate(POINTS)]
    return [[shift % 4, "forward", "SIGKILL"], [shift % 4, "load piece", name], *faults]


def layouts(table, quick):
    """Between them they strike every rank at every point. The `quick` one has only two kills."""
    cases = [pytest.param(table[quick], every_rank("SIGKILL", 0)[3:5], id=f"{quick}, briefly")]
    for number, (name, layout) in enumerate(table.items()):
        for shift in [number % 4, *[3] * (name == "shards" and len(table) < 4)]:
            cases.append(pytest.param(layout, every_rank("SIGKILL", shift), id=f"{name}-{shift}", marks=slow))
    return cases


def assert_each_has_written_pieces(job):
    newest = max(path.parent for path in (job.folder / "run" / "checkpoints").glob("*/manifest.json"))
    assert all(list(newest.glob(f"*worker-{index}-*")) for index in range(4))
    step = json.loads((newest / "manifest.json").read_text())["step"]
    assert_close(paceline.load_weights(newest), surviving.plain("tower", step)["weights"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("layout", "faults"), layouts(REPLICAS, quick="stages"))
def test_with_replicas_a_kill_at_any_point_costs_only_the_step(job, layout, faults):
    job.run(layout, faults).assert_survived()
    assert all(2 in job.slices_carried(index) for index in range(4)), "each has carried another group's slices"
    assert_each_has_written_pieces(job)


@pytest.mark.parametrize(("layout", "faults"), layouts(WITHOUT_REPLICAS, quick="split and shards"))
def test_with_copies_a_kill_at_any_point_costs_only_the_step(job, layout, faults):
    job.run(layout, faults, "--copies", 2).assert_survived()


@slow
@pytest.mark.parametrize(
    ("layout", "shift"),
    [
        (REPLICAS["stages"], 1),
        (REPLICAS["split"], 2),
        (REPLICAS["shards"], 3),
        (WITHOUT_REPLICAS["stages and shards"], 0),
    ],
)
def test_a_worker_that_is_frozen_at_any_point_comes_back_in_its_own_process(job, layout, shift):
    faults = [*every_rank("SIGSTOP", shift), [shift, "backward", "hang"]]
    job.run(layout, faults, "--copies", 2 if "shard=true" in layout else 1).assert_survived()


@slow
@pytest.mark.parametrize("loop", ["update", "backward"])
@pytest.mark.parametrize(("layout", "copies"), [(REPLICAS["split"], 1), (WITHOUT_REPLICAS["shards"], 2)])
def test_a_script_that_calls_the_model_itself_never_sees_the_death(job, loop, layout, copies):
    points = [
        "forward",
        "optimizer",
        "backward" if loop == "update" else "evaluation",
        "before StepChoice" if loop == "backward" else "after Arrival",
    ]
    faults = [[worker, point, "SIGKILL"] for worker, point in enumerate(points)]
    job.run(layout, faults, "--copies", copies, loop=loop).assert_survived()


def give_a_step_up_on_one_worker():
    model, optimizer, scheduler, loss, data = surviving.prepared("tower")
    options = {"strategy": "hybrid:split=blocks,split_size=2", "slices": surviving.SLICES, "clip_norm": surviving.CLIP}
    with paceline.Session(model, optimizer, scheduler=scheduler, **options) as session:
        backend, reasons = session._runtime.transaction.executor.backend, []
        for inputs, targets in session.batches(data, surviving.BATCH, shuffle=False):
            if is_struck := session.global_step == 1 and "retry" not in reasons:
                backend.runner.forget_passes()  # As all do when they connect again.
            outputs = model(inputs)
            if is_struck and session.cluster.index == 0:
                backend._group.void_update()
            reasons.append(session.update(loss(outputs, targets)).reason)
            if session.last_step.applied:
                surviving.clamp(model)
    return dict(model.state_dict()), session.global_step, reasons.count("retry")


@slow
def test_a_step_that_one_worker_gives_up_after_a_split_forward_pass_is_made_again():
    for weights, steps, retries in paceline.launch(give_a_step_up_on_one_worker, workers=2, max_restarts=0):
        assert retries == 1
        assert_close(weights, surviving.plain("tower", steps)["weights"])


@slow
def test_with_both_the_last_replica_has_copies_and_survives_the_death_of_a_sender(job):
    faults = [[0, "forward", "SIGKILL"], [2, "send piece", "SIGKILL"], [1, "before Ballot", "SIGKILL"]]
    job.run(REPLICAS["shards"], faults, "--copies", 2).assert_survived()


@slow
@pytest.mark.parametrize(("loop", "point"), [("step", "forward"), ("update", "forward"), ("update", "evaluation")])
def test_two_groups_that_each_lose_another_position_at_once_mend_each_other(job, loop, point):
    job.run(REPLICAS["shards"], [[0, point, "with 3"]], loop=loop).assert_one_process()
    assert_each_has_written_pieces(job)
    if point == "forward":  # In an evaluation, the only source has yet to make its edit, so all may restart.
        assert [len(job.lines(f"pids-{index}")) for index in range(4)] == [2, 1, 1, 2]


@slow
@pytest.mark.parametrize("layout", ["shard_size=2", "stages=2"])
def test_a_llama_with_dropout_goes_from_4_workers_to_2_and_back(job, layout):
    job.run(layout, [[1, "backward", "SIGKILL"]], model="llama").assert_survived()
    assert job.slices_carried(2) == job.slices_carried(3) == [1, 2, 1]


@slow
def test_join_adds_a_whole_group_and_an_odd_worker_waits(job):
    first = job.start(REPLICAS["shards"], [], workers=2)
    while len(job.lines("carried-0")) < 3:
        assert first.popen.poll() is None
        time.sleep(0.1)
    second = job.launch("--join", job.folder / "run", "--workers", 3)
    status = [*PACELINE, "status", job.folder / "run"]
    while b"worker 5 (not running, so its group idles)" not in b" ".join(subprocess.check_output(status).split()):
        assert second.popen.poll() is None
    (job.folder / "go").touch()
    assert (first.finish(), second.finish()) == (0, 0)
    job.assert_one_process(range(5))
    assert [job.slices_carried(index) for index in range(5)] == [[2, 1], [2, 1], [1], [1], []]


@pytest.mark.parametrize("cause", [pytest.param("given up", marks=slow), "late"])
def test_without_a_replacement_the_survivors_save_and_name_the_worker(job, cause):
    faults = [[0, "backward", "SIGKILL" if cause == "given up" else "hang"]]
    flags = ["--max-restarts", 0, "--min-workers", 1] if cause == "given up" else []
    environ = os.environ | {"PACELINE_PATIENCE": "4"}
    command = job.start("shard=true", faults, "--copies", 2, *flags, workers=2, env=environ)
    step = int(command.hear(r"JobError: Worker 0 has ended or has not come.* have saved step (\d+) as")[1])
    assert step == int(job.lines("carried-1")[-1][0]) == int((job.folder / "fault-0").read_text())
    expected = surviving.plain("tower", step)["weights"]
    assert_close(paceline.load_weights(job.folder / "run"), expected, rtol=0, atol=1e-6)


@slow
@pytest.mark.parametrize("loop", ["step", "update"])
def test_sigterm_saves_while_the_job_waits_for_a_replacement(job, loop):
    command = job.start("shard=true", [[0, "optimizer", "hang"]], "--copies", 2, workers=2, loop=loop)
    command.hear("has waited .* for worker 0 .not running")
    os.kill(int(job.lines("pids-1")[0][0]), signal.SIGTERM)
    step = int(command.hear(r"Leaving at step (\d+) after SIGTERM; saved")[1])
    model = surviving.prepared("tower")[0]
    model.load_state_dict(paceline.load_weights(job.folder / "run"))
    if loop == "update":  # That script waits in a call of the model, between its update and its edit.
        surviving.clamp(model)
    assert_close(dict(model.state_dict()), surviving.plain("tower", step)["weights"], rtol=0, atol=1e-6)


@slow
def test_a_piece_that_is_nowhere_restarts_all_from_the_checkpoint(job):
    job.run(REPLICAS["stages"], [[0, "forward", "SIGKILL"], [2, "send piece", "SIGKILL"]]).assert_one_process()
    assert "Resuming at step" in job.output
