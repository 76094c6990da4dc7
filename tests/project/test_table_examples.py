"""The examples with embedding tables, run as a user would run them."""

import re
import runpy

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from test_examples import EXAMPLES, run  # noqa: F401
from torch import nn

import paceline
from paceline.checkpoint.export import export
from paceline.data.order import order


def errors_of_plain_pytorch():
    """From the same initial rows and in the same order; and that of predicting the mean."""
    example = runpy.run_path(str(EXAMPLES / "ratings.py"))
    (pairs, stars), test = example["load"]()
    assert len(stars) + len(test[1]) == 100_004
    with paceline.Session(model := example["Factors"](stars.mean())) as session:
        first = session.state_dict()
    for name in ("users", "movies"):
        setattr(model, name, nn.Embedding.from_pretrained(first[f"{name}.weight"], freeze=False, sparse=True))
    optimizer = example["optimizer_for"](model)
    for epoch in range(2):
        for rows in torch.as_tensor(order(0, epoch, len(stars))).split(example["BATCH_SIZE"]):
            optimizer.zero_grad()
            with torch.sparse.check_sparse_tensor_invariants():
                F.mse_loss(model(pairs[rows]), stars[rows]).backward()
                optimizer.step()
    return [(guess - test[1]).square().mean().sqrt().item() for guess in (model(test[0]), stars.mean())]


@pytest.mark.slow
def test_ratings_on_a_server_are_as_good_as_in_one_process_and_beat_the_mean(run):  # noqa: F811
    printed = run("--workers 2 --servers 1 --strategy sync", "ratings.py")
    (found,) = re.findall(r"held-out RMSE (\S+) stars; predicting the mean gives (\S+)", printed)
    plain, of_mean = errors_of_plain_pytorch()
    assert list(map(float, found)) == pytest.approx([plain, of_mean], abs=2e-5)
    assert plain < of_mean - 0.1


@pytest.mark.slow
def test_clicks_are_learnt_from_parquet_files_that_are_read_once(run, tmp_path):  # noqa: F811
    printed = run("--workers 2 --servers 2", "clicks.py")
    (auc,) = re.findall(r"test AUC (\S+) after 280000 examples of synthetic clicks", printed)
    assert float(auc) > 0.7
    table = paceline.load_weights(tmp_path / "runs/clicks")["table.weight"]
    assert table.shape == (2_000_000_000, 32) and 0 < table.touched < 800_000


@pytest.mark.slow
def test_a_second_day_goes_on_from_the_first_and_its_export_scores_the_same_with_numpy_alone(run, tmp_path):  # noqa: F811
    days = [run("--workers 2 --servers 2", "daily.py", "--day", day) for day in "01"]
    (first, _), (second, examples) = (re.findall(r"test AUC (\S+) after (\d+) examples", day)[0] for day in days)
    assert int(examples) == 128_000 and min(float(first), float(second)) > 0.7
    export(tmp_path / "runs/daily", tmp_path / "daily.safetensors", sparse=True)
    chances = list(map(float, run("", "daily_predict.py", "daily.safetensors", "runs/days/1/test.parquet").split()))
    clicks = pq.read_table(tmp_path / "runs/days/1/test.parquet")["click"].to_pylist()
    assert roc_auc_score(clicks, chances) == pytest.approx(float(second), abs=2e-4)
