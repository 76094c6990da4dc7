"""A sampler of the user's own gives the global order, the same on every worker and after a resume."""

import itertools
import time

import pytest
import torch
from torch.testing import assert_close
from torch.utils import data as td

import paceline
from faults.plan import At
from ordering.cases import EXAMPLES, ROWS, Buckets, Counting, Net, Shuffling, plain
from ordering.jobs import OrderedJob, ids, train
from paceline.data.grouped import Grouped
from paceline.errors import DataError, MismatchError, UsageError

ALL = list(range(EXAMPLES))
slow = pytest.mark.slow


def plain_buckets(epochs, k=1):
    buckets = Buckets()
    return plain(td.DataLoader(ROWS, batch_sampler=Grouped(buckets, k)), buckets, epochs)


class Growing(td.Sampler):
    """A curriculum, whose length is that of the epoch before until `set_epoch`."""

    count = 0

    def set_epoch(self, epoch):
        self.count, self.generator = 50 + 31 * epoch, torch.Generator().manual_seed(epoch)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.count, generator=self.generator))


class CountsItself(td.Sampler):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, EXAMPLES, 3))


class Pairs:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = list(self.sampler)
        return (indices[at : at + 20] for at in range(0, len(indices), 20))


@pytest.mark.parametrize("slices", [None, 3])
def test_batches_that_vary_in_size_and_number_train_as_in_plain_pytorch_through_a_stop(tmp_path, slices):
    for stop in (17, None):
        loader = td.DataLoader(ROWS, batch_sampler=Buckets())
        weights, _ = train(loader, epochs=2, stop=stop, slices=slices, directory=tmp_path)
    assert_close(weights, plain_buckets(2))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_may_have_another_length_in_each_epoch(drop_last):
    loader = td.DataLoader(ROWS, 16, sampler=Growing(), drop_last=drop_last)
    assert_close(train(loader, epochs=3, slices=2)[0], plain(loader, loader.sampler, 3))


def test_each_slice_of_a_group_is_one_of_its_batches():
    weights, slices = train(td.DataLoader(ROWS, batch_sampler=Grouped(Buckets(), 3)), slices=3)
    assert [batch["id"].tolist() for batch in slices] == list(Buckets())
    assert_close(weights, plain_buckets(1, k=3))
    assert_close(train(td.DataLoader(ROWS, batch_sampler=Grouped(Buckets(), 3)), slices=2)[0], weights)
    assert len(Grouped([[0]] * 7, 3)) == 3 and len(list(Grouped([[0]] * 7, 3, drop_last=True))) == 2


def length_grouped():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(4, lengths=[index % 7 for index in ALL], generator=torch.Generator())


def seedable():
    return pytest.importorskip("accelerate.data_loader").SeedableRandomSampler(ROWS, data_seed=1)


@pytest.mark.parametrize(
    "make", [Shuffling, pytest.param(length_grouped, marks=slow), pytest.param(seedable, marks=slow)]
)
def test_a_generator_of_its_own_is_seeded_for_each_epoch(tmp_path, make):
    def run(**options):
        return ids(train(td.DataLoader(ROWS, 32, sampler=make()), epochs=2, **options)[1])

    whole = run()
    first, second = whole[:EXAMPLES], whole[EXAMPLES:]
    assert sorted(first) == sorted(second) == ALL and first != second
    assert run(directory=tmp_path, stop=11) + run(directory=tmp_path) == whole


def test_a_run_resumes_with_another_batch_size(tmp_path):
    train(td.DataLoader(ROWS, 32, sampler=Shuffling()), directory=tmp_path, stop=3)
    weights, _ = train(td.DataLoader(ROWS, 50, sampler=Shuffling()), directory=tmp_path)
    assert weights["uses"].tolist() == [1] * EXAMPLES


def test_one_that_counts_its_own_passes_has_the_orders_of_plain_pytorch():
    loader, model, seen = td.DataLoader(ROWS, 32, sampler=CountsItself()), Net(), []
    with paceline.Session(model, Counting(model)) as session:
        for _ in session.epochs(3):
            for batch in session.batches(loader):
                seen.append(batch)
                session.update(model(batch))
    assert ids(seen) == ids([batch for _ in range(3) for batch in loader])


def test_a_distributed_sampler_inside_gives_the_whole_dataset():
    loader = td.DataLoader(ROWS, batch_sampler=Pairs(td.DistributedSampler(ROWS, 7, 2)))
    assert sorted(ids(train(loader)[1])) == ALL


def test_keys_need_not_be_numbers():
    rows = {(f"row {index}", 2): row for index, row in enumerate(ROWS)}
    assert ids(train(td.DataLoader(rows, 50, sampler=list(rows)), slices=2)[1]) == ALL


def test_an_order_that_cannot_be_drawn_again_is_not_resumed(tmp_path):
    def run(stop):
        train(td.DataLoader(ROWS, batch_sampler=Buckets(time.time_ns())), epochs=2, stop=stop, directory=tmp_path)

    run(stop=17)
    with pytest.raises(MismatchError, match="Buckets gives another order for epoch 1"):
        run(stop=None)


def test_inference_follows_the_sampler():
    pairs = [(row["x"], torch.tensor(float(row["id"]))) for row in ROWS]
    model = torch.nn.Identity()
    with paceline.Session(model, None, lambda outputs, targets: targets.mean()) as session:
        for options in ({"batch_sampler": Buckets()}, {"sampler": CountsItself(), "batch_size": 7}):
            loader = td.DataLoader(pairs, **options)
            rows, loss = torch.stack(list(session.predict(loader))), session.evaluate(loader)["loss"]
            inputs, targets = map(torch.cat, zip(*loader, strict=True))
            assert_close(rows, inputs)
            assert loss == pytest.approx(targets.mean().item())


class ByRank(td.DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, EXAMPLES, self.num_replicas))


class Endless:
    def __iter__(self):
        return itertools.repeat(ALL)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sampler": ByRank(ROWS, 2, 0)}, UsageError, "ByRank has num_replicas=2"),
        ({"batch_sampler": Pairs(ByRank(ROWS, 2, 0))}, UsageError, "ByRank has num_replicas=2"),
        ({"sampler": iter(ALL)}, UsageError, "only once"),
        ({"batch_sampler": Endless()}, UsageError, "Endless seems to have no end"),
        ({"batch_sampler": Shuffling()}, UsageError, "Pass it as `sampler`"),
        ({"sampler": Buckets()}, UsageError, "as `batch_sampler`"),
        ({"batch_sampler": Pairs([])}, DataError, "no batch in epoch 0"),
    ],
)
def test_what_cannot_give_a_global_order_is_refused_by_name(options, error, words):
    with pytest.raises(error, match=words):
        train(td.DataLoader(ROWS, **options))


def test_a_kill_leaves_the_result_of_plain_pytorch(tmp_path):
    job = OrderedJob(tmp_path)
    job.run(["--workers=2"], [At(17, "SIGKILL", worker=0)], data="buckets", epochs=2)
    assert_close(job.results[1][0], plain_buckets(2))


@slow
def test_groups_in_loader_processes_resume_on_three_workers(tmp_path):
    job = OrderedJob(tmp_path).run(["--workers=2"], data="grouped", epochs=2, stop=9)
    assert_close(job.run(["--workers=3"], data="grouped", epochs=2).results[2][0], plain_buckets(2, k=2))


@slow
def test_workers_whose_orders_differ_are_told(tmp_path):
    job = OrderedJob(tmp_path).run(["--workers=2"], data="by rank", epochs=2, status=1)
    assert "MismatchError" in job.output and "epoch 1" in job.output
