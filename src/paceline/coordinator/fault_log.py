"""Keeps a job's faults and alerts: the latest of each, and totals that nothing is dropped from."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from paceline.protocol.coordinator.status import Fault, FaultTotal

_log = logging.getLogger("paceline")
MAX_FAULTS = 100
MAX_ALERTS = 100
MAX_ALERT_TEXT = 2000
_LOGGED_AT_ONCE = 20
"""Of one kind and worker. After those, one is logged every `_QUIET_SECONDS`."""
_QUIET_SECONDS = 600.0
_COMPACT_AFTER = 256 << 10


class _StoredFaults(msgspec.Struct):
    """The file's first line. Each further one is a later `Fault`."""

    listed: list[Fault]
    totals: list[FaultTotal]


class FaultLog:
    """The core adds to it, and reads it for the status. Alerts have their own room, so they push no fault out."""

    def __init__(self) -> None:
        self._faults: list[Fault] = []
        self._alerts: list[Fault] = []
        self._counts: Counter[tuple[str, str, int]] = Counter()
        self._logged_at: dict[tuple[str, int], float] = {}
        self.news = 0
        """Rises with each fault, and each alert that is logged."""
        self._path: Path | None = None
        self._room = 0
        """Bytes that may be appended to the file before it is written anew."""

    @property
    def listed(self) -> list[Fault]:
        """The faults and alerts that are kept, oldest first."""
        return sorted(self._faults + self._alerts, key=lambda fault: fault.time)

    @property
    def totals(self) -> list[FaultTotal]:
        """Of all that were ever added."""
        return [FaultTotal(*key, count) for key, count in sorted(self._counts.items())]

    def keep_in(self, path: Path) -> None:
        """Takes over what an earlier coordinator has left at `path`, and adds to that file from now on."""
        self._path = path
        with suppress(OSError, ValueError):  # A kill may have cut the last line short.
            first, *later = path.read_bytes().splitlines()
            stored = msgspec.json.decode(first, type=_StoredFaults)
            self._faults = [fault for fault in stored.listed if not fault.is_alert]
            self._alerts = [fault for fault in stored.listed if fault.is_alert]
            self._counts.update({(total.kind, total.role, total.index): total.count for total in stored.totals})
            for line in later:
                self._keep(msgspec.json.decode(line, type=Fault))

    def add(self, fault: Fault) -> None:
        """Numbers and keeps it. An alert is also cut to its bound, and logged unless it is part of a flood."""
        if fault.is_alert and len(fault.what) > MAX_ALERT_TEXT:
            fault.what = fault.what[: MAX_ALERT_TEXT - 3] + "..."
        self._keep(fault)
        self._store(fault)
        self.news += self._announce(fault) if fault.is_alert else 1

    def _keep(self, fault: Fault) -> None:
        key = (fault.kind, fault.role, fault.index)
        fault.number = self._counts[key] = self._counts[key] + 1
        if not fault.is_alert:
            self._faults = [*self._faults, fault][-MAX_FAULTS:]
            return
        self._alerts.append(fault)
        if len(self._alerts) > MAX_ALERTS:
            del self._alerts[least_missed([(alert.kind, alert.who) for alert in self._alerts])]

    def _announce(self, alert: Fault) -> bool:
        now, key = time.monotonic(), (alert.kind, alert.index)
        if alert.number > _LOGGED_AT_ONCE and now - self._logged_at.get(key, -math.inf) < _QUIET_SECONDS:
            return False
        self._logged_at[key] = now
        text = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in alert.what)
        if alert.number >= _LOGGED_AT_ONCE:
            text += (
                f" That makes {alert.number:,} such alerts. One is logged every {_QUIET_SECONDS / 60:g} minutes, "
                "and `paceline status` counts them all."
            )
        _log.warning("%s", text)
        return True

    def _store(self, fault: Fault) -> None:
        if self._path is None:
            return
        line = msgspec.json.encode(fault) + b"\n"
        room, self._room = self._room - len(line), 0  # After a failure the file is written anew.
        with suppress(OSError):  # The event log says so if the folder is full.
            if room >= 0:
                with self._path.open("ab") as file:
                    file.write(line)
            else:
                draft = self._path.with_suffix(".draft")
                size = draft.write_bytes(msgspec.json.encode(_StoredFaults(self.listed, self.totals)) + b"\n")
                draft.replace(self._path)
                room = _COMPACT_AFTER + size
            self._room = room


def least_missed(alerts: Sequence[tuple[str, str]]) -> int:
    """Which to drop of some alerts, given oldest first by kind and worker.

    It is of the commonest kind and that kind's commonest worker, whose first and latest alerts go last.
    """
    ((kind, _),) = Counter(kind for kind, _ in alerts).most_common(1)
    ((commonest, _),) = Counter(alert for alert in alerts if alert[0] == kind).most_common(1)
    places = [at for at, alert in enumerate(alerts) if alert == commonest]
    return places[1] if len(places) > 2 else places[0]
