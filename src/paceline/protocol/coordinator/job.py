"""The coordinator's state for a whole job: its tasks, its sessions, and the replies that are due."""

from msgspec import Struct

from paceline.protocol import messages as m
from paceline.protocol.coordinator import requests
from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.servers import Servers
from paceline.protocol.coordinator.tasks import Departure, TaskRecord
from paceline.protocol.program import ScriptCode


class Job(Struct):
    """`Machine` changes it by events, with the functions of `opening` and `departures`."""

    tasks: dict[str, TaskRecord] = {}
    names: dict[tuple[m.Role, int], str] = {}
    """Of `tasks`, by role and index."""
    departed: dict[str, Departure] = {}
    """The latest, up to a few more than the job lists: for `status`, and so that a late Hello is not let in."""
    first: m.Hello | None = None
    servers: Servers | None = None
    expected: dict[int, None] = {}
    """Listed workers that the next session waits for."""
    runs: dict[int, Run] = {}
    """By the order in which a script opens its sessions."""
    opening: dict[int, dict[str, tuple[m.Open, m.PlanReport | None]]] = {}
    """By session, the workers that want it while others are still in an earlier one."""
    absent: list[int] = []
    replies: list[tuple[str, m.Reply]] = []
    alerts: list[m.Alert] = []
    """Those of the latest event."""
    scripts: list[ScriptCode] = []
    """Each different one that a worker has been let in with."""

    @property
    def latest(self) -> Run | None:
        """The newest session, live or not."""
        return next(reversed(self.runs.values()), None)

    @property
    def run(self) -> Run | None:
        """The session in progress."""
        run = self.latest
        return run if run and run.live else None

    def run_of(self, name: str) -> Run | None:
        """The session of which a task is a member."""
        task = self.tasks.get(name)
        return None if task is None or task.session is None else self.runs[task.session]

    def flush(self, run: Run) -> None:
        """Turns a session's answers into replies, each with its worker's view."""
        assert self.servers is not None
        if not run.answers:
            return
        answers, run.answers = run.answers, []
        views = requests.ViewBuilder(run, self.servers)
        for name, answer in answers:
            if name not in run.workers.members:
                continue
            if isinstance(answer, m.Decision) and answer.reason is None:
                task = self.tasks[name]
                task.steps += 1
                task.examples, task.offered = task.examples + task.offered, 0
            run.workers.members[name].step = answer.step if isinstance(answer, m.End) else run.progress.step
            run.workers.members[name].told_to_stop |= run.stopped
            self.reply(name, answer, views.view(name))

    def reply(self, name: str, answer: m.Answer, view: m.View | None = None) -> None:
        """Answers the latest request of a task, and keeps the answer in case that is sent again."""
        task = self.tasks[name]
        if view is None and task.hello.role == "ps" and isinstance(answer, m.Ok) and self.servers:
            view = m.View(index=self.servers.index, shard_map=self.servers.shard_map)
        task.reply = m.Reply(task.number, answer, view)
        self.replies.append((name, task.reply))
