"""Works out what each task asks of a Ray cluster, and whether its nodes could ever hold them all."""

from collections.abc import Mapping, Sequence

from paceline.launcher.plan import JobPlan

Resources = Mapping[str, float]


def shares(plan: JobPlan, nodes: Sequence[Resources]) -> dict[tuple[str, int], dict[str, float]]:
    """The CPUs and GPUs that each task asks for, by role and index. The evaluator asks for a worker's."""
    assert plan.ray is not None
    gpus = plan.ray.gpus_per_worker
    if gpus is None:
        gpus = float(any(node.get("GPU") for node in nodes))
    worker = {"CPU": plan.ray.cpus_per_worker} | ({"GPU": gpus} if gpus else {})
    server = {"CPU": plan.ray.cpus_per_server}
    return {(role, index): server if role == "ps" else worker for role, index in plan.tasks if role != "coordinator"}


def could_fit(wanted: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """False only if no arrangement exists: all tasks of one size, or all together, outgrow the nodes."""
    for share in {tuple(share.items()): share for share in wanted}.values():
        slots = sum(min(int(node.get(kind, 0) / share[kind] + 1e-6) for kind in share) for node in nodes)
        if slots < sum(all(other.get(kind, 0) >= share[kind] for kind in share) for other in wanted):
            return False
    return all(total(wanted, kind) <= total(nodes, kind) + 1e-6 for kind in ("CPU", "GPU"))


def total(many: Sequence[Resources], kind: str) -> float:
    """The sum of one resource, "CPU" or "GPU"."""
    return sum(one.get(kind, 0) for one in many)


def in_words(many: Sequence[Resources]) -> str:
    """The totals for a message, such as "4 CPUs and 1 GPUs"."""
    return f"{total(many, 'CPU'):g} CPUs and {total(many, 'GPU'):g} GPUs"
