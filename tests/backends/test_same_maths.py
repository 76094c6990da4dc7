"""Promise 1 without faults: every synchronous layout gives what one plain PyTorch process gives."""

import shutil
from functools import cache, partial
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from maths import relay
from maths.jobs import Job, Layout
from maths.loops import LOOPS
from maths.observed import OBSERVED
from maths.ordinary import RECIPES
from maths.scoring import SCORING

CASES = RECIPES | LOOPS | SCORING
ALONE = Layout(0)

# Each layout resumes the checkpoint of the one before it, and stops at the step given here.
# An epoch has 5 steps, and its last batch is too short to be shared.
QUICK = {ALONE: 2, Layout(3, 2): 7, Layout(3): 9}
SLOW = {
    ALONE: 2, Layout(1, 1): 4, Layout(2, 2): 5, Layout(2, 1): 7, Layout(2): 10, Layout(3, 1): 11,
    Layout(3, 2, "tcp"): 13, Layout(1, 2): 18,
}  # fmt: skip
STOPS = QUICK | SLOW
BEFORE = {later: earlier for chain in (QUICK, SLOW) for earlier, later in pairwise(chain)}
LAYOUTS = [pytest.param(each, id=str(each), marks=[] if each in QUICK else pytest.mark.slow) for each in STOPS]

pytestmark = [
    pytest.mark.parametrize("layout", LAYOUTS),
    pytest.mark.filterwarnings("ignore:No positive samples"),  # AUROC, on batches that lack a class.
    pytest.mark.timeout(900),  # One test may have to run the jobs of all layouts before its own.
]


def copy_checkpoint(job, folder):
    if (job.folder / "relay_stop" / "run").exists():
        shutil.copytree(job.folder / "relay_stop" / "run", folder / "run")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def run(layout):
        folder = tmp_path_factory.mktemp("maths")
        legs = {"relay_stop": partial(relay.shared, last_step=STOPS[layout]), "relay_finish": relay.shared}
        for name in legs if layout in BEFORE else ():
            copy_checkpoint(run(BEFORE[layout]), folder / name)
        return Job(layout, legs | {name: case.shared for name, case in CASES.items()} | OBSERVED, folder)

    return run


@pytest.mark.parametrize("name", CASES)
def test_every_worker_has_the_result_of_plain_pytorch(job, layout, name):
    case = CASES[name]
    results, expected = job(layout).results(name, case.warning), case.plain(layout.workers)
    close = partial(assert_close, rtol=case.tolerance, atol=case.tolerance)

    # "some" is by global step, and a worker has only the steps that it took part in.
    steps, seen = expected.pop("some", {}), [result.pop("some", {}) for result in results]
    assert set().union(*seen) == set(steps)
    for result, own in zip(results, seen, strict=True):
        close(own, {step: steps[step] for step in own})
        close(result, expected)
    for result in results[1:]:
        assert_close(result, results[0], rtol=0, atol=0)


def test_the_job_ends_by_itself(job, layout):
    assert job(layout).failure is None


def test_large_tensors_are_cut_unless_the_optimizer_needs_them_whole(job, layout):
    for name, homes in job(layout).results("homes")[0].items():
        assert len(homes) == (1 if name in ("Adafactor", "Muon") else max(layout.servers, 1)), name


@pytest.mark.parametrize("feeding", ["batches", "hand_fed_step", "hand_fed_update"])
def test_no_dropout_mask_is_drawn_twice(job, layout, feeding):
    masks = [tuple(mask) for own in job(layout).results("dropout_masks") for mask in own[feeding]]
    assert len(set(masks)) == len(masks) == 3 * layout.workers


def test_each_epoch_has_every_example_once_in_a_new_order(job, layout):
    results = job(layout).results("shuffles")
    first, second = (
        [number for step in steps for own in results for number in own.get(step, [])]
        for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert sorted(first) == sorted(second) == list(range(23))
    assert set(first[:10]) != set(second[:10])


def test_precision_applies_inside_the_model_while_the_session_is_open(job, layout):
    for types in job(layout).results("autocast_types"):
        assert types == {
            "bf16": (torch.bfloat16, torch.float32, torch.float32),
            "fp16": (torch.float16, torch.float32, torch.float32),
        }


def test_an_overflow_halves_the_loss_scale_for_all_and_a_checkpoint_keeps_it(job, layout):
    scale = torch.amp.GradScaler("cpu").get_scale()
    for stopped, resumed in job(layout).results("loss_scales"):
        assert stopped == [(scale, None), (scale, "nonfinite"), (scale / 2, None)]
        assert resumed == [(scale / 2, None)] * 2


def check_leg(results, first_step, last_step):
    assert {step for _, steps in results for step in steps} == set(range(first_step + 1, last_step + 1))
    for outcome, _ in results:
        assert_close(outcome, relay.plain(last_step), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("leg", ["relay_stop", "relay_finish"])
def test_it_resumes_the_checkpoint_of_the_layout_before(job, layout, leg):
    first_step = STOPS[BEFORE[layout]] if layout in BEFORE else 0
    check_leg(job(layout).results(leg), first_step, STOPS[layout] if leg == "relay_stop" else relay.STEPS)


def test_one_process_finishes_from_its_checkpoint(job, layout, tmp_path):
    copy_checkpoint(job(layout), tmp_path / "finish")
    check_leg(Job(ALONE, {"finish": relay.shared}, tmp_path).results("finish"), STOPS[layout], relay.STEPS)
