"""Promise 8: whatever a model or an optimizer does, a job gives plain PyTorch's result, or refuses it by name."""

from functools import cache

import pytest
from torch.testing import assert_close

from maths.jobs import Job, Layout
from zoo.architectures import ARCHITECTURES
from zoo.habits import HABITS
from zoo.layers import LAYERS
from zoo.optimizers import OPTIMIZERS

CASES = LAYERS | HABITS | OPTIMIZERS | ARCHITECTURES
SAMPLE = {
    "Embedding_max_norm", "checkpoint_wrapper", "quantized_weights", "initialized_later", "buffer_registered_late",
    "many_codes_replaced_through_data", "unsaved_buffer", "temperature_set", "head_replaced", "two_backward_passes",
    "gradient_penalty_through_shared_statistics", "counts_in_groups", "lookahead",
}  # fmt: skip
LAYOUTS = [Layout(0), Layout(2), Layout(2, 2)]

pytestmark = pytest.mark.timeout(900)  # The first test of a layout runs all its cases.


@pytest.fixture(scope="module")
def job(tmp_path_factory, request):
    chosen = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    cases = {name: case.shared for name, case in CASES.items() if name in chosen}
    return cache(lambda layout: Job(layout, cases, tmp_path_factory.mktemp("zoo")))


@cache
def plain(name):
    return CASES[name].plain()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in SAMPLE)) for name in CASES]
)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_it_is_right_through_a_resume_or_is_refused_by_name(job, layout, name):
    case = CASES[name]
    warning = case.warning_of_servers if layout.servers else None
    results = job(layout).results(name, warning)
    if refusal := case.refusal(layout.servers):
        assert [refusal in result for result in results] == [True] * layout.workers, results
        return
    for result in results:
        assert not isinstance(result, str), result
        weights, saved = result
        if not warning:
            assert_close(weights, plain(name), rtol=case.tolerance, atol=case.tolerance)
        assert_close(saved, weights, rtol=0, atol=0)
        assert_close(weights, results[0][0], rtol=0, atol=0)
