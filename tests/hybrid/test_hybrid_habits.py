"""Promise 8 under Hybrid: the zoo's unruly models and optimizers give plain PyTorch's result, or are refused."""

from functools import cache, partial

import pytest
from torch.testing import assert_close

from cutting import habits
from maths.jobs import Job, Layout
from paceline import Hybrid
from zoo.habits import CHANGED, HABITS
from zoo.layers import LAYERS
from zoo.optimizers import OPTIMIZERS

pytestmark = pytest.mark.timeout(900)
CASES = LAYERS | HABITS | OPTIMIZERS | habits.OWN
PLANS = {"shard": Hybrid(shard=True), "stages": Hybrid(stages=2)}
RIGHT = [
    *["Embedding_max_norm", "initialized_at_once", "initialized_later", "many_codes_replaced_through_data"],
    *["power_iteration", "written_outside_its_block", "checkpoint_wrapper", "checkpoint_wrapper_reentrant"],
    *["unsaved_buffer", "temperature_set", "statistics_reset", "functional_call", "counting", "gradient_dropped"],
]
REFUSED = {
    **dict.fromkeys(["buffer_registered_late", "buffer_that_was_empty", "quantized_weights", "head_replaced"], CHANGED),
    "lookahead": "Lookahead wraps another optimizer",
    "normalizes": "Normalizes moves a parameter by the gradients of others",
    "keeps_a_list": "KeepsAList keeps state outside `optimizer.state`",
    "two_backward_passes": "0.weight has a gradient from a bare `backward()`",
    "langevin": "Langevin draws random numbers",
    "tied_max_norm": "writes 0.weight, which is on several stages",
}
ONLY_IN = {
    **dict.fromkeys(["two_backward_passes", "gradient_dropped", "langevin", "written_outside_its_block"], "shard"),
    "tied_max_norm": "stages",
}
"""A pipeline has no `update`, has no replicas here, and alone keeps a weight on several stages."""
SAMPLE = {"Embedding_max_norm", "initialized_later", "counting", "two_backward_passes"}
ALL = [(name, plan) for name in [*RIGHT, *REFUSED] for plan in PLANS if ONLY_IN.get(name, plan) == plan]


@pytest.fixture(scope="module")
def job(tmp_path_factory, request):
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    cases = {f"warm {plan}": partial(habits.warm_average, strategy=PLANS[plan]) for plan in PLANS}
    for plan in PLANS:  # The stop is at an epoch's end, so that the resumed script makes the next edit itself.
        cases[f"edit {plan}"] = partial(
            habits.stopped_and_resumed, case=CASES["temperature_set"], strategy=PLANS[plan], stop=3
        )
    for name, plan in ((params["name"], params["plan"]) for params in chosen if "name" in params):
        cases[f"{name} {plan}"] = partial(habits.stopped_and_resumed, case=CASES[name], strategy=PLANS[plan])
    return Job(Layout(2), cases, tmp_path_factory.mktemp("habits"))


@cache
def plain(name):
    return CASES[name].plain()


@pytest.mark.parametrize(
    ("name", "plan"), [pytest.param(*pair, marks=[pytest.mark.slow] * (pair[0] not in SAMPLE)) for pair in ALL]
)
def test_it_is_right_through_a_resume_or_is_refused_by_name(job, name, plan):
    for result in job.results(f"{name} {plan}"):
        if name in REFUSED:
            assert REFUSED[name] in result
        else:
            assert not isinstance(result, str), result
            assert_close(result, [plain(name)] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("plan", PLANS)
def test_a_buffer_that_is_set_before_a_resumed_jobs_first_batch_stays_set(job, plan):
    assert_close(job.results(f"edit {plan}"), [[plain("temperature_set")] * 2] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("plan", PLANS)
def test_an_average_starts_from_the_warm_starts_weights_and_a_teacher_keeps_its_own(job, plan):
    for found, expected in job.results(f"warm {plan}"):
        assert_close(found, expected, rtol=0, atol=0)
