"""The examples, run as a user would run them, learn what they say."""

import copy
import pickle  # noqa: TID251
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")


@pytest.fixture
def run(tmp_path):
    def run(launcher, script, *arguments):
        """Gives what the script printed. With no options for the launcher, it runs alone."""
        prefix = ["-m", "paceline", "run", "--max-restarts", "0", *launcher.split()] if launcher else []
        command = [sys.executable, *prefix, EXAMPLES / script, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        assert "PacelineWarning" not in done.stderr
        return done.stdout

    return run


def accuracy_in(printed):
    (accuracy,) = re.findall(r"test accuracy (\S+)", printed)
    return float(accuracy)


def test_the_digits_demo_learns_on_two_workers_and_a_server(run):
    assert accuracy_in(run("--workers 2 --servers 1", "digits.py")) >= 0.95


@pytest.mark.slow
def test_the_bayesian_lstm_learns_on_two_workers(run):
    assert accuracy_in(run("--workers 2", "bayesian_lstm.py")) >= 0.9


def test_the_bayesian_lstm_really_cannot_be_copied_or_pickled():
    model = runpy.run_path(str(EXAMPLES / "bayesian_lstm.py"))["BayesianLSTM"]()
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(model)
    with pytest.raises((AttributeError, pickle.PicklingError), match="lambda"):
        pickle.dumps(model.gates.posterior)


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"step \d+  loss (\S+)", printed)]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_resnet_50_learns_from_batches_fed_by_hand_on_two_workers(run):
    printed = run("--workers 2", "resnet_by_hand.py", "--steps", "15")
    first, _, last = losses_in(printed)
    assert last < first - 0.1
    assert re.findall(r"worker (\d) .* 15 steps  240 examples", printed) == ["0", "1"]
    assert len(re.findall(r"convolution\.weight +every worker", printed)) == 53


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_resnet_50_learns_in_two_stages(run):
    printed = run("--workers 2", "resnet_by_hand.py", "--steps", "15", "--layout", "pipelined")
    first, _, last = losses_in(printed)
    assert last < first - 0.1
    assert re.findall(r"worker (\d) .* 15 steps  240 examples", printed) == ["0", "1"]
    homes = re.findall(r"convolution\.weight +worker (\d)$", printed, re.MULTILINE)
    assert len(homes) == 53 and homes == sorted(homes) and min(map(homes.count, "01")) > 5


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_split_head_of_100_000_classes_learns_and_neither_it_nor_its_logits_travel(run):
    printed = run("--workers 2", "resnet_by_hand.py", "--steps", "10", "--layout", "split")
    first, last = losses_in(printed)
    assert last < first - 0.1
    assert re.search(r"classifier\.1\.weight +worker 0 \(rows 0:50000\), worker 1 \(rows 50000:100000\)", printed)
    # The backbone's gradients do travel: torchvision gives ResNet-50 25,557,032 weights, with 1,000 classes.
    backbone, logits = 4 * (25_557_032 - 2049 * 1000), 4 * 16 * 100_000
    chiefs, others = (int(sent.replace(",", "")) for sent in re.findall(r"(\S+) bytes sent", printed))
    at_start = backbone + 4 * 2049 * 50_000  # At the start, the chief gives the other worker its weights.
    for sent in (chiefs - at_start, others):
        assert 0 < sent / 10 - backbone < logits / 10


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_layout_for_several_workers_trains_resnet_50_alone_too(run):
    printed = run("", "resnet_by_hand.py", "--steps", "5", "--batch-size", "4", "--layout", "Pipelined")
    assert re.findall(r"worker (\d) .* 5 steps  20 examples", printed) == ["0"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FORTUNES.is_dir(), reason="needs Debian's fortunes")
def test_fine_tuning_on_two_workers_does_as_well_as_alone_and_saves_a_plain_model(run, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def losses(launcher, output):
        printed = run(launcher, "finetune_gpt2.py", "--output", output)
        (pair,) = re.findall(r"held-out loss (\S+) before, (\S+) after", printed)
        return map(float, pair)

    (before, after), (before_alone, after_alone) = losses("--workers 2", "two"), losses("", "one")
    assert after < before - 0.1
    assert before == pytest.approx(before_alone, abs=1e-3)
    assert after == pytest.approx(after_alone, abs=0.03)  # The dropout masks differ.

    example = runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"))
    model, tokenizer = (kind.from_pretrained(tmp_path / "two") for kind in (AutoModelForCausalLM, AutoTokenizer))
    total = count = 0
    for text in example["read_texts"](FORTUNES)[: example["HELD_OUT"]]:
        ids = torch.tensor([tokenizer.encode(text)[:48]])
        with torch.no_grad():
            total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    assert total / count == pytest.approx(after, abs=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FORTUNES.is_dir(), reason="needs Debian's fortunes")
def test_lora_through_the_trainer_gives_one_adapter_with_and_without_sharding(run, tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer, models = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), []
    for strategy in ("allreduce", "hybrid:shard=GPT2Block"):
        run(f"--workers 2 --strategy {strategy}", "trainer_lora.py", "--steps", "10", "--output", strategy[:6])
        models.append(AutoPeftModelForCausalLM.from_pretrained(tmp_path / strategy[:6]))
    texts = runpy.run_path(str(EXAMPLES / "finetune_gpt2.py"))["read_texts"](FORTUNES)[:16]

    @torch.no_grad()
    def loss(model):
        each = (torch.tensor([tokenizer.encode(text)[:48]]) for text in texts)
        return sum(model(ids, labels=ids).loss.item() for ids in each) / len(texts)

    whole, sharded = map(loss, models)
    assert sharded == pytest.approx(whole, abs=1e-3)
    with models[0].disable_adapter():
        assert whole < loss(models[0]) - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("script", ["accelerate_digits.py", "lightning_digits.py"])
def test_the_digits_are_learnt_through_a_framework(run, script):
    assert accuracy_in(run("--workers 2", script)) >= 0.93


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("strategy", ["sync", "async"])
def test_fashion_mnist_reaches_87_percent(run, strategy):
    launcher = f"--workers 2 --servers 1 --strategy {strategy}"
    assert accuracy_in(run(launcher, "digits.py", "--data", FASHION, "--epochs", "8")) >= 0.87


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_only_the_rows_that_are_used_travel_and_zstd_makes_them_smaller(run):
    found = re.findall(r"(\d+) bytes a step, test accuracy (\S+)", run("--workers 2 --servers 1", "sparse_rows.py"))
    (plain, accuracy), (compressed, other) = [map(float, pair) for pair in found]
    assert compressed < 0.85 * plain and plain < 0.65 * 785 * 10 * 4
    assert min(accuracy, other) > 0.75
