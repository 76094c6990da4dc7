"""Local-update strategies and compression on real workers, against TensorFlow's recordings and plain PyTorch."""

import json
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import paceline
from maths import local
from maths.jobs import Job, Layout
from maths.replay import replay_local
from paceline.collective.compressed import compressed_sum
from paceline.tensors.compression import Compressor, unpack

RECORDED = {
    f"{case['algorithm']}-{case['name']}": case
    for file in ("model_average.json", "elastic_average.json", "agn.json")
    for case in json.loads((Path(__file__).parents[1] / "support" / "data" / file).read_text())["cases"]
    if not case["quirk"]
}
SERVERS, NO_SERVERS, ONE_WORKER = Layout(2, 2), Layout(3), Layout(1, 1)
AVERAGING = {
    "average": (paceline.ModelAverage(local.PERIOD), 1.0, 0.0),
    "diloco": (paceline.DiLoCo(local.PERIOD), 0.7, 0.9),
}
COUNTED = {
    "average": paceline.ModelAverage(5),
    "agn": paceline.AccumulatedGradients(5),
    "elastic": paceline.ElasticAverage(5),
}
# The share of the bytes that may remain, and how far the result may be off, as a share of the way travelled.
COMPRESSIONS = {
    "zstd": (0.98, 1e-4),
    "fp16": (0.52, 1e-3),
    "bf16": (0.52, 5e-3),
    "int8": (0.28, 5e-3),
    "int4": (0.15, 2e-2),
    "topk=0.1": (0.33, 0.25),
}

