"""Gathers what a run's directory says about it. Whatever cannot be read becomes a notice on the page."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from paceline.coordinator.history import History, read_history
from paceline.coordinator.record import read_status
from paceline.errors import CheckpointError
from paceline.protocol.coordinator.status import Status
from paceline.report.summaries import add_summaries
from paceline.storage.archive import Archive
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import Manifest


@dataclass
class Facts:
    """All that was read from a run's directory, from which the page's sections are made."""

    directory: str
    status: Status | None = None
    history: History = field(default_factory=History)
    checkpoints: list[Manifest] = field(default_factory=list)
    """Newest first."""
    notices: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The step that the run has reached. A session that failed before it had resumed reports none."""
        saved = self.checkpoints[0].step if self.checkpoints else 0
        return (self.status.global_step if self.status else 0) or max(self.history.step, saved)


def gather(directory: Location) -> Facts:
    """Reads a run's status, history, checkpoints and summaries. It writes nothing, so a job may be running there."""
    archive = Archive(directory)
    facts = Facts(archive.directory)
    has_record = archive.read_record() is not None  # A store that cannot be reached raises here.
    if has_record:
        with _or_notice(facts):
            facts.status = read_status(directory)
    with _or_notice(facts):
        facts.history = read_history(archive) or facts.history
    with _or_notice(facts):
        facts.checkpoints = archive.manifests()
    if not (has_record or facts.history.time or facts.checkpoints or facts.notices):
        raise CheckpointError(f"No job has run in {archive.directory}. Give the `directory` of a Session.")
    if not (facts.history.time or facts.notices):
        facts.notices.append("This directory has no history.json, so the page shows only what its other files say.")
    with _or_notice(facts):
        add_summaries(facts.history, Folder.at(directory))
    return facts


@contextmanager
def _or_notice(facts: Facts) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        facts.notices.append(str(error))
