"""Puts the page together. It has no script and fetches nothing, and its own policy forbids both."""

import time
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from paceline.report import curves, workers
from paceline.report.facts import Facts
from paceline.report.formatting import counted, date, duration, rate, size
from paceline.report.markup import folded, section, table, tag
from paceline.report.timeline import timeline
from paceline.report.verdict import Verdict

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STATES = {
    "starting": ("first", "starting"),
    "training": ("first", "still running"),
    "finished": ("good", "finished"),
    "failed": ("bad", "failed"),
    "stopped": ("second", "stopped before its end"),
}
_UNFOLDED = 6


def name_of(facts: Facts) -> str:
    """The run's name: the last part of its directory."""
    return facts.directory.rpartition("/")[2]


def render(facts: Facts, verdict: Verdict) -> str:
    """The whole page, as HTML."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name_of(facts)}: Paceline report"),
        tag("style", files("paceline.report").joinpath("style.css").read_text()),
    )
    history = facts.history
    main = tag(
        "main",
        _header(facts),
        *(tag("p.notice", notice) for notice in _notices(facts)),
        _verdict(verdict),
        _figures(facts),
        curves.learning(history),
        curves.throughput(history),
        workers.times(history, verdict.slow),
        timeline(facts),
        curves.staleness(history),
        workers.placement(facts),
        _checkpoints(facts),
        tag("footer", f"Written by paceline report on {date(time.time())}."),
    )
    return f"<!doctype html>\n{tostring(tag('html', head, tag('body', main), lang='en'), 'unicode', method='html')}\n"


def _header(facts: Facts) -> Element:
    colour, state = _STATES[facts.status.state] if facts.status else ("muted", "state unknown")
    return tag(
        "header",
        tag("h1", name_of(facts)),
        tag("p", tag("span.state", tag(f"i.{colour}"), state), tag("code", facts.directory)),
    )


def _notices(facts: Facts) -> list[str]:
    status = facts.status
    notices = list(facts.notices)
    if status and status.failure:
        notices.append(f"The job failed: {status.failure}")
    if status and status.state in ("starting", "training") and facts.history.time:
        notices.append(f"The charts reach to {date(facts.history.time)}. Run the command again for newer ones.")
    return notices


def _verdict(verdict: Verdict) -> Element:
    return tag(
        "section.verdict",
        tag("p.sentence", verdict.sentence),
        tag("p", verdict.advice) if verdict.advice else None,
        *(tag("p.note", sentence) for sentence in verdict.also),
        *(tag("p.notice", sentence) for sentence in verdict.alerts),
    )


def _figures(facts: Facts) -> Element:
    history, status = facts.history, facts.status
    figures = {"steps": f"{facts.step:,}"}
    if history.at:
        figures["running time"] = duration(history.at)
    if (seconds := sum(interval.seconds for interval in history.intervals)) >= 1e-9:
        unit = "examples" if any(interval.examples for interval in history.intervals) else "steps"
        figures[f"{unit} a second"] = rate(sum(getattr(interval, unit) for interval in history.intervals) / seconds)
    roles = [task.role for task in status.tasks] if status else []
    if roles:
        figures["workers" + " + servers" * ("ps" in roles)] = " + ".join(
            f"{roles.count(role):,}" for role in ("worker", "ps") if role in roles
        )
    if strategy := history.strategy or (status.strategy if status else ""):
        figures["strategy"] = "alone" if len(roles) == 1 and history.listed <= 1 else strategy.partition(":")[0]
    listed = sum(not fault.is_alert for fault in status.faults) if status else 0
    faults = sum(event.kind == "fault" for event in history.events) or listed
    figures["faults"] = f"{faults:,}{'+' if faults and history.omitted_events else ''}"
    if alerts := sum(total.count for total in history.alert_totals):
        figures["alerts"] = f"{alerts:,}"
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _checkpoints(facts: Facts) -> Element | None:
    rows = [
        (f"{saved.step:,}", size(sum(file.size for file in saved.files.values())), date(saved.time))
        for saved in facts.checkpoints
    ]
    listed = folded(
        counted(len(rows), "checkpoint"), table(("Step", "Size", "Written"), rows, [0, 1]), len(rows) <= _UNFOLDED
    )
    return section("Checkpoints", "Those that are kept, newest first.", listed) if rows else None
