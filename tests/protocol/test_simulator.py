"""Both halves of the protocol keep their promises under seeded faults, and the simulator notices when one does not."""

from dataclasses import replace

import pytest
from msgspec import structs

from paceline.protocol import messages as m
from paceline.protocol.coordinator import (
    commits,
    divergence,
    epoch_loops,
    further_updates,
    leases,
    plans,
    replica_groups,
    resizing,
    rounds,
    suspects,
)
from paceline.protocol.coordinator.machine import Machine
from paceline.protocol.worker.commits import Commits
from paceline.protocol.worker.epochs import EpochLoops
from paceline.protocol.worker.membership import Membership
from paceline.protocol.worker.planner import Planner
from paceline.protocol.worker.saving import Saving
from simulator import scenario
from simulator.process import Violation
from simulator.soak import soak
from simulator.world import World


@pytest.mark.parametrize("first", range(0, 600, 200))
def test_every_example_is_used_once_and_nothing_hangs(first):
    outcome = soak(range(first, first + 200))
    assert not outcome.failures, "Trace one with: PYTHONPATH=tests/support python -m simulator --seed SEED"
    assert {role for _, role, _ in outcome.faults} == {"worker", "chief", "ps", "coordinator"}
    assert {"lose log", "terminate"} <= {kind for kind, _, _ in outcome.faults}
    assert {"CollectiveRequest", "RunCollective"} & {point for _, _, point in outcome.faults}
    assert "in Ballot" in {point for _, _, point in outcome.faults} and outcome.planned_steps > 300
    assert outcome.lost_models < 25  # Those schedules end early, and check little.


def test_a_cut_model_with_replicas_or_copies_restarts_only_if_a_piece_is_lost():
    outcome = soak(range(200), draw=scenario.draw_cut)
    assert not outcome.failures, "Trace one with: PYTHONPATH=tests/support python -m simulator --cut --seed SEED"
    points = {point for _, _, point in outcome.faults}
    assert {"in RunCollective", "in Reduce", "in Ballot", "Save", "in Connect"} <= points and outcome.restored > 100


def test_the_simulator_notices_pieces_that_come_from_a_worker_that_has_missed_steps(monkeypatch):
    real = replica_groups.on_connected

    def keeping_old_holders(run, worker, number):
        holders = run.topology.holders
        real(run, worker, number)
        run.topology.holders = holders | run.topology.holders

    monkeypatch.setattr(replica_groups, "on_connected", keeping_old_holders)
    assert soak(range(200), until_failure=True, draw=scenario.draw_cut).failures


def test_wrong_gradients_and_flipped_weights_among_other_faults():
    outcome = soak(range(100), draw=scenario.draw_silent)
    assert not outcome.failures, "Trace one with: PYTHONPATH=tests/support python -m simulator --silent --seed SEED"
    assert {"wrong", "flip"} <= {kind for kind, _, _ in outcome.faults}


@pytest.mark.parametrize(("guard", "kind"), [(suspects, "wrong"), (divergence, "flip")])
def test_the_simulator_notices_a_guard_that_finds_nothing(monkeypatch, guard, kind):
    def draw(rng):
        return replace(scenario.draw(rng), faults=(scenario.Fault(kind, 0, None),))

    monkeypatch.setattr(guard, "find", lambda *_: {})
    assert soak(range(200), until_failure=True, draw=draw).failures


def test_servers_join_and_leave_among_other_faults():
    outcome = soak(range(100), draw=scenario.draw_resized)
    assert not outcome.failures, "Trace one with: PYTHONPATH=tests/support python -m simulator --resize --seed SEED"


def test_the_simulator_notices_a_change_of_servers_that_takes_no_copy(monkeypatch):
    def advance(run, servers):
        if is_due := run.recovery.initialized and not run.commit.round and servers.is_outdated:
            resizing.recovery.forget_state(run, servers)
            commits.screen_all(run, servers)
        return is_due

    monkeypatch.setattr(resizing, "advance", advance)
    failures = soak(range(100), until_failure=True, draw=scenario.draw_resized).failures
    assert any("steps were lost" in str(error) for error in failures.values())


