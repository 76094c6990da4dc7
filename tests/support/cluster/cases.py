"""Scripts for two workers and a server. They run one after another in a single job."""

import os
import time
import warnings
from functools import partial

import cloudpickle
import msgspec
import psutil
import torch
import torch.nn.functional as F
import zmq
from torch import nn

import paceline
from paceline import Session
from paceline.hooks import StopAtStep
from paceline.server.messages import Install, ShardLayout, ShardRequest
from paceline.tensors import codec, tree

DATA = (torch.linspace(-1, 1, 96).view(48, 2), torch.linspace(0, 1, 48).view(48, 1))


class Sign(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


class Unlisted(torch.optim.SGD):
    def __init__(self, params, boost=1.0):
        super().__init__(params)
        self.boost = boost


def open_session(width=1, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), **options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, width), nn.Linear(width, 1))
    return Session(net, optimizer(net.parameters()), F.mse_loss, **options)


def train(data=DATA, batch_size=8, **options):
    with open_session(**options) as session:
        for x, y in session.batches(data, batch_size):
            session.step(x, y)
    return session.global_step


def different_models(index, folder):
    train(width=1 + index)


def different_lengths(index, folder):
    train(tuple(column[: 48 - index] for column in DATA))


def different_examples(index, folder):
    train((DATA[0] + index, DATA[1]), strategy="async")


def different_batch_sizes(index, folder):
    train(batch_size=8 + index)


def different_strategies(index, folder):
    train(strategy=["sync", "async"][index])


def another_models_checkpoint(index, folder):
    train(directory=folder / "other")
    train(width=2, directory=folder / "other")


def directory_of_another_job(index, folder):
    train(directory=folder / "taken")


def optimizer_that_servers_lack(index, folder):
    train(optimizer=lambda parameters: Sign(parameters, 0.1))


def optimizer_with_hidden_settings(index, folder):
    train(optimizer=lambda parameters: Unlisted(parameters, boost=2.0))


def optimizer_that_fails_on_the_server(index, folder):
    net = nn.Embedding(4, 2, sparse=True)
    with Session(net, torch.optim.Adam(net.parameters())) as session:
        for _ in range(3):
            session.update(net(torch.tensor([index])).mean())


def for_each_strategy(case):
    def run(index, folder):
        return {strategy: case(index, folder / strategy, strategy) for strategy in ("sync", "async", "allreduce")}

    return run


@for_each_strategy
def one_worker_breaks_off(index, folder, strategy):
    seen, carried = [], []
    with open_session(strategy=strategy) as session:
        for x, y, ids in session.batches((*DATA, torch.arange(48)), 8):
            if index == 0 and seen:
                break
            carried += ids.tolist()
            if (step := session.step(x, y)).reason != "accumulating":
                seen, carried = seen + carried * step.applied, []
    return seen


@for_each_strategy
def one_worker_requests_a_stop(index, folder, strategy):
    with open_session(strategy=strategy) as session:
        for x, y in session.batches(DATA, 8, epochs=None):
            session.step(x, y)
            if index == 1 and session.local_step == 5:
                session.request_stop()
    return session.global_step, session.should_stop


@for_each_strategy
def stop_at_step(index, folder, strategy):
    with open_session(strategy=strategy, hooks=[StopAtStep(last_step=25)]) as session:
        while not session.should_stop:
            session.step(DATA[0] + index, DATA[1])
    return session.global_step


@for_each_strategy
def one_worker_gives_up(index, folder, strategy):
    session = open_session(strategy=strategy)
    for x, y in session.batches(DATA, 8):
        if index == 0:
            session.abandon()
            return None
        session.step(x, y)
    session.close()
    return session.global_step, session.is_chief


@for_each_strategy
def only_one_worker_evaluates_or_saves(index, folder, strategy):
    scores = paths = None
    with open_session(strategy=strategy, directory=folder) as session:
        for x, y in session.batches(DATA, 8):
            session.step(x, y)
        if index == 1:
            scores = session.evaluate(DATA, 5)
            (folder / "evaluated").touch()
        while not (folder / "evaluated").exists():
            time.sleep(0.01)
        paths = session.save(), session.state_dict()
    return scores, F.mse_loss(session.model(DATA[0]), DATA[1]).item(), paths


