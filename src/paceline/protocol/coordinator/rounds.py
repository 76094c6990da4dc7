"""Keeps a round open while scripts look at its sum, and ends rounds that cannot be decided.

A script that calls `backward` gets the sum first, and says with a StepChoice whether it steps. A worker that dies in
between has given all that the update needs. So the round goes on, and its death counts as one after the decision.
"""

from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import further_updates, leases
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.state import Round


def show(run: Run, round_: Round, summed: m.Summed) -> None:
    """Gives the sum to the workers that had a gradient. Those who sit out wait on for the decision."""
    round_.is_shown = True
    round_.awaited = dict.fromkeys(round_.parts)
    round_.voted = {worker: None for worker in round_.voted if worker not in round_.parts}
    if round_.voted and not run.spec.mode.is_sharded:
        round_.passes_on = next(iter(round_.parts))
    for worker in round_.parts:
        run.answer(worker, structs.replace(summed, passes_on=worker == round_.passes_on))


def on_choice(run: Run, worker: str, choice: m.StepChoice) -> None:
    """Records what a script has done with the sum. All must do the same."""
    round_ = run.commit.round
    if not (round_ and round_.is_shown and round_.number == choice.round and worker in round_.awaited):
        run.answer(worker, m.Resend())
        return
    del round_.awaited[worker]
    run.workers.running.pop(worker, None)
    round_.voted[worker] = None
    if choice.rates:
        round_.parts[worker] = structs.replace(round_.parts[worker], rates=choice.rates)
    other, first = round_.choice = round_.choice or (run.name(worker), choice)
    if choice.steps != first.steps:
        steps, skips = (run.name(worker), other) if choice.steps else (other, run.name(worker))
        run.fail(
            "MismatchError",
            f"After step {run.progress.step}, {steps} called optimizer.step() and {skips} did not. Decide by what all "
            "workers have alike, such as the gradient's norm, session.global_step or a value from session.reduce.",
        )
    elif choice.steps and not (m.is_same_norm(choice.squares, first.squares) and choice.scale == first.scale):
        run.fail(
            "MismatchError",
            f"After step {run.progress.step}, {run.name(worker)} and {other} changed the gradient in different ways "
            "between `backward` and optimizer.step(), so their weights would part. Edit it only by what all workers "
            "have alike. In place of a further `loss.backward()`, add the losses.",
        )


def on_other_request(run: Run, servers: Servers, worker: str) -> None:
    """A script that was shown the sum has left its loop without a choice."""
    if (round_ := run.commit.round) and round_.is_shown and worker in round_.awaited:
        abort(run, servers)


def on_loss(run: Run, servers: Servers, worker: str) -> None:
    """Takes back what a lost worker held: now, or if the round can do without it, at the round's end."""
    round_ = run.commit.round
    if round_ and (worker in round_.parts or worker in round_.awaited or worker in round_.voted):
        round_.voted.pop(worker, None)
        survivors = round_.parts.keys() - {worker, *round_.lost}
        is_needed = run.spec.mode.servers or (worker == round_.passes_on and worker in round_.awaited)
        if round_.is_shown and survivors and not is_needed:
            round_.awaited.pop(worker, None)
            round_.lost[worker] = None
            return
        abort(run, servers)
    if run.live:
        release(run, worker)


def abort(run: Run, servers: Servers) -> None:
    """Gradients on servers stay ready, and those in a collective are offered again, in a new group.

    Once the sum is shown, they are gone, and the batch comes again.
    """
    round_ = run.commit.round
    run.commit.round = run.commit.group = None
    if round_ is None:
        return
    for worker in round_.voted:
        if worker in run.workers.members:
            run.answer(worker, m.Resend())
    if round_.is_shown and run.spec.mode.servers:
        for worker, ready in round_.parts.items():
            servers.append(m.Drop(worker, ready.gradient))
    release_lost(run, round_)


def release_lost(run: Run, round_: Round) -> None:
    """At the end of a round that went on without some of its workers."""
    for worker in round_.lost:
        release(run, worker)


def release(run: Run, worker: str) -> None:
    """Takes back what a lost worker held."""
    leases.release(run, worker)
    further_updates.on_loss(run, worker)