def test_a_cut_model_does_not_wait_for_ever_for_a_joined_workers_partner():
    World(898, draw=scenario.draw_silent).run()


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        pytest.param(1100, scenario.draw_cut, id="a worker wakes while others wait to restart"),
        pytest.param(526, scenario.draw_cut, id="only a worker outside has the pieces of an early rank"),
        pytest.param(1766, scenario.draw_cut, id="only a copy has them"),
        pytest.param(1001, scenario.draw_cut, id="the receiver of a prediction loses its partner"),
        pytest.param(1590, scenario.draw_cut, id="the chief is outside at the close"),
        pytest.param(4804, scenario.draw_cut, id="a sender of the state is told to connect"),
        pytest.param(5437, scenario.draw_cut, id="SIGTERM comes while the state is loaded"),
        pytest.param(1520, scenario.draw, id="a worker wakes with steps from before a restart"),
    ],
)
def test_a_rare_schedule(seed, draw):
    World(seed, draw=draw).run()


def run_in_many_orders(seed, draw=scenario.draw):
    """The seed's scenario, on schedules enough that a rare one is among them whatever the messages are."""
    for order in range(300):
        world = World(seed, order=order, draw=draw)
        world.run()
        yield world


def test_a_closed_sessions_final_weights_are_not_taken_for_the_first_ones_after_a_lost_log():
    assert any(world.logs_lost and world.record.lost_model for world in run_in_many_orders(485))


@pytest.mark.parametrize("seed", [1601, 2692])
def test_a_worker_that_wakes_in_an_epochs_loop_of_a_closed_session_finds_the_calls_after_it(monkeypatch, seed):
    passed = []
    with monkeypatch.context() as patch, pytest.raises(Violation, match="MismatchError"):
        patch.setattr(EpochLoops, "skip_to_the_end", lambda self: (effect for effect in ()))
        passed.extend(run_in_many_orders(seed))
    World(seed, order=len(passed)).run()


def test_weights_that_were_pulled_ahead_of_the_view_are_not_taken_for_the_first_ones_after_a_lost_log():
    assert any(world.logs_lost and world.record.lost_model for world in run_in_many_orders(5217))


def test_sigterm_does_not_make_a_worker_of_a_cut_model_miss_an_operation_that_the_others_have_begun():
    assert any(world.faults.struck["terminate", "worker", "Next close"] for world in run_in_many_orders(2900))


def test_a_worker_that_wakes_is_told_if_the_others_have_redone_its_step(monkeypatch):
    def draw(rng):
        """Without its checkpoint at every step, which would leave no step to a plan."""
        drawn = scenario.draw(rng)
        return replace(drawn, sessions=tuple(replace(program, save_every=None) for program in drawn.sessions))

    real, passed = plans.on_open, []
    with monkeypatch.context() as patch, pytest.raises(Violation, match="redone"):
        patch.setattr(plans, "on_open", lambda run, report: real(run, report) and False)
        passed.extend(run_in_many_orders(5641, draw))
    World(5641, order=len(passed), draw=draw).run()


def test_a_seed_gives_the_same_schedule_again():
    traces = [], []
    for trace in traces:
        World(7, trace=lambda what, trace=trace: trace.append(str(what))).run()
    assert len(traces[0]) > 20
    assert traces[0] == traces[1]


def before_each_event(monkeypatch, meddle):
    real = Machine.handle
    monkeypatch.setattr(Machine, "handle", lambda machine, event: meddle(machine, event) or real(machine, event))


def without_deduplication(monkeypatch):
    def forget(machine, event):
        is_ready = isinstance(event, m.Request) and isinstance(event.body, m.Ready)
        if is_ready and (task := machine.tasks.get(event.sender)) and task.number == event.number:
            task.number -= 1

    before_each_event(monkeypatch, forget)


def losing_a_dead_workers_lease(monkeypatch):
    def lose(machine, event):
        if isinstance(event, m.Lost) and (run := machine.run_of(event.task)):
            run.data.leases.pop(event.task, None)
            run.data.leases.pop(leases.SHARED, None)

    before_each_event(monkeypatch, lose)


