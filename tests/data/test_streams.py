"""A stream resumes from its state, and where it has shards each is read by one worker. Each example is used once."""

import warnings

import pytest
from torch.testing import assert_close
from torch.utils import data as td

from faults.plan import At
from ordering.cases import EXAMPLES, Stateful, hugging_face, web_dataset, write_tars
from ordering.jobs import OrderedJob, ids, train
from paceline.errors import PacelineWarning, UsageError

ALL = list(range(EXAMPLES))
slow = pytest.mark.slow


class Sticky(td.IterableDataset):
    """Begins each pass where the last `load_state_dict` said."""

    def __init__(self, note):
        self.start, self.at, self.note = 0, 0, note

    def __iter__(self):
        for index in range(self.start, EXAMPLES):
            self.at = index + 1
            self.note(index)
            yield {"id": index}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class OffByOne(Sticky):
    def state_dict(self):
        return {"at": self.at - 1}


class WithAnObject(Sticky):
    def state_dict(self):
        return {"at": object()}


def stopped_and_resumed(make, directory, stop, batch_size=10, **options):
    """The slices of both launches, and the examples that the second has read."""
    read = []
    _, first = train(make(lambda index: None), batch_size, stop=stop, directory=directory, **options)
    _, second = train(make(read.append), batch_size, directory=directory, **options)
    return first + second, read


@pytest.mark.parametrize("make", [Stateful, Sticky, lambda note: hugging_face(1, note)])
def test_a_stream_with_state_resumes_without_reading_the_epoch_again(tmp_path, make):
    with warnings.catch_warnings():
        warnings.simplefilter("error", PacelineWarning)
        slices, read = stopped_and_resumed(make, tmp_path, stop=20, epochs=2)
    assert sorted(ids(slices)) == sorted(ALL * 2)
    assert len(read) <= EXAMPLES + 40 + 30
    as_a_function = td.DataLoader(make(lambda index: None), 10)
    assert_close(slices, train(lambda: iter(as_a_function), epochs=2)[1])


@pytest.mark.parametrize(("make", "words"), [(OffByOne, "does not go on"), (WithAnObject, "cannot be saved")])
def test_a_state_that_cannot_be_trusted_costs_only_time(tmp_path, make, words):
    with pytest.warns(PacelineWarning, match=words):
        slices, _ = stopped_and_resumed(make, tmp_path, stop=20)
    assert ids(slices) == ALL


def test_loader_processes_each_go_on_from_their_state(tmp_path):
    def make(note):
        def log(index):
            with open(tmp_path / "read", "a") as file:
                file.write(f"{index}\n")

        (tmp_path / "read").write_text("")
        return td.DataLoader(Stateful(log), 7, num_workers=2)

    slices, _ = stopped_and_resumed(make, tmp_path / "run", stop=29, batch_size=None)
    assert ids(slices) == ids(td.DataLoader(Stateful(), 7, num_workers=2))
    assert "100" not in (tmp_path / "read").read_text().split()


@pytest.mark.parametrize("processes", [0, pytest.param(1, marks=slow)])
def test_shards_resume_within_the_shard(tmp_path, processes):
    def make(note):
        return td.DataLoader(hugging_face(2, note), 10, num_workers=processes)

    slices, read = stopped_and_resumed(make, tmp_path, stop=22, batch_size=None)
    assert ids(slices) == ALL
    assert len(read) <= 16 + 20 + 48


@pytest.mark.parametrize("slices", [None, 2])
def test_a_shuffle_buffer_loses_no_example(tmp_path, slices):
    def make(note):
        return hugging_face(4, note).shuffle(seed=1, buffer_size=20)

    seen = ids(stopped_and_resumed(make, tmp_path, stop=15, epochs=2, slices=slices)[0])
    assert sorted(seen[:EXAMPLES]) == sorted(seen[EXAMPLES:]) == ALL != seen[:EXAMPLES]
    if slices:
        assert seen[:EXAMPLES] == ids(td.DataLoader(make(lambda index: None), 10))


@pytest.mark.parametrize("change", [lambda data: data.skip(50), lambda data: data.take(100)])
def test_a_pipeline_that_counts_across_shards_is_read_whole(change):
    loader = td.DataLoader(change(hugging_face(4)), 16)
    assert_close(train(loader)[1], list(loader))


def test_a_call_goes_on_as_it_was_begun(tmp_path):
    loader = td.DataLoader(hugging_face(4), 16)
    _, first = train(lambda: iter(loader), stop=5, directory=tmp_path)
    assert_close(first + train(loader, directory=tmp_path)[1], list(loader))


def test_one_rank_s_share_is_refused():
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(UsageError, match="split_dataset_by_node"):
        train(split_dataset_by_node(hugging_face(4), 0, 2), 8)


@pytest.mark.parametrize("way", ["shards", "slices", "batched"])
def test_a_stock_webdataset_pipeline_resumes(tmp_path, way):
    from webdataset import WebLoader

    def make(note):
        if way == "batched":
            return WebLoader(web_dataset(tmp_path).batched(10, td.default_collate), batch_size=None)
        return td.DataLoader(web_dataset(tmp_path), 10)

    write_tars(tmp_path)
    options = {"epochs": 2, "slices": 2 if way == "slices" else None}
    seen = ids(stopped_and_resumed(make, tmp_path / "run", 11, None, **options)[0])
    assert sorted(seen[:EXAMPLES]) == sorted(seen[EXAMPLES:]) == ALL and seen[:EXAMPLES] != seen[EXAMPLES:]


@slow
@pytest.mark.parametrize("data", ["hugging face", "stateful"])
def test_each_example_is_used_once_through_a_kill_and_a_resume_on_three_workers(tmp_path, data):
    job = OrderedJob(tmp_path)
    job.run(["--workers=2"], [At(9, "SIGKILL", worker=1)], data=data, epochs=1, stop=17)
    job.run(["--workers=3"], data=data, epochs=1).assert_each_was_used(1)
    assert all(len(read) < EXAMPLES // 2 for _, read in job.results.values())


@slow
def test_a_webdataset_pipeline_that_differs_between_workers_is_shown_its_shards_form(tmp_path):
    write_tars(tmp_path)
    job = OrderedJob(tmp_path).run(["--workers=2"], data="resampled", epochs=3, status=1)
    assert "MismatchError" in job.output and "paceline.Shards(urls" in job.output
