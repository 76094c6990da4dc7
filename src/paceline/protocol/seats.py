"""A seated worker's dealings with its session: where each request goes, and the view that comes back."""

from paceline.protocol import ahead, boundaries, commits, eras, leases, memory, work
from paceline.protocol import messages as m
from paceline.protocol.run import Run
from paceline.protocol.servers import Servers

_BESIDE_WORK = (m.Work, m.Freeze, m.Stop, m.HookState, m.Epochs, m.Muster)


def on_request(run: Run, servers: Servers, name: str, body: m.Body) -> None:
    # A new request replaces one that its sender has stopped waiting for.
    if run.unpark(name) and name in run.members:
        run.running[name] = None
    if (run.tasks or run.flows or run.working) and not isinstance(body, _BESIDE_WORK):
        work.release(run, name)
    if run.failure:
        run.answer(name, run.failure)
        return
    match body:
        case m.Ready() if run.closed:
            run.answer(name, m.Decision("stale"))
        case m.Ready():
            move(run, name, body.place)
            commits.on_ready(run, servers, name, body)
        case m.Pool():
            commits.on_pool(run, name, body)
        case m.Muster() if run.closed:
            run.answer(name, run.closed)
        case m.Muster():
            run.mustering[name] = body
        case m.Vote():
            commits.on_vote(run, name, body)
        case m.Next():
            move(run, name, body.place)
            boundaries.on_next(run, name, body)
        case m.Restored():
            eras.on_restored(run, name, body)
        case m.Work():
            work.on_work(run, name, body)
        case m.Freeze():
            available = run.live and run.founded and run.behind.get(name) != "model"
            if available and run.terms.mode.servers and body.unless_step != run.progress.step:
                servers.snapshot(name, body.optimizer)
            run.answer(name, m.Frozen(memory.news_since(run, body.told) if available else None))
        case m.FreezeSoon():
            if run.live and run.founded and run.terms.mode.servers:
                servers.append(m.SnapshotSoon(servers.sources))
            run.answer(name, m.Ok())
        case m.Resume():
            calls = run.progress.calls
            run.answer(name, m.Resumed(len(calls) - bool(calls and calls[-1].signature == body.signature)))
        case m.HookState():
            run.hook_state = run.hook_state if body.state is None else body.state
            run.answer(name, m.HookState(run.hook_state if body.state is None else None))
        case m.Epochs():
            loops = run.progress.loops
            loops[body.number] = max(body.loop, loops.get(body.number, body.loop))
            run.answer(name, m.Looped(loops[body.number]))
        case m.Stop():
            run.stop_at = body.at_step if run.stop_at is None else min(run.stop_at, body.at_step)
            commits.screen_all(run, servers)
            run.answer(name, m.Ok())
        case m.Withdraw():
            commits.on_withdraw(run, servers, name)
            run.answer(name, m.Ok())
        case m.Finish():
            run.closed = m.Closed(body.where, run.seats[name].index)
            for worker in [name, *run.parked]:
                request = run.parked.get(worker)
                if request is None:
                    run.answer(worker, run.closed)
                else:
                    boundaries.on_next(run, worker, request)
        case m.Fail():
            run.fail(body.error, body.text)
            run.answer(name, m.Ok())
        case _:
            run.answer(name, m.Refused("UsageError", f"A worker cannot send {type(body).__name__}."))


def move(run: Run, name: str, place: m.Place) -> None:
    seat = run.seats[name]
    if place != seat.place:
        seat.place = place
        if run.round is None or name not in run.round.parts:
            leases.release(run, name)


class Viewer:
    """Makes the views for one event's answers. What they have in common is worked out once."""

    def __init__(self, run: Run, servers: Servers) -> None:
        self._run, self._servers = run, servers
        self._lead = run.lead if run.live else None
        self._guess = ahead.guess(run)
        self._boundaries: dict[m.Place, bool] = {}
        self._news: dict[tuple[int, int, int], m.News] = {}

    def view(self, name: str) -> m.View:
        run, servers, lead = self._run, self._servers, name == self._lead
        progress, seat, current = run.progress, run.seats[name], run.is_current(name)
        return m.View(
            progress.step,
            progress.updates,
            progress.examples,
            progress.loss_scale if run.terms.scales_loss else 1.0,
            run.history,
            stop=run.stopped or run.closed is not None,
            current=current,
            chief=run.closed.chief == seat.index if run.closed else name == run.chief,
            lead=lead,
            attention=not current or seat.overtaken_at == seat.place or self._needs_boundary(seat.place),
            save=lead and not run.stopped and any(server and server.draining for server in servers.slots),
            index=servers.index,
            roster=servers.roster if run.terms.mode.servers else None,
            stop_at=run.stop_at,
            tally=progress.calls[seat.place.call - 1].tally if 0 < seat.place.call <= len(progress.calls) else [],
            news=memory.news_for(run, seat, self._news),
            guess=self._guess,
        )

    def _needs_boundary(self, place: m.Place) -> bool:
        if place not in self._boundaries:
            self._boundaries[place] = self._run.needs_boundary(place)
        return self._boundaries[place]