def without_checking_the_generation(monkeypatch):
    real = commits.on_ready

    def on_ready(run, servers, worker, ready):
        real(run, servers, worker, structs.replace(ready, generation=servers.generation, shard_map=servers.widened))

    monkeypatch.setattr(commits, "on_ready", on_ready)


def forgetting_a_failed_round(monkeypatch):
    monkeypatch.setattr(rounds, "abort", lambda run, servers: None)
    monkeypatch.setattr("simulator.world.describe", lambda machine: None)  # It would trip over the round first.


def a_worker_that_goes_on_after_a_retry_without_asking(monkeypatch):
    monkeypatch.setattr(Membership, "require_boundary", lambda self: None)


def a_worker_that_does_not_notice_replaced_weights(monkeypatch):
    monkeypatch.setattr(Membership, "count_load", lambda self: None)
    monkeypatch.setattr(Membership, "mark_synced", lambda self: None)


def a_worker_that_takes_a_retry_for_a_commit(monkeypatch):
    real = Commits.commit
    monkeypatch.setattr(Commits, "commit", lambda self, decision: real(self, structs.replace(decision, reason=None)))


def a_worker_whose_copy_of_the_servers_is_empty(monkeypatch):
    real = Saving.keep
    monkeypatch.setattr(Saving, "keep", lambda self, copy: real(self, copy and copy._replace(shared=())))


def a_second_update_on_the_survivors_slices(monkeypatch):
    monkeypatch.setattr(further_updates, "lacks_slices", lambda run, ready: False)


def a_batch_that_does_not_come_again_for_its_second_update(monkeypatch):
    monkeypatch.setattr(further_updates, "give_back", lambda *_: None)


def a_restarted_worker_that_stays_in_the_epochs_loop(monkeypatch):
    monkeypatch.setattr(epoch_loops, "exit_of", lambda run, follows: None)


def a_plan_that_ends_at_the_latest_report_when_a_worker_is_lost(monkeypatch):
    real = plans.on_loss
    monkeypatch.setattr(plans, "on_loss", lambda run, worker: (real(run, worker), plans.settle(run))[0])


def a_worker_that_keeps_its_doubt_to_itself(monkeypatch):
    real = Planner.doubt
    monkeypatch.setattr(Planner, "doubt", lambda self, doubt: real(self, ""))


def a_worker_that_agrees_after_the_plan_is_over(monkeypatch):
    monkeypatch.setattr(Planner, "revoke", lambda self: None)


def a_small_sum_that_ends_well_on_some_workers_only(monkeypatch):
    real = commits.on_ready
    monkeypatch.setattr(commits, "on_ready", lambda *given: real(*given[:3], structs.replace(given[3], torn_at=0)))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (without_deduplication, "lacks|twice|hang"),
        (losing_a_dead_workers_lease, "never used"),
        (without_checking_the_generation, "lacks"),
        (forgetting_a_failed_round, "hang|failed on one rank"),
        (a_worker_that_goes_on_after_a_retry_without_asking, "livelock"),
        (a_worker_that_does_not_notice_replaced_weights, "history|never used|differ|without cause|updates"),
        (a_worker_that_takes_a_retry_for_a_commit, "failed on one rank|counted from|had not edited"),
        (a_worker_whose_copy_of_the_servers_is_empty, "updates|never used"),
        (a_second_update_on_the_survivors_slices, "covers a part"),
        (a_batch_that_does_not_come_again_for_its_second_update, "lack their second"),
        (a_restarted_worker_that_stays_in_the_epochs_loop, "trained on alone"),
        (a_plan_that_ends_at_the_latest_report_when_a_worker_is_lost, "differ|twice|updates|hang"),
        (a_worker_that_keeps_its_doubt_to_itself, "differ|twice|updates|hang"),
        (a_worker_that_agrees_after_the_plan_is_over, "differ|twice|updates|overrun|hang"),
        (a_small_sum_that_ends_well_on_some_workers_only, "small sum"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(Violation, match=symptom):
        for seed in range(3000):
            World(seed).run()
