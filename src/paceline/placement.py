"""What `Session.placement` reports: where a job's workers run, and where its parameters live."""

from collections import Counter
from dataclasses import dataclass

from paceline.protocol.coordinator.status import Status


@dataclass(frozen=True)
class WorkerPlacement:
    """One worker in a `Placement`: where it runs, and how much it has done."""

    index: int
    host: str
    device: str
    state: str
    steps: int
    examples: int
    """The examples in applied updates. Those of direct `update` calls are not known, and not counted."""
    bytes_sent: int
    bytes_uncompressed: int
    """What `bytes_sent` would have been without compression."""


@dataclass(frozen=True)
class Placement:
    """A job's workers, and the location of each parameter, for the user to read.

    Counts are for this session, since each worker last joined it.
    """

    strategy: str
    workers: list[WorkerPlacement]
    parameters: dict[str, list[str]]
    """The locations of each parameter, in words."""
    layout: str = ""
    """Under Hybrid, a drawing of which worker has which part."""

    @classmethod
    def of(cls, status: Status, parameters: dict[str, list[str]], layout: str = "") -> "Placement":
        """Takes the strategy and the workers from the coordinator's status."""
        workers = [
            WorkerPlacement(t.index, t.host, t.device, t.state, t.steps, t.examples, t.bytes_sent, t.bytes_uncompressed)
            for t in status.tasks
            if t.role == "worker"
        ]
        return cls(status.strategy, workers, parameters, layout)

    def summary(self) -> str:
        """One line, with how many workers each device has and how many parameters each location has."""
        devices = Counter(
            f"{worker.host} {worker.device}" for worker in self.workers if worker.state not in ("lost", "left")
        )
        locations = Counter(one.partition(" (rows")[0] for some in self.parameters.values() for one in some)
        workers = ", ".join(f"{count} on {device}" for device, count in devices.most_common(8))
        more = f" and {len(devices) - 8} more devices" if len(devices) > 8 else ""
        tensors = ", ".join(f"{count} on {location}" for location, count in sorted(locations.items()))
        return f"strategy {self.strategy}; workers: {workers}{more}; parameters: {tensors or 'none'}"

    def __str__(self) -> str:
        lines = [f"strategy {self.strategy}", *self.layout.splitlines()]
        lines += [
            f"worker {w.index}  {w.host} {w.device}  {w.state}  {w.steps:,} steps  "
            f"{w.examples:,} examples  {w.bytes_sent:,} bytes sent"
            + f" ({w.bytes_uncompressed:,} before compression)"
            * (w.bytes_uncompressed != w.bytes_sent)
            for w in self.workers
        ]
        width = max(map(len, self.parameters), default=0)
        return "\n".join(lines + [f"{name:<{width}}  {', '.join(where)}" for name, where in self.parameters.items()])