WITH_RESIDUALS = {
    SERVERS: ["sync:compression=topk=0.25", "average:interval_steps=2,compression=int4"],
    NO_SERVERS: [
        "allreduce:compression=int4",
        "average:interval_steps=2,compression=topk=0.25",
        "average:interval_steps=2,fragments=2,compression=int4",
    ],
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def run(layout):
        recorded = {name: case for name, case in RECORDED.items() if case["workers"] == layout.workers}
        cases = {name: partial(replay_local, case) for name, case in recorded.items()}
        if layout != ONE_WORKER:
            base = "sync" if layout.servers else "allreduce"
            cases |= {name: partial(local.train, strategy) for name, (strategy, *_) in AVERAGING.items()}
            cases |= {"ready": partial(local.train, paceline.DiLoCo(local.PERIOD), ready=True), "resume": local.resume}
            cases |= {"by_hand": local.by_hand, "stop": partial(local.stop_early, paceline.ModelAverage(5))}
            counted = COUNTED if layout.servers else {"average": COUNTED["average"]}
            cases |= {f"count-{name}": partial(local.count_examples, strategy) for name, strategy in counted.items()}
            cases |= {name: partial(local.compressed, f"{base}:compression={name}") for name in COMPRESSIONS}
            cases |= {f"rows-{name}": partial(local.rows, f"{base}:compression={name}") for name in ("none", "zstd")}
            cases |= {"diloco-int8": partial(local.train, paceline.DiLoCo(local.PERIOD, compression="int8"))}
            cases |= {f"owed-{n}": partial(local.owed, name) for n, name in enumerate(WITH_RESIDUALS[layout])}
        return Job(layout, cases, tmp_path_factory.mktemp("local"))

    return run


@pytest.mark.parametrize("name", RECORDED)
def test_workers_and_center_go_through_the_values_that_tensorflow_recorded(job, name):
    case = RECORDED[name]
    results = job(SERVERS if case["workers"] == 2 else ONE_WORKER).results(name)
    for number, event in enumerate(case["events"]):
        for worker in event["workers"]:
            own = event["local"][str(worker)]
            expected = {"global_step": event["global_step"], "local_step": own["local_step"]}
            for key, values in (("weights", own["weights"]), ("server", event["server"])):
                expected[key] = {variable: torch.tensor(value) for variable, value in values.items()}
            assert_close({number: results[worker][number]}, {number: expected}, rtol=0, atol=1e-5)


@pytest.mark.parametrize("layout", [SERVERS, NO_SERVERS], ids=str)
class TestOnWorkers:
    @pytest.mark.parametrize("name", AVERAGING)
    def test_the_closed_model_and_the_checkpoint_hold_the_center_of_the_papers_algorithm(self, job, layout, name):
        weights, exchanges = local.plain_diloco(layout.workers, *AVERAGING[name][1:])
        for result in job(layout).results(name):
            assert_close([result["weights"], result["saved"]], [weights, weights], rtol=0, atol=1e-5)
            assert result["step"] == exchanges

    def test_an_evaluation_between_exchanges_scores_the_center(self, job, layout):
        for result in job(layout).results("diloco"):
            assert result["scores"][0] == pytest.approx(result["scores"][1], abs=1e-6)

    def test_ready_batches_of_unknown_number_are_shared(self, job, layout):
        first, *others = job(layout).results("ready")
        assert first["step"] == local.EPOCHS * -(-13 // (local.PERIOD * layout.workers))
        assert_close([other["weights"] for other in others], [first["weights"]] * len(others), rtol=0, atol=0)

    def test_every_local_step_reaches_the_center_and_each_example_comes_once(self, job, layout):
        for name in COUNTED if layout.servers else ["average"]:
            results = job(layout).results(f"count-{name}")
            steps = [step for stepped, *_ in results for step in stepped]
            early = [number for limit, numbers in steps if limit for number in numbers]
            assert len(set(early)) == len(early) == 8 * layout.workers
            assert sorted(number for limit, numbers in steps if not limit for number in numbers) == [*range(50)]
            assert (results[0][1] < 0).all()
            assert results[0][2] == len(early) + 50

    def test_workers_that_feed_by_hand_meet_at_every_exchange(self, job, layout):
        assert job(layout).results("by_hand") == [{(0, 1, 1, 2, 2, 3)}] * layout.workers

    def test_no_local_step_is_lost_to_an_idle_chief_or_to_a_stop(self, job, layout):
        assert job(layout).results("stop") == [pytest.approx((-7, -9, 0, 8 * layout.workers))] * layout.workers

    def test_the_centers_momentum_resumes_only_under_its_strategy(self, job, layout):
        results = job(layout).results("resume")
        for whole, resumed, half, other, _ in results:
            assert_close([resumed, other], [whole, half], rtol=0, atol=1e-6)
        assert any("diloco" in text and "reset" in text for *_, texts in results for text in texts)

    @pytest.mark.parametrize("name", COMPRESSIONS)
    def test_compression_saves_bytes_and_stays_near_plain_training(self, job, layout, name):
        (start, end), (share, error) = local.plain_compressed(), COMPRESSIONS[name]
        results = job(layout).results(name)
        for weights, sent, uncompressed in results:
            assert torch.equal(weights, results[0][0])
            assert (weights - end).norm() <= error * (end - start).norm()
            assert uncompressed >= 40 * end.nbytes
            assert sent <= share * uncompressed

    @pytest.mark.parametrize("name", ["none", "zstd"])
    def test_only_the_rows_that_were_used_travel(self, job, layout, name):
        for weights, sent in job(layout).results(f"rows-{name}"):
            assert_close(weights, local.plain_rows())
            assert sent < weights.nbytes / 5

    def test_local_updates_can_be_compressed(self, job, layout):
        weights, _ = local.plain_diloco(layout.workers, 0.7, 0.9)
        for result in job(layout).results("diloco-int8"):
            assert_close(result["weights"], weights, rtol=0, atol=5e-3)

    def test_what_compression_had_left_out_on_any_worker_arrives_after_a_resume(self, job, layout):
        for number in range(len(WITH_RESIDUALS[layout])):
            for stopped, resumed in job(layout).results(f"owed-{number}"):
                assert (stopped - local.plain_owed(layout.workers, WITH_RESIDUALS[layout][number])).abs().max() > 0.01
                assert_close(resumed, local.plain_owed(layout.workers, WITH_RESIDUALS[layout][number]))

    def test_the_job_ends_by_itself(self, job, layout):
        assert job(layout).failure is None


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "servers"), [("allreduce:compression=int4", 0), ("sync:compression=int4", 1)])
def test_residuals_resume_on_another_number_of_workers(tmp_path, strategy, servers):
    for workers, calls in ((3, 1), (2, 2)):
        job = Job(Layout(workers, servers), {"owed": partial(local.owed, strategy, calls=[calls])}, tmp_path)
        (weights,) = job.results("owed")[0]
    assert_close(weights, local.plain_owed(3, strategy))


