"""`paceline check` passes a script that keeps the promise, and names the cause in one that does not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "support/scripts/checked.py"
EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def check(tmp_path):
    def check(*arguments, status):
        command = [sys.executable, "-m", "paceline", "check", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == status, done.stdout
        return done.stdout

    return check


@pytest.mark.parametrize("options", ["", pytest.param("--workers 3 --servers 1 --slices 4", marks=pytest.mark.slow)])
def test_a_right_script_passes_and_its_directory_stays_as_it_is(check, tmp_path, options):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/final.pt").write_text("a week's work")
    said = check(*options.split(), "--steps", 15, SCRIPT, "none", "run", status=0)
    assert said.count(": agrees") == 4 and "alone: 15 steps" in said, said
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "final.pt"]
    assert (tmp_path / "run/final.pt").read_text() == "a week's work"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("sum", r"in 2 parts: DIFFERS\nAt step 1, the .*\nLikely cause: a loss that is no mean over examples"),
        ("tokens", r"in 2 parts: DIFFERS\nAt step 1, the .*\nLikely cause: an unweighted token loss"),
        ("average", r"resumed: DIFFERS\nAt step 11, the script's average.*\nLikely cause: state outside `state=`"),
        ("counter", r"killed after step 5: DIFFERS\nAt step \d+, the .*\nLikely cause: .*state outside `state=`"),
        ("unguarded", r"2 workers: DIFFERS\nAt step 1, `state`'s .*\nLikely cause: code that runs for each slice"),
        ("data", r"2 workers: the script FAILS.*\nLikely cause: data that differs between workers"),
        ("generator", r"2 workers: DIFFERS\nAt step 1, the .*\nLikely cause: an unseeded generator. Two runs"),
        ("numpy", r"2 workers: DIFFERS\nAt step 1, the .*\nLikely cause: an unseeded generator.*slices=N"),
    ],
)
def test_a_mistake_is_named(check, mistake, expected):
    said = check("--steps", 15, SCRIPT, mistake, "run", status=1)
    assert re.search(expected, said), said


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.py"], "does not exist"),
        (["--steps", 2, SCRIPT], "--steps is 2"),
        (["--chaos", "kill", SCRIPT], "Leave --chaos out"),
        (["--slices", 0, SCRIPT], "--slices is '0'"),
        (["--servers", 1, "--strategy", "async", SCRIPT], "nothing to compare"),
    ],
)
def test_what_cannot_be_checked_is_refused(check, arguments, expected):
    assert expected in check(*arguments, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", ["bayesian_lstm.py", "estimator.py", "keras_bayesian_lstm.py", "--servers 1 ratings.py"]
)
def test_the_synchronous_examples_pass(check, monkeypatch, example):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    *options, script = example.split()
    assert check(*options, "--steps", 6, EXAMPLES / script, status=0).count(": agrees") >= 3
