"""Hooks and the Estimator on real clusters, whose chiefs, servers and evaluators are really killed."""

import json
import os
import runpy
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import paceline
from lifecycle import jobs
from lifecycle.kit import curves, outputs_of, plain, saved, scores_of, steps_in

SUPPORT = Path(__file__).parents[1] / "support"
EXAMPLES = SUPPORT.parents[1] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
PLAIN = plain(30)

pytestmark = pytest.mark.timeout(600)


def launch(*arguments, **options):
    """With a secret, without which the coordinator relays no files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_SECRET", secrets.token_hex(16))
        return paceline.launch(*arguments, workers=2, servers=1, **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    replayed, survived = launch(jobs.without_an_evaluator, folder)
    assert replayed["asynchronous"][:2] == survived["asynchronous"][:2]
    return lambda case: (folder / case, [json.loads((folder / f"{case}-{i}.json").read_text()) for i in (0, 1)])


def test_summaries_have_no_step_twice_after_a_rollback(job):
    folder, histories = job("a_server_dies")
    assert histories[1] > 1
    expected = [(step, (PLAIN[step - 1]["loss"] + PLAIN[step]["loss"]) / 2) for step in range(2, 25, 2)]
    assert_close(curves(folder / "summaries/train")["loss"], expected, rtol=0, atol=1e-5)
    expected = [(step, scores_of(PLAIN[step]["weights"])["loss"]) for step in range(4, 25, 4)]
    assert_close(curves(folder / "summaries/eval")["loss"], expected, rtol=0, atol=1e-5)


def test_the_next_chief_goes_on_with_the_patience_the_best_and_the_summaries(job):
    folder, steps = job("the_chief_dies")
    assert (folder / "killed").exists()
    assert steps == [20, 20]
    ((step, (_, weights)),) = saved(folder / "best/eval").items()
    assert step == 4
    assert_close(weights, PLAIN[4]["weights"])
    assert steps_in(folder / "summaries/train") == list(range(2, 21, 2))
    assert steps_in(folder / "summaries/eval") == list(range(4, 21, 4))


def test_workers_in_lockstep_share_each_evaluation(job):
    assert job("evaluations_are_shared")[1] == [[4, 8, 10]] * 2


def test_under_async_each_best_checkpoint_has_the_weights_that_earned_its_score(job):
    folder, results = job("asynchronous")
    held = saved(folder / "best/eval")
    for manifest, weights in held.values():
        assert manifest["scores"] == pytest.approx(scores_of(weights), abs=1e-6)
    assert max(held) == 47
    final = pytest.approx(scores_of(saved(folder)[47][1]) | {"global_step": 47}, abs=1e-6)
    assert [scores for result in results for scores in result[:2]] == [final] * 4
    assert_close([load_file(folder / f"exported-{index}") for index in (0, 1)], [saved(folder)[47][1]] * 2)
    assert sum(result[2] for result in results) == 1


def test_one_worker_s_infinite_loss_raises_on_all(job):
    assert all("loss is inf" in error for error in job("one_worker_diverges")[1])


def run_program(folder, data, valid, every, cluster):
    """Gives the best checkpoint's accuracy."""
    data, valid = ((torch.tensor(images).float(), torch.tensor(labels)) for images, labels in (data, valid))
    params = {"pixels": data[0].shape[1], "width": 64, "lr": 3e-3}
    paceline.Estimator(jobs.classifier_fn, folder / "pre", params=params).train(data, 32, steps=5)
    if cluster:
        launch(jobs.program, folder, data, valid, every, True, evaluator=True)
        assert (folder / "chief-killed").exists() and (folder / "evaluator-killed").exists()
    else:
        jobs.program(folder, data, valid, every, False)
    results = {path.stem: torch.load(path) for path in folder.glob("*.pt")}
    assert sorted(results) == (["evaluator-0", "worker-0", "worker-1"] if cluster else ["worker-0"])

    net, last = jobs.Classifier(params["pixels"], 64), 5 * every + 3
    diary = {int(path.name[7:]): json.loads(path.read_text()) for path in folder.glob("scored-*")}
    assert {every, 2 * every, last} <= diary.keys()
    assert {entry["by"] for entry in diary.values()} == {"evaluator" if cluster else "worker"}
    assert steps_in(folder / "run/summaries/eval") == sorted(diary)
    ((step, (manifest, weights)),) = saved(folder / "run/best/eval").items()
    assert step == max(sorted(diary), key=lambda step: (diary[step]["accuracy"], -diary[step]["error"]))
    for key, value in scores_of(weights, valid, net).items():
        assert manifest["scores"][key] == diary[step][key] == pytest.approx(value, abs=1e-5)

    final = scores_of(saved(folder / "run")[last][1], valid, net) | {"global_step": last}
    ends = results["worker-0"]["ends"]
    assert ends[0] == ends[1] and ends[0]["global_step"] == max(saved(folder / "endless")) >= 30
    for name, result in results.items():
        assert {key: result["scores"][key] for key in final} == pytest.approx(final, abs=1e-5)
        assert result["ends"] == ends
        assert_close(result["exported"], None if name == "evaluator-0" else weights)
    (rows,) = [result["rows"] for result in results.values() if result["rows"]]
    assert_close(torch.stack(rows), outputs_of(weights, valid[0], net), rtol=0, atol=1e-4)
    return manifest["scores"]["accuracy"]


