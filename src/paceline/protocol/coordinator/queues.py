"""Groups waiting workers that would get the same answer, so that an event need look at only one of each."""

from collections.abc import Iterable

from msgspec import Struct, msgpack

_encode = msgpack.Encoder().encode


class Queues(Struct):
    """There are as few queues as ways to wait, however many workers there are. A queue's first is its head."""

    kinds: dict[str, bytes] = {}
    queues: dict[bytes, dict[str, None]] = {}

    def put(self, worker: str, *traits: object) -> None:
        """`traits` are all that the worker's answer depends on. Put it again when one changes."""
        kind = _encode(traits)
        if self.kinds.get(worker) != kind:
            self.drop(worker)
            self.kinds[worker] = kind
            self.queues.setdefault(kind, {})[worker] = None

    def drop(self, worker: str) -> None:
        """Takes `worker` out of its queue, if it is in one."""
        if (kind := self.kinds.pop(worker, None)) is not None:
            del self.queues[kind][worker]
            if not self.queues[kind]:
                del self.queues[kind]

    def heads(self) -> list[str]:
        """The first worker of each queue."""
        return [next(iter(queue)) for queue in self.queues.values()]

    def head_of(self, worker: str | None) -> str | None:
        """The first of the queue that `worker` is in; None if it is in none."""
        return next(iter(self.queues[self.kinds[worker]])) if worker in self.kinds else None

    def everyone(self, heads: Iterable[str]) -> list[str]:
        """All workers in the queues of these heads."""
        return [worker for head in heads for worker in self.queues[self.kinds[head]]]
