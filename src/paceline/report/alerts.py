"""Says what the guards have found in a run, in one sentence for each kind of alert."""

from paceline.coordinator.history import AlertTotal, History
from paceline.report.formatting import counted

_FINDINGS = {
    "replica": "A replica's weights differed from the others'",
    "wrong": "A gradient was computed wrongly",
    "evicted": "A worker was evicted for its wrong results",
    "script": "A worker had another script or model",
    "poison": "Some examples failed wherever they ran",
    "stalled": "A worker reached the stall limit",
    "stuck": "A worker held a step up",
    "unchecked": "A suspect gradient could not be checked",
    "data": "A suspect gradient came from its data",
    "spike": "An update was skipped as a spike",
}
"""The gravest first."""
_NAMED = 4


def findings(history: History) -> list[str]:
    """From the totals, so they also cover the alerts that are no longer listed."""
    by_kind: dict[str, list[AlertTotal]] = {kind: [] for kind in _FINDINGS}
    for total in history.alert_totals:
        by_kind.setdefault(total.kind, []).append(total)
    return [_sentence(kind, totals) for kind, totals in by_kind.items() if totals]


def _sentence(kind: str, totals: list[AlertTotal]) -> str:
    count = sum(total.count for total in totals)
    blamed = sorted((total for total in totals if total.who), key=lambda total: -total.count)
    names = [total.who + f" ({total.count:,})" * (len(totals) > 1) for total in blamed[:_NAMED]]
    rest = f" and {len(blamed) - _NAMED:,} more" * (len(blamed) > _NAMED)
    about = f", about {', '.join(names)}{rest}" * bool(names)
    return f"{_FINDINGS.get(kind, kind)}: {counted(count, 'alert')}{about}."