@pytest.mark.parametrize("cluster", [False, True], ids=["alone", "killed"])
def test_the_estimator_program_on_digits(tmp_path, cluster):
    data, valid = runpy.run_path(str(EXAMPLES / "digits.py"))["load_digits"]()
    assert run_program(tmp_path, data, valid, 20, cluster) > 0.7


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("cluster", [False, True], ids=["alone", "killed"])
def test_the_estimator_program_on_fashion_mnist(tmp_path, cluster):
    load = runpy.run_path(str(EXAMPLES / "digits.py"))["load_idx"]
    assert run_program(tmp_path, load(FASHION, "train"), load(FASHION, "t10k"), 400, cluster) > 0.8


@contextmanager
def task(directory, kind, cluster=None, **environ):
    """`jobs.script` as one task of a TF_CONFIG job."""
    config = json.dumps({"cluster": cluster or {}, "task": {"type": kind, "index": 0}})
    environ = os.environ | environ | {"TF_CONFIG": config, "PYTHONPATH": str(SUPPORT)}
    command = [sys.executable, "-m", "lifecycle.jobs", directory]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_scored_the_last(process):
    printed, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    expected = scores_of(PLAIN[30]["weights"]) | {"global_step": 30}
    assert json.loads(printed.splitlines()[-1]) == pytest.approx(expected, abs=1e-6)
    return errors


def free_addresses(*kinds):
    with socket.socket() as first, socket.socket() as second:
        for holder in (first, second):
            holder.bind(("127.0.0.1", 0))
        return {kind: [f"127.0.0.1:{s.getsockname()[1]}"] for kind, s in zip(kinds, (first, second), strict=True)}


def test_an_evaluator_that_the_worker_does_not_know_of_follows_it_to_the_last_checkpoint(tmp_path, capsys):
    with task(tmp_path, "evaluator") as evaluator:
        jobs.script(tmp_path)
        assert_scored_the_last(evaluator)
    steps = [*range(4, 30, 4), 30]
    held = saved(tmp_path / "best/eval")
    assert set(steps) <= held.keys()
    for step, (_, weights) in held.items():
        assert_close(weights, PLAIN[step]["weights"])
    written = steps_in(tmp_path / "summaries/eval")
    assert written == sorted(set(written)) and written[-1] == 30


@pytest.mark.slow
def test_an_unlisted_evaluator_outlives_the_job_whose_server_exits_by_itself(tmp_path):
    cluster = free_addresses("chief", "ps")
    with (
        task(tmp_path, "evaluator", cluster) as evaluator,
        task(tmp_path, "ps", cluster) as server,
        task(tmp_path, "chief", cluster) as chief,
    ):
        assert_scored_the_last(chief)
        assert_scored_the_last(evaluator)
        assert server.communicate(timeout=60)[0] == "" and server.returncode == 0


@pytest.mark.slow
def test_neither_side_waits_for_ever_for_the_other(tmp_path):
    with (
        task(tmp_path / "a", "chief", free_addresses("chief", "evaluator"), PACELINE_PATIENCE="15") as chief,
        task(tmp_path / "b", "evaluator", PACELINE_PATIENCE="1") as evaluator,
    ):
        errors = assert_scored_the_last(chief)
        assert "Waiting for the evaluator (not started) to score step 30" in errors
        assert "the workers score step 30 themselves" in errors
        assert list(saved(tmp_path / "a/best/eval")) == [30]
        assert "ClusterError: The evaluator has seen no sign of the workers" in evaluator.communicate(timeout=60)[1]


@pytest.mark.slow
def test_the_example_learns_with_an_evaluator(tmp_path):
    launcher = [sys.executable, "-m", "paceline", "run", "--workers", "2", "--servers", "1", "--evaluator"]
    command = [*launcher, EXAMPLES / "estimator.py", "--steps", "300"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert int(printed.split("is right on ")[1].split()[0]) >= 340
    assert (tmp_path / "runs/estimator/best.safetensors").exists()
