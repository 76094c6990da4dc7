"""Early all-reduces, in shared memory or during the backward pass; and slices sized by speed."""

from functools import partial
from itertools import accumulate, groupby, pairwise

import pytest
import torch
from torch.testing import assert_close

from maths import sums
from maths.jobs import Job, Layout
from paceline.data.slicing import bounds
from paceline.protocol import messages as m
from paceline.protocol.coordinator import balance
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import Workers
from paceline.tensors.rules import squared_norm

CASES = {
    "steady": {},
    "a slice is skipped": {"skipped": (3, 9)},
    "a backward pass fails": {"fails_at": 4},
    "a gradient comes in several goes": {"twice": True},
}


@pytest.fixture(scope="module", params=["auto", "tcp"])
def job(request, tmp_path_factory):
    cases = {name: partial(sums.steady, **options) for name, options in CASES.items()}
    # The others have too few steps for a share to move.
    return Job(Layout(2, 0, request.param, 1.5), cases | {"uneven": sums.uneven}, tmp_path_factory.mktemp("sums"))


@pytest.mark.parametrize("case", CASES)
def test_an_early_sum_equals_plain_pytorch_whatever_goes_wrong(job, case):
    options = {name: value for name, value in CASES[case].items() if name != "fails_at"}
    (first, _), (second, about) = job.results(case, warning="counts as skipped" if "skipped" in options else None)
    assert_close([first, second], [sums.plain(**options)] * 2, atol=1e-10, rtol=1e-10)
    assert_close(first, second, atol=0, rtol=0)
    assert about["failures"] == [None] * ("fails_at" not in CASES[case])


def test_one_host_sums_in_shared_memory_and_a_network_during_the_backward_pass(job):
    for _, about in job.results("steady"):
        assert about["shares_memory"] == (job.layout.transport == "auto")
        if job.layout.transport == "tcp":
            assert about["left_early"][:2] == [0, 0]
            assert about["left_early"][3] > 900 * 900 * 8 < about["left_early"][-1]


def test_a_slow_worker_gets_less_and_the_weights_stay_the_same(job):
    (weights, fast), (_, slow) = job.results("uneven")
    assert fast[0] == 32 < fast[-1] <= 48
    assert [a + b for a, b in zip(fast, slow, strict=True)] == [64] * len(fast)
    assert_close(weights, sums.plain_line(len(fast)), atol=1e-12, rtol=0)


def slices_over_time(seconds_for, workers=4, steps=3000, max_slice=1.5, batch=256, slices=None, **ready):
    """The distinct sizes of the slices, in turn. `seconds_for` takes a step, a worker and its examples."""
    names = [str(index) for index in range(workers)]
    run = Run(m.SessionSpec(m.Mode(False, max_slice=max_slice), {}), Workers({}, admitted=dict.fromkeys(names)))
    run.data.slices, run.data.size_matters = slices or workers, ready.get("size_matters", False)
    seen = []
    for step in range(steps):
        rows = [bounds(batch, part, workers, portion) for part, portion in enumerate(balance.portions(run, names))]
        if slices:
            rows = list(pairwise(accumulate([0, *(count * batch // slices for count in balance.counts(run, names))])))
        assert [start for start, _ in rows] + [batch] == [0] + [stop for _, stop in rows]
        seen.append([stop - start for start, stop in rows])
        spent = [(0, seconds_for(step, index, size), 0, 0) for index, size in enumerate(seen[-1])]
        balance.observe(
            run, {n: m.Ready(0, m.START, 1, (0,), 0, 1, 0, spent=s, **ready) for n, s in zip(names, spent, strict=True)}
        )
    return [sizes for sizes, _ in groupby(seen)]


def test_shares_follow_speed_and_come_back_when_the_slow_worker_does():
    even, moved, back = slices_over_time(lambda step, index, size: size * (3e-3 if index == 2 and step < 500 else 1e-3))
    assert even == back == [64] * 4
    assert moved == pytest.approx([256 * 0.3, 256 * 0.3, 256 * 0.1, 256 * 0.3], abs=2)


@pytest.mark.parametrize("max_slice", [1, 1.5, 2])
def test_no_slice_passes_the_cap(max_slice):
    seen = slices_over_time(lambda _, index, size: size * (1e-2 if index else 1e-4), max_slice=max_slice)
    assert max(max(sizes) for sizes in seen) == pytest.approx(64 * max_slice, abs=2)
    assert max(max(sizes) for sizes in seen) <= 64 * max_slice


def test_a_slow_worker_carries_fewer_slices_and_never_none():
    def slow(times):
        return lambda step, index, size: size * (times * 1e-3 if index and step < 500 else 1e-3)

    assert slices_over_time(slow(3), workers=2, slices=8, size_matters=True) == [[128, 128], [192, 64], [128, 128]]
    assert slices_over_time(slow(50), workers=2, slices=8)[1] == [224, 32]
    assert slices_over_time(slow(3), workers=2, slices=8, is_joined=True) == [[128, 128]]
    assert slices_over_time(slow(3), workers=2, size_matters=True) == [[128, 128]]


def test_noise_and_pauses_move_no_share():
    def noisy(step, index, size):
        return size * 1e-3 * (1 + (step * 7 + index * 3) % 10 / 50) + 30 * (step % 50 == index)

    assert slices_over_time(noisy) == [[64] * 4]


def test_a_speed_that_keeps_changing_moves_the_shares_ever_more_rarely():
    seen = slices_over_time(lambda step, index, size: size * (3e-3 if index == step // 100 % 4 else 1e-3), steps=6000)
    assert 1 < len(seen) < 20  # of 60 changes


def test_the_norm_of_a_large_gradient_loses_none_of_its_small_elements():
    gradient = torch.full([1 << 23], 1e-5)
    gradient[:4096] = 1e-2
    assert squared_norm([gradient]) == pytest.approx(gradient.double().square().sum().item(), rel=1e-4)
