"""Promise 8: whatever a model or an optimizer does, a job gives plain PyTorch's result, or refuses it by name."""

from functools import cache, partial

import pytest
from torch.testing import assert_close

from maths.jobs import Job, Layout
from zoo import endings
from zoo.architectures import ARCHITECTURES
from zoo.habits import HABITS
from zoo.layers import LAYERS
from zoo.optimizers import OPTIMIZERS

CASES = LAYERS | HABITS | OPTIMIZERS | ARCHITECTURES
SAMPLE = {
    "Embedding_max_norm", "checkpoint_wrapper", "quantized_weights", "initialized_later", "buffer_registered_late",
    "many_codes_replaced_through_data", "unsaved_buffer", "temperature_set", "head_replaced", "two_backward_passes",
    "gradient_penalty_through_shared_statistics", "counts_in_groups", "lookahead", "lists_its_rates",
    "temperature_raised_around_each_epoch", "scheduled_with_an_unread_tag", "tagged_parameter", "state_cleared",
}  # fmt: skip
SCRIPTS = {
    "counts_its_epochs": endings.counts_its_epochs,
    "sets_its_weights": partial(endings.sets_its_weights, saves=False),
    "sets_its_weights_and_saves": partial(endings.sets_its_weights, saves=True),
    "counts_in_integers": endings.counts_in_integers,
}
LAYOUTS = [Layout(0), Layout(2), Layout(2, 2)]

pytestmark = pytest.mark.timeout(900)  # The first test of a layout runs all its cases.


@pytest.fixture(scope="module")
def job(tmp_path_factory, request):
    chosen = {item.callspec.params.get("name") for item in request.session.items if item.module is request.module}
    cases = {name: case.shared for name, case in CASES.items() if name in chosen} | SCRIPTS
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
    results = job(layout).results(name, warning or case.warning)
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


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_edit_of_a_buffer_counts_once_after_the_last_step_and_in_a_replay(job, layout):
    assert job(layout).results("counts_its_epochs") == [[(2, 2), (2, 2), (4, 4)]] * layout.workers


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_closed_model_has_the_weights_that_were_set_after_the_last_step(job, layout):
    expected = [([[1, 0], [0, 1]], [3, 3])] * layout.workers
    warning = "changed weight after the last step" if layout.servers else None
    assert job(layout).results("sets_its_weights") == expected
    assert job(layout).results("sets_its_weights_and_saves", warning) == expected


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_integer_buffer_on_which_slices_disagree_is_named(job, layout):
    assert job(layout).results("counts_in_integers", "in the buffer positives") == [0] * layout.workers
