"""Where a session's first weights come from: a checkpoint, a warm start, or the script's own model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from paceline.checkpoint.contents import Contents
from paceline.checkpoint.read import read, read_newest
from paceline.checkpoint.select import locate
from paceline.checkpoint.warm_start import WarmStart
from paceline.errors import CheckpointError, UsageError
from paceline.storage.folder import Folder, Location
from paceline.storage.manifest import read_manifest
from paceline.tensors.copies import copies_following
from paceline.tensors.replica import Replica


@dataclass
class InitialState:
    """A Session's `warm_start` and `checkpoint`, for the worker that initializes the job."""

    model: nn.Module
    warm_start: WarmStart | Location | None
    checkpoint: str | int | Location | None
    maps: bool = False
    """Tensors stay in their files, as the model may be larger than memory."""

    @staticmethod
    def check(warm_start: object, checkpoint: object, trains: bool) -> None:
        """Refuses arguments that cannot be honoured."""
        if not (warm_start is None or isinstance(warm_start, str | os.PathLike | WarmStart)):
            raise UsageError(f"warm_start is {warm_start!r}. Use a path, or paceline.WarmStart(path, ...).")
        if trains and checkpoint is not None:
            raise UsageError(
                "A Session with an optimizer resumes from its newest checkpoint. To train from another, "
                "pass that one as `warm_start`, with a new directory."
            )

    def find(self, directory: str | None, trains: bool) -> tuple[str, Contents] | None:
        """A session that only reads must find one, unless it has no directory or a warm start."""
        if self.checkpoint is not None and str(self.checkpoint).strip().lower() != "latest":
            path = locate(directory or str(self.checkpoint), self.checkpoint)
            return path, read(path, self.maps)
        newest = read_newest(directory, self.maps) if directory else None
        if newest is None and not trains and (self.checkpoint or (directory and not self.warm_start)):
            raise CheckpointError(
                f"There is no checkpoint in {directory or 'a Session without a directory'}. "
                "Give the directory of a run that has saved."
            )
        return newest

    def start_afresh(self, replica: Replica, objects: Mapping[str, Any]) -> None:
        """Where there is no checkpoint: applies the warm start, if there is one, to the model and its copies."""
        if self.warm_start is not None:
            warm_start = self.warm_start if isinstance(self.warm_start, WarmStart) else WarmStart(self.warm_start)
            optimizers = replica.optimizers if replica.has_other_optimizers and not self.maps else []
            with replica.writes.overlooking(), copies_following(self.model, [*objects.values(), *optimizers]):
                warm_start.apply(self.model)
            replica.buffers.remember()


def read_or_newer(path: str, directory: str, maps: bool) -> Contents:
    """A session's last checkpoint, for a script that replays it. A later session may have pruned that one."""
    newest = None if read_manifest(Folder.at(path)) else read_newest(directory, maps)
    return newest[1] if newest else read(path, maps)