class OnItsDevice:
    """A group whose peers send what this rank does."""

    rank = 1

    def __init__(self, size):
        self.size = size

    def exchange_rows(self, rows, _):
        return rows.clone()

    def gather_rows(self, row, _):
        return torch.stack([row] * self.size)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["fp16", "bf16", "int8", "int4", "topk=0.1"])
def test_a_lossy_sum_reads_no_value_on_the_host(name, ranks):
    """A meta tensor has no values, so `item`, `cpu` and any shape that depends on them would raise."""
    compressor = Compressor(name)
    for _ in range(2):
        compressed_sum(OnItsDevice(ranks), compressor, 0, torch.empty(1001, device="meta"), lambda: True)
        compressor.settle(applied=True)
    assert [residual.is_meta for residual in compressor.residuals.export().values()] == [True] * ("16" not in name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["zstd", "fp16", "bf16", "int8", "int4", "topk=1.0"])
def test_the_largest_numbers_do_not_overflow_and_others_that_are_not_finite_stay_so(name, dtype):
    largest = torch.finfo(dtype).max
    for values in ([largest, -largest, largest / 3], [1e-4, -2e-4, 0.0], [0.0], []):
        tensor = torch.tensor(values, dtype=dtype)
        back = unpack(Compressor(name).pack(0, tensor), dtype, tensor.shape)
        assert_close(back, tensor, rtol={"zstd": 0, "int4": 0.15}.get(name, 0.02), atol=0)
    for bad in (torch.inf, torch.nan):
        tensor = torch.tensor([1.0, bad], dtype=dtype)
        assert not unpack(Compressor(name).pack(0, tensor), dtype, tensor.shape).isfinite().all()


def test_what_topk_leaves_out_is_sent_later_but_only_if_the_update_was_applied():
    compressor, gradient, sent = Compressor("topk=0.5"), torch.tensor([3.0, 2.0]), []
    for applied in (False, True, True):
        sent.append(unpack(compressor.pack(0, gradient), torch.float32, (2,)).tolist())
        compressor.settle(applied)
    assert sent == [[3, 0], [3, 0], [0, 4]]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: paceline.ModelAverage(0), "interval_steps"),
        (lambda: paceline.DiLoCo(2.5), "interval_steps"),
        (lambda: paceline.DiLoCo(5, outer_lr=0), "outer_lr"),
        (lambda: paceline.DiLoCo(5, outer_momentum=1), "outer_momentum"),
        (lambda: paceline.DiLoCo(5, fragments=0), "fragments"),
        (lambda: paceline.DiLoCo(5, fragments=2), "multiple of fragments"),
        (lambda: paceline.DiLoCo(4, fragments=2, local_share=1), "local_share"),
        (lambda: paceline.ModelAverage(4, local_share=0.5), "needs fragments"),
        (lambda: paceline.ModelAverage(4, fragments=2).mode(2, servers=1), "parameter servers"),
        (lambda: paceline.ElasticAverage(5, moving_rate=1.5), "moving_rate"),
        (lambda: paceline.ElasticAverage(5, rho=float("nan")), "rho"),
        (lambda: paceline.AccumulatedGradients(-1), "communication_period"),
        (lambda: paceline.Async(compression="gzip"), "zstd, fp16"),
        (lambda: paceline.AllReduce(compression="topk=2"), "topk=SHARE"),
        (lambda: paceline.AllReduce(compression="int8=4"), "compression"),
    ],
)
def test_a_bad_option_is_refused_when_the_strategy_is_made(make, named):
    with pytest.raises(paceline.UsageError, match=named):
        make()


def test_options_may_be_typed_loosely():
    assert paceline.DiLoCo("5", compression=" TopK = .5") == paceline.DiLoCo(5, compression="topk=0.5")
