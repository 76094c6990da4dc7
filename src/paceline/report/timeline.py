"""The section that shows a run against the clock, with its faults, alerts and recoveries."""

from xml.etree.ElementTree import Element

from msgspec import structs

from paceline.coordinator.history import Event, History
from paceline.report.chart import Axis, Line, axis_of_counts, axis_of_time, chart
from paceline.report.facts import Facts
from paceline.report.formatting import counted, date, duration
from paceline.report.markup import folded, legend, section, table, tag

_COLOURS = {
    "fault": "bad",
    "failure": "bad",
    "rollback": "second",
    "recovery": "good",
    "join": "good",
    "alert": "fourth",
}
_LEGEND = {"bad": "fault", "second": "back to a checkpoint", "good": "recovery or join", "fourth": "alert"}
_UNFOLDED = 15


def timeline(facts: Facts) -> Element:
    """A chart of steps against time and a table of events; without a history, the faults in the status."""
    history = facts.history
    title = "Faults and recoveries"
    if not history.events:
        faults = facts.status.faults if facts.status else []
        rows = [
            (date(f.time), f"{f.step:,}", _alert(f.kind, f.what) if f.is_alert else _fault(f.who, f.what))
            for f in faults
        ]
        listed = table(("When", "Step", "What happened"), rows, [1]) if rows else tag("p", "No fault is on record.")
        return section(title, "", listed)
    count = sum(event.kind == "fault" for event in history.events)
    note = f"{counted(count, 'fault')}." if count else "No faults."
    if abandoned := sum(event.steps for event in history.events):
        note += f" Abandoned: {counted(abandoned, 'step')}, which the charts by step leave out."
    if unrecorded := history.step - sum(interval.steps for interval in history.intervals):
        note += f" Taken but not recorded: {counted(max(unrecorded, 0), 'step')}."
    if history.omitted_events:
        note += f" No longer listed: {counted(history.omitted_events, 'older event')}."
    if alerts := sum(total.count for total in history.alert_totals):
        share = f", of which {len(history.alerts)} are listed" * (alerts > len(history.alerts))
        note += f" {counted(alerts, 'alert')}{share}."
    events = history.events + [structs.replace(a, kind="alert", text=_alert(a.kind, a.text)) for a in history.alerts]
    if history.alerts:
        events.sort(key=lambda event: event.at)
    listed = table(("After", "Step", "What happened"), map(_row, events), [0, 1])
    is_short = len(events) <= _UNFOLDED
    return section(title, note, _drawing(history, events), folded(counted(len(events), "event"), listed, is_short))


def _drawing(history: History, events: list[Event]) -> Element | None:
    if not history.intervals:
        return None
    x = axis_of_time(max(history.at, history.intervals[-1].ended))
    points = [point for i in history.intervals for point in ((i.began, i.start), (i.ended, i.stop))]
    lines = [Line("", "first", list(dict.fromkeys(points)))]
    since = 0.0
    for event in history.events:
        if event.kind == "rollback":
            began = max([since, *(i.ended for i in history.intervals if i.stop <= event.step and i.ended <= event.at)])
            ended = min(began + event.seconds, event.at)
            since = event.at
            lines.append(Line("", "muted.dashed", [(began, event.step), (ended, event.step + event.steps)]))
    y = axis_of_counts(max(step for line in lines for _, step in line.points))
    marked = [event for event in events if event.kind in _COLOURS]
    figure = chart("steps taken", "", lines, x, y, "running time", *(_mark(event, x) for event in marked))
    used = {_COLOURS[event.kind] for event in marked}
    entries = [(colour, name) for colour, name in _LEGEND.items() if colour in used]
    entries += [("band", "training held up")] * any(event.kind == "recovery" for event in marked)
    entries += [("muted", "abandoned steps")] * (len(lines) > 1)
    if entries:
        figure.append(legend(entries))
    return figure


def _mark(event: Event, x: Axis) -> Element:
    """Each colour has its own row of dots, as a recovery may follow its fault at once."""
    position = x.position(event.at)
    colour = _COLOURS[event.kind]
    began = x.position(event.at - event.seconds)
    height = 11 * list(_LEGEND).index(colour)
    band = tag("rect.band", x=f"{began}%", width=f"{position - began:.2f}%", y=0, height="100%")
    return tag(
        "g",
        tag("title", f"Step {event.step:,}: {_description(event)}"),
        band if event.kind == "recovery" else None,
        tag(f"line.mark.{colour}", x1=f"{position}%", x2=f"{position}%", y1=height, y2="100%"),
        tag(f"circle.{colour}", cx=f"{position}%", cy=height, r=4.5),
    )


def _row(event: Event) -> tuple[Element, str, Element]:
    description = tag("span.event", tag(f"i.{_COLOURS.get(event.kind, 'muted')}"), tag("span", _description(event)))
    return (
        tag("span", duration(event.at) if event.at >= 1 else f"{event.at:.2f} s", title=date(event.time)),
        f"{event.step:,}",
        description,
    )


def _description(event: Event) -> str:
    who = _subject(event.who)
    return {
        "start": f"Training began, under {event.text}.",
        "resume": f"Training resumed, under {event.text}.",
        "join": f"{who} joined, on {event.text}.",
        "leave": f"{who} left.",
        "fault": _fault(event.who, event.text),
        "rollback": f"The job went back to step {event.step:,}, and abandoned {counted(event.steps, 'step')}.",
        "recovery": f"Training went on, after a pause of {duration(event.seconds)}.",
        "failure": f"The job failed: {event.text}",
        "alert": event.text,
        "finish": "The session finished.",
    }.get(event.kind, f"{event.kind} {event.who} {event.text}")


def _alert(kind: str, text: str) -> str:
    return f"Alert ({kind}): {text}"


def _fault(who: str, what: str) -> str:
    return f"{_subject(who)}: {what}."


def _subject(who: str) -> str:
    return f"The server {who}" if who.startswith("ps ") else who.capitalize()
