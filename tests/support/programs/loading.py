"""Reads a DataLoader through Paceline, as `python loading.py WHAT START_METHOD`, and meets signals or an end."""

import multiprocessing
import os
import signal
import sys
import threading

from torch.utils import data as td

from paceline.data.sources import open_source
from paceline.protocol.ledger import Span

SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def signal_the_job():
    for number in SIGNALS:
        os.killpg(0, number)


class Numbers(td.Dataset):
    def __init__(self, stuck_at=None):
        self.stuck_at = stuck_at

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == self.stuck_at:
            print("stuck", os.getpid(), file=sys.stderr, flush=True)
            threading.Event().wait()
        return index


class Signalling(Numbers):
    def __setstate__(self, state):
        """In a process that is being spawned, before PyTorch or Paceline has set it up."""
        vars(self).update(state)
        signal_the_job()

    def __getitem__(self, index):
        signal_the_job()
        return index


class Stream(td.IterableDataset):
    def __iter__(self):
        return map(Signalling().__getitem__, range(16))


def opened(dataset, method):
    loader = td.DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method)
    return open_source(loader, None, shuffle=None, seed=0, training=True)


def load(source, number, *guesses):
    spans = [Span(0, at * source.batch_size, (at + 1) * source.batch_size) for at in (number, *guesses)]
    return source.load(spans[0], 0, 1, spans[1:]).batch.tolist()


def read_through_signals(method):
    heard = set()
    for number in SIGNALS:
        signal.signal(number, lambda number, _: heard.add(number))
    sources = [opened(Signalling(), method)] + [opened(Stream(), method)] * (method == "fork")
    for source in sources:
        for number in range(4):
            assert load(source, number) == [2 * number, 2 * number + 1]
            signal_the_job()
    assert heard == set(SIGNALS)
    return sources


def get_stuck(method):
    source = opened(Numbers(stuck_at=2), method)
    load(source, 0, 1)
    return source


def in_a_child(method):
    global left_open
    left_open = read_through_signals(method)


if __name__ == "__main__":
    os.setsid()
    what, method = sys.argv[1:]
    if what == "signals":
        left_open = read_through_signals(method)
    elif what == "signals in a child":
        for number in SIGNALS:
            signal.signal(number, lambda *_: None)
        child = multiprocessing.get_context("fork").Process(target=in_a_child, args=(method,))
        child.start()
        child.join()
        sys.exit(child.exitcode)
    else:
        left_open = get_stuck(method)
        sys.stdin.read()
