"""The examples that are named for a batch are those that the loop got."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.data.examples import Examples

IDS = torch.arange(22)
KEYS = {f"key {number}": number for number in range(22)}


def read(file):
    return (100 * int(file) + record for record in range(11))


DATA = {
    "arrays": (IDS, 8),
    "dataset": (DataLoader(list(range(22)), 8, shuffle=True), None),
    "sampler": (DataLoader(KEYS, 8, sampler=KEYS.keys()), None),
    "batch sampler": (DataLoader(list(range(22)), batch_sampler=[[5, 3, 9, 1, 20], [7, 2, 8, 0]]), None),
    "ready": (list(IDS.split(8)), None),
    "files": (paceline.Shards(["1", "2"], read), 4),
    "shuffled files": (paceline.Shards(["1", "2"], read, shuffle_buffer=6), 4),
}


def ids_of(named):
    if "indices" in named:
        return [KEYS.get(index, index) for index in named["indices"]]
    if "file" in named:
        return list(read(named["file"]))[named["start"] : named["stop"]]
    return IDS.split(8)[named["batch"]][named.get("start") : named.get("stop")].tolist()


@pytest.mark.filterwarnings("ignore:`slices` cannot be honoured")
@pytest.mark.parametrize("kind", DATA)
def test_a_hook_can_name_the_examples_of_each_step(kind):
    model, got, epochs = nn.Linear(1, 1), [], set()

    class Check(paceline.Hook):
        def after_step(self, session, step):
            for whole in (False, True):
                named = json.loads(json.dumps(session._runtime.loader.examples(whole).to_dict()))
                if "count" in named:
                    assert named["count"] == len(got) and set(got) < set(ids_of(named))
                else:
                    assert sorted(ids_of(named)) == sorted(got)
            epochs.add(named["epoch"])
            got.clear()

    with paceline.Session(model, torch.optim.SGD(model.parameters(), 0.0), hooks=[Check()], slices=2) as session:
        for ids in session.batches(*DATA[kind], epochs=2):
            got += ids.tolist()
            session.update(model(ids[:, None].float()).mean())
        assert session._runtime.loader.examples() is None
    assert epochs == {0, 1}


@pytest.mark.parametrize(
    ("examples", "phrase"),
    [
        (Examples(2, (17, 4, 88, *range(29))), "examples 17, 4, 88 and 29 more of epoch 2"),
        (Examples(2, (17, 4, 88, 5)), "examples 17, 4, 88 and 5 of epoch 2"),
        (Examples(0, ("cat",)), "example 'cat' of epoch 0"),
        (Examples(1, batch=7), "batch 7 of epoch 1"),
        (Examples(1, batch=7, rows=range(4, 8)), "rows 4 to 7 of batch 7 of epoch 1"),
        (Examples(1, file="a.txt", rows=range(9, 10)), "record 9 of a.txt in epoch 1"),
        (Examples(1, file="a.txt", rows=range(100), count=8), "8 of the records 0 to 99 of a.txt in epoch 1"),
    ],
)
def test_examples_are_named_in_a_short_phrase(examples, phrase):
    assert str(examples) == phrase
