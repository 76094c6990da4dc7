"""Takes from TensorBoard's files the scores that a history lacks.

Those are an evaluator's and other readers', which may not write the history, and those of a run without one.
"""

from typing import Any

from paceline.coordinator.history import MAX_SERIES, History
from paceline.storage.event_files import events_in
from paceline.storage.folder import Folder, attempt

_MAX_FILE = 64 << 20
_NOT_METRICS = ("learning_rate", "steps_per_second", "examples_per_second")


def add_summaries(history: History, directory: Folder) -> None:
    """Adds the scores under `summaries/` to `history`, without those of steps that were rolled back."""
    folder = directory / "summaries"
    rollbacks = [event for event in history.events if event.kind == "rollback"]
    with attempt(f"read the summaries in {folder.url}", "The page does without them."):
        for run in sorted(folder.entries())[:MAX_SERIES]:
            if run == "eval" or run.startswith("eval_"):
                evaluation = run.removeprefix("eval_")
            elif run == "train" and not history.intervals:
                evaluation = None
            else:
                continue
            for event in _surviving(folder / run):
                if not any(event.step > back.step and event.wall_time < back.time for back in rollbacks):
                    for point in event.summary.value:
                        if point.HasField("simple_value") and not point.tag.startswith(_NOT_METRICS):
                            history.add_point(evaluation, point.tag, event.step, point.simple_value)


def _surviving(folder: Folder) -> list[Any]:
    """As TensorBoard reads them: a START drops every point from its step on."""
    kept: list[Any] = []
    for name in sorted(name for name in folder.entries() if name.startswith("events.out.tfevents.")):
        for event in events_in(folder.read(name, _MAX_FILE) or b""):
            if event.session_log.status == event.session_log.START:
                while kept and kept[-1].step >= event.step:
                    kept.pop()
            elif event.HasField("summary") and event.step >= 0:
                kept.append(event)
    return kept
