"""Decides whose weights are right when replicas differ, and has the others' replaced."""

from typing import NamedTuple

from paceline.protocol import messages as m
from paceline.protocol.coordinator import recovery, replica_groups
from paceline.protocol.coordinator.guard_state import Comparison
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers

_IN_A_ROW = 3
"""After so many differences that each came soon after the last, the job looks into only one for each rotation."""


class Camp(NamedTuple):
    """Workers that agree on a tensor, by seniority."""

    blocks: tuple[int, ...]
    workers: list[str]


Differences = dict[tuple[str, str], list[Camp]]
"""By the set of workers that hold a tensor, and its name. The first camp has the most senior of them."""


def find(hashes: dict[str, m.WeightHashes]) -> Differences:
    """The tensors on which these workers, in the order of seniority, do not all agree."""
    camps: dict[tuple[str, str], dict[tuple[int, ...], list[str]]] = {}
    for worker, own in hashes.items():
        for holders, tensors in own.hashes.items():
            for name, blocks in tensors.items():
                camps.setdefault((holders, name), {}).setdefault(tuple(blocks), []).append(worker)
    return {key: [Camp(*camp) for camp in some.items()] for key, some in camps.items() if len(some) > 1}


def is_tolerated(run: Run) -> bool:
    """Devices that round differently part again at once. Repairing them at every step would stop the training."""
    guards = run.guards
    is_soon = 0 <= run.progress.step - guards.last_difference < m.ROTATION_STEPS
    return is_soon and guards.differences_in_a_row >= _IN_A_ROW


def resolve(run: Run, servers: Servers, comparison: Comparison, differences: Differences) -> list[str]:
    """Names the difference and begins its repair. Gives the workers whose weights are void."""
    is_isolated = _is_isolated(differences)
    if not (comparison.is_aligned or is_isolated):  # Some scripts may have run an edit that others have yet to.
        return []
    guards, names = run.guards, list(dict.fromkeys(name for _, name in differences))
    is_soon = abs(run.progress.step - guards.last_difference) <= 2 * m.ROTATION_STEPS
    guards.last_difference, guards.differences_in_a_row = run.progress.step, is_soon * guards.differences_in_a_row + 1
    more = f" and {len(names) - 1} more" * (len(names) > 1)
    finding = f"After step {run.progress.step}, the replicas differ in {names[0]}{more}"
    advice = (
        " They keep parting, so the devices round differently, or the script edits the weights in another way on each."
        f" From now on they are repaired every {m.ROTATION_STEPS} steps at most, and before checkpoints."
    ) * (guards.differences_in_a_row == _IN_A_ROW)

    # A script may load or calibrate weights on its chief alone before it saves. One process would keep those too.
    is_edit = not (is_isolated or comparison.is_at_gradients) and _is_outside_a_loop(run, comparison)
    right = {key: None if is_edit else _right_camp(comparison, camps, len(names)) for key, camps in differences.items()}
    is_decided = all(right.values())
    odd = [
        w for key, camps in differences.items() for c in camps if c is not (right[key] or camps[0]) for w in c.workers
    ]
    odd = list(dict.fromkeys(odd))
    everyone = list(dict.fromkeys(w for camps in differences.values() for camp in camps for w in camp.workers))
    may_go_back = len(names) == 1 and not is_edit and bool(run.spec.directory) and names[0] not in guards.went_back_for
    lacks_source = run.spec.mode.is_sharded and not replica_groups.can_replace(run, odd)
    if is_decided:
        finding += f": {run.names_and_hosts(odd)} had other values than the rest."
    elif is_edit:
        finding += ", as if the script had edited the weights on some workers only."
    else:
        finding += f", between {run.names_and_hosts(everyone)}, and nothing shows which are right."
    culprit = odd[0] if is_decided and len(odd) == 1 else None

    if run.spec.mode.servers:
        void = odd if is_decided else everyone
        run.alert("replica", culprit, f"{finding} The servers' weights replace them.{advice}")
        guards.must_pull |= dict.fromkeys(void)
        _replace_state(run, odd)
        return void
    if may_go_back and (lacks_source or not is_decided):
        run.alert("replica", culprit, f"{finding} The job goes back to its last checkpoint, or to its start.")
        guards.went_back_for[names[0]] = None
        replica_groups.restart(run, finding) if run.spec.mode.is_sharded else recovery.forget_state(run, servers)
        return list(comparison.hashes)
    if lacks_source:
        _give_up(run, culprit, finding)
        return []
    remedy = "They get the others' state." if is_decided else "The chief's side is kept, and the others get its state."
    run.alert("replica", culprit, f"{finding} {remedy}{advice}")
    _replace_state(run, odd)
    return odd


def _replace_state(run: Run, workers: list[str]) -> None:
    """Their scripts' state goes too, since it may have been computed from the wrong weights, as an EMA is."""
    for worker in workers:
        run.set_behind(worker, "script" if run.spec.mode.is_sharded or run.spec.mode.servers else "model")
    if run.spec.mode.is_sharded:
        replica_groups.replace_pieces(run, workers)


def _is_isolated(differences: Differences) -> bool:
    """One block of one tensor differs, as after a flipped bit and unlike after most edits."""
    (camps, *others) = differences.values()
    columns = [set(column) for column in zip(*(camp.blocks for camp in camps), strict=False)]
    return not others and sum(len(values) > 1 for values in columns) == 1 < len(columns)


def _is_outside_a_loop(run: Run, comparison: Comparison) -> bool:
    return all(run.workers.members[worker].point.after for worker in comparison.hashes)


def _right_camp(comparison: Comparison, camps: list[Camp], tensors: int) -> Camp | None:
    """The majority. Failing that, the only one with no suspect gradient, and no change since the latest update."""
    largest, second = sorted(camps, key=lambda camp: -len(camp.workers))[:2]
    if len(largest.workers) > len(second.workers):
        return largest
    marked = {w for w, own in comparison.hashes.items() if own.has_changed and tensors == 1} or {*comparison.suspects}
    clean = [camp for camp in camps if marked.isdisjoint(camp.workers)]
    return clean[0] if len(clean) == 1 else None


def _give_up(run: Run, culprit: str | None, finding: str) -> None:
    text = (
        f"{finding} No other replica group has those pieces, so they stay different. If the script edits the weights, "
        "make the same edit on every worker; otherwise check the hosts."
    )
    run.alert("replica", culprit, text)
    run.guards.differences_in_a_row = max(run.guards.differences_in_a_row, _IN_A_ROW)
