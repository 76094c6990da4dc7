"""Four ranks on threads give up Gloo collectives in awkward orders. It exits once all of Gloo's threads have ended."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from paceline.collective.connections import Connections
from paceline.collective.group import Collective, CollectiveFailed
from paceline.collective.subgroups import Subgroups
from paceline.protocol.exceptions import GroupBroken
from paceline.protocol.step import Group

RANKS, CPU, TIMEOUT, PAUSE = (0, 1, 2, 3), torch.device("cpu"), 100, 0.3


class Blobs:
    """The part of a job in which ranks find each other."""

    def __init__(self):
        self._values, self.was_read = {}, threading.Event()

    def put(self, kind, key, data):
        self._values[key] = data

    def get(self, kind, key):
        self.was_read.set()
        return self._values.get(key)


class UnderAllReduce:
    def __init__(self, job, rank):
        self._group = Collective(job, 0, Group(1, "first", len(RANKS), rank), "127.0.0.1", CPU, TIMEOUT)
        self._is_unwanted = threading.Event()
        self.give_up, self.close = self._is_unwanted.set, self._group.close

    def run(self, operation):
        if operation == "ring":
            self._group.gather(b"some", lambda: not self._is_unwanted.is_set())
        else:
            self._group.exchange_rows(torch.ones(4, 2), lambda: not self._is_unwanted.is_set())


class UnderHybrid:
    def __init__(self, job, rank, timeout=TIMEOUT):
        connections = Connections(job, "steps", rank, "127.0.0.1", CPU, timeout)
        self._groups = Subgroups(rank)
        self._groups.connect(connections, RANKS, CPU)
        self.give_up = self.close = connections.abort

    def run(self, operation):
        if operation == "ring":
            self._groups.gather(b"some")
        else:
            self._groups.all_to_all(torch.ones(4, 2), [1] * 4, [1] * 4, RANKS)


def attempt(rank, operation):
    """Says whether it has succeeded."""
    with suppress(CollectiveFailed, GroupBroken, RuntimeError):
        rank.run(operation)
        return True
    return False


def give_up(rank, running):
    time.sleep(PAUSE)
    rank.give_up()
    assert not running.result()
    rank.close()


def in_a_ring(kind, threads, job):
    ranks = [kind(job, rank) for rank in RANKS]
    assert all(threads.map(lambda rank: attempt(rank, "ring"), ranks))
    job.was_read.clear()
    return ranks


def data_comes_for_a_failed_operation(kind, threads):
    ranks = in_a_ring(kind, threads, Blobs())
    first = threads.submit(attempt, ranks[3], "ring")
    time.sleep(PAUSE)
    ranks[0].close()
    assert not first.result()
    give_up(ranks[2], threads.submit(attempt, ranks[2], "ring"))
    ranks[1].close()
    ranks[3].close()


def peers_connect_to_one_that_has_given_up(kind, threads, early):
    others = in_a_ring(kind, threads, job := Blobs())
    first = threads.submit(attempt, rank := others.pop(early), "all")
    job.was_read.wait()  # For the address of the rank that is not its neighbour.
    give_up(rank, first)
    time.sleep(PAUSE)
    list(threads.map(lambda other: attempt(other, "all"), others))
    for other in others:
        other.close()


def no_peer_ever_gives_its_address():
    rank = UnderHybrid(Blobs(), 0, timeout=PAUSE)
    assert not attempt(rank, "ring")
    rank.close()


def gloo_threads():
    with suppress(OSError):  # One has just ended.
        return sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return 1


if __name__ == "__main__":
    with ThreadPoolExecutor(len(RANKS)) as pool:
        for each in (UnderAllReduce, UnderHybrid):
            data_comes_for_a_failed_operation(each, pool)
            peers_connect_to_one_that_has_given_up(each, pool, early=0)
            peers_connect_to_one_that_has_given_up(each, pool, early=2)
    no_peer_ever_gives_its_address()
    while gloo_threads():
        gc.collect()
        time.sleep(0.2)