def quorum_out_of_reach(index, folder):
    with open_session(strategy=paceline.SyncReplicas(5)) as session:
        for _ in range(2 + 3 * index):
            session.step(DATA[0] + index, DATA[1])
    return session.global_step


def chief_first(index, folder):
    with paceline.Cluster.detect().chief_first():
        found = (folder / "cache").exists()
        time.sleep(0.5 * (index == 0))
        (folder / "cache").touch()
    return found


@for_each_strategy
def placement(index, folder, strategy):
    with open_session(width=100, strategy=strategy) as session:
        for x, y in session.batches(DATA, 8):
            session.step(x, y)
    return session.placement()


def second_update_after_a_death(index, folder):
    """Worker 1 gives up in the first update on a batch, and the script does not check `applied`."""
    net = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    optimizers, reasons = [torch.optim.SGD(part.parameters(), 0.1) for part in net], []
    with Session(net, optimizers, strategy="allreduce") as session:
        for x, y in session.batches(DATA, 24):
            if index == 1:
                session.abandon()
                return None
            for part, optimizer in zip(net, optimizers, strict=True):
                reasons.append(session.update(F.mse_loss(part(x), y), optimizer=optimizer).reason)
    return reasons


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def strangers_at_the_ports(index, folder):
    """Sends noise, a pickle and a well-formed shard of zeros to each port that this job's own tasks listen on."""
    with open_session() as session:
        tasks = psutil.Process().parent().children()
        ports = {c.laddr for task in tasks for c in task.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
        before = session.state_dict()
        zeros, frames = codec.pack(([], []))
        forged = Install(ShardLayout([], [], False, []), zeros, tree.dumps([]), [])
        messages = [
            msgspec.msgpack.encode(ShardRequest("guess", "stranger", 1, generation, 0, 0, forged))
            for generation in range(200)
        ]
        messages += [cloudpickle.dumps(Trap(str(folder / "unpickled"))), b"", b"\xc1" * 9, b"\x91" * 100_000]
        for address in ports:
            with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
                stranger.linger = 1000
                stranger.connect(f"tcp://{address.ip}:{address.port}")
                for message in messages:
                    stranger.send_multipart([message, *frames])
        for x, y in session.batches(DATA, 8):
            session.step(x, y)
    return {address.ip for address in ports}, (folder / "unpickled").exists(), before, session.state_dict()


def resources_of_the_job():
    """Memory and open files of every task, the coordinator included."""
    return {p.pid: (p.memory_info().rss, p.num_fds()) for p in psutil.Process().parent().children()}


def many_sessions(index, folder):
    samples = []
    for number in range(24):
        train(strategy=["sync", "allreduce", "async"][number % 3])
        if number in (5, 23):
            samples.append(resources_of_the_job()[os.getpid()])
    return samples


def run_all(names, folder):
    index, outcomes = paceline.Cluster.detect().index, {}
    warnings.simplefilter("ignore", paceline.PacelineWarning)
    for name in names:
        try:
            outcomes[name] = globals()[name](index, folder)
        except paceline.PacelineError as error:
            outcomes[name] = error
    return outcomes


def long_run(strategy, steps, folder):
    samples = []
    hooks = [StopAtStep(last_step=steps), paceline.hooks.Checkpoint(every_steps=steps // 20)]
    # At a rate of 0.1 this model is stable only while gradients are fresh.
    gentle = partial(torch.optim.SGD, lr=0.001)
    with open_session(64, gentle, strategy=strategy, directory=folder, hooks=hooks) as session:
        for x, y in session.batches(DATA, 8, epochs=None):
            session.step(x / 100, y)
            if session.global_step >= steps * (0.22, 0.97, 2)[len(samples)]:
                samples.append(resources_of_the_job())
    return samples
