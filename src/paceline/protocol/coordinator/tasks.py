"""What the coordinator keeps about each task, and which tasks it lets in."""

from msgspec import Struct

from paceline.protocol import messages as m

MAX_TASKS = 65536


class TaskRecord(Struct):
    """One incarnation of a task: its latest request and reply, and its counts for `Status`."""

    hello: m.Hello
    number: int = 0
    reply: m.Reply | None = None
    """To request `number`, so that a repeat of it gets the same answer and has no effect."""
    session: int | None = None
    steps: int = 0
    examples: int = 0
    offered: int = 0
    """The examples behind the gradient that is being decided."""
    sent: int = 0
    unpacked: int = 0
    device: str = "cpu"


class Departure(Struct):
    """A task that has left or was lost, with why and at which step."""

    task: TaskRecord
    why: str
    step: int


def objection(hello: m.Hello, first: m.Hello, spec: m.SessionSpec | None) -> str | None:
    """Why a task does not fit the job that `first` described, or the session that is open, if it does not."""
    who = f"{hello.role} {hello.index}"
    if hello.version != m.VERSION:
        return (
            f"{who} speaks protocol {hello.version} and the coordinator {m.VERSION}. "
            "Install one version of Paceline everywhere."
        )
    if not (0 <= hello.workers <= MAX_TASKS and 0 <= hello.servers <= MAX_TASKS and hello.copies >= 1):
        return f"{who} expects {hello.workers} workers and {hello.servers} servers. Use at most {MAX_TASKS} of each."
    if (hello.servers, hello.copies) != (first.servers, first.copies):
        return (
            f"{who} expects {hello.servers} servers and {hello.copies} copies, but this job has "
            f"{first.servers} and {first.copies}. Describe the same cluster to every task."
        )
    if hello.copies > hello.servers > 0:
        return f"{hello.copies} copies need as many servers, and there are {hello.servers}. Add servers."
    if hello.index < 0 or (hello.role == "ps" and not hello.servers):
        return f"There is no {who} in this job. Use an index that the cluster lists."
    is_added = hello.role == "ps" and hello.index >= hello.servers
    if is_added and spec and spec.optimizers and not spec.mode.takes_servers:
        return (
            f"{who} cannot be added to this job's {hello.servers}. That takes a Session with a `directory`, under sync "
            "or async without lossy compression. An optimizer of your own needs --import, and two servers from the "
            "start. Start the job again with more servers."
        )
    return None
