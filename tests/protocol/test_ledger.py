"""The ledger gives out each position once, whatever comes back and however the batch size changes."""

from random import Random

import pytest

from paceline.protocol.ledger import Ledger, Span


def positions(spans):
    return [(span.epoch, position) for span in spans for position in range(span.start, span.stop)]


def drain(ledger, size):
    return list(iter(lambda: ledger.take(size), None))


def test_a_span_ends_with_its_epoch():
    assert drain(Ledger(3, 5, 5), 4) == [Span(3, 0, 4), Span(3, 4, 5), Span(4, 0, 4), Span(4, 4, 5)]


@pytest.mark.parametrize("ledger", [Ledger(0, None, 0), Ledger(2, 2, 5)])
def test_no_examples_or_no_epochs_deal_nothing(ledger):
    assert ledger.empty
    assert ledger.take(4) is None


def test_peeking_foretells_and_takes_nothing():
    ledger = Ledger(0, 1, 5)
    assert ledger.peek(2, 9) == [Span(0, 0, 2), Span(0, 2, 4), Span(0, 4, 5)] == drain(ledger, 2)


def test_returning_everything_leaves_no_trace():
    ledger = Ledger(0, 2, 7)
    spans = drain(ledger, 3)
    Random(0).shuffle(spans)
    for span in spans:
        ledger.give_back(span)
    assert ledger == Ledger(0, 2, 7)


def test_a_returned_span_of_an_unwanted_epoch_waits_until_it_is_wanted():
    ledger = Ledger(0, 2, 4)
    ledger.give_back(drain(ledger, 2)[2])
    ledger.stop_epoch = 1
    assert ledger.empty
    ledger.stop_epoch = 2
    assert drain(ledger, 2) == [Span(1, 0, 2)]


@pytest.mark.parametrize("known", [True, False], ids=["examples", "ready batches"])
def test_each_position_is_used_once(known):
    for seed in range(300):
        rng = Random(seed)
        length, epochs = rng.randint(1, 12), rng.randint(1, 3)
        ledger, out, used = Ledger(0, epochs, length if known else None), [], []
        while out or not ledger.empty:
            if len(out) < 4 and rng.random() < 0.6:
                out += filter(None, [ledger.take(rng.randint(1, 5) if known else 1)])
            elif out:
                span = out.pop(rng.randrange(len(out)))
                if rng.random() < 0.4:
                    ledger.give_back(span)
                elif span.start < length:
                    used.append(span)
                else:
                    out = [other for other in out if other.epoch != span.epoch or other.start < length]
                    ledger.end_epoch(span.epoch, length)
        assert sorted(positions(used)) == [(epoch, at) for epoch in range(epochs) for at in range(length)], seed
