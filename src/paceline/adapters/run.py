"""One training run of a framework: its options, its first launch, its session, and which worker writes the files."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn, optim

from paceline.adapters import first_launch
from paceline.adapters.first_launch import FirstLaunch
from paceline.adapters.session import FrameworkSession
from paceline.check.way import Way
from paceline.cluster import Cluster
from paceline.errors import UsageError
from paceline.hooks.checkpoint import Checkpoint
from paceline.session.options import SessionOptions
from paceline.session.session import Session
from paceline.session.setup import directory_url
from paceline.storage.folder import Folder
from paceline.worker.process import WorkerProcess

_log = logging.getLogger("paceline")
_OPTIONS = ("strategy", "directory", "hooks", "state", "warm_start", "slices", "seed", "cluster")
_KEPT_CHECKPOINTS = 2
"""The framework keeps its own beside them."""
_FINISHED = (
    "The run in %s had finished, so nothing was trained. Give it more steps; or to start afresh, delete that directory "
    "or name another."
)
_LEFT_EARLY = (
    "This script has ended its training while it went through epochs that the run has finished, so it trained nothing. "
    "If it stops early by its scores, those were not of the weights of then. Decide only where the session `is_live`, "
    "and keep the counts in a paceline.State."
)
_runs_in: Counter[str] = Counter()
"""A script that trains several times in one folder gets a directory for each time."""


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Those of `paceline=dict(...)`."""
    if not isinstance(options, Mapping | None):
        raise UsageError(f"paceline is a {type(options).__name__}. Pass a dict, such as paceline=dict(slices=4).")
    for name in (options or {}).keys() - _OPTIONS:
        is_known = name in inspect.signature(Session).parameters
        why = "the framework has a setting of its own for" if is_known else "a Session does not have"
        raise UsageError(f"paceline=dict(...) has {name!r}, which {why}. It takes {', '.join(_OPTIONS)}.")
    return dict(options or {})


class FrameworkRun:
    """`show_role` tells the framework whether this worker is its main process, each time that changes."""

    def __init__(
        self, options: Mapping[str, Any], folder: str | None, show_role: Callable[[bool], None],
        log_versions: Callable[[], list[int | str | None]] = list,
    ) -> None:  # fmt: skip
        if Way.of_this_process():
            raise UsageError("`paceline check` cannot keep a framework from writing its real files. Use `--chaos`.")
        self._options = dict(options)
        self.cluster: Cluster = self._options.pop("cluster", None) or Cluster.detect()
        self._settings = WorkerProcess.of(self.cluster).settings
        given = self._options.pop("directory") if "directory" in options else _directory_in(folder)
        self.directory = directory_url(given, self._settings.folder)
        self.first_launch, self.is_resumed, has_begun = first_launch.agree(
            self.cluster, self.directory, lambda: FirstLaunch(max(self.cluster.num_workers, 1), log_versions())
        )
        self.session: FrameworkSession | None = None
        self._show_role = show_role
        self.is_main = has_begun
        """Until the session opens, that is the process which has begun the job."""

    @property
    def workers(self) -> int:
        """Of the first launch."""
        return self.first_launch.workers

    def open(
        self, model: nn.Module, optimizers: list[optim.Optimizer], accumulate: int, state: Mapping[str, Any],
        **more: Any,
    ) -> FrameworkSession:  # fmt: skip
        """`state` is the framework's. Each of the framework's batches becomes one slice."""
        options = self._options | more
        given = SessionOptions(hooks=options.get("hooks", ()), state=options.get("state"))
        hooks = given.listed_hooks()
        if self.directory and not any(isinstance(hook, Checkpoint) for hook in hooks):
            hooks.append(Checkpoint(keep=_KEPT_CHECKPOINTS))
        slices = max(self.workers, self.cluster.num_workers) * accumulate
        if (slices > 1 or self.is_resumed) and not self._settings.slices:
            options["slices"] = options.get("slices") or slices
        options |= {"hooks": hooks, "state": {**given.objects, **state}}
        self.session = FrameworkSession(model, optimizers, directory=self.directory, cluster=self.cluster, **options)
        self.update_role()
        return self.session

    def update_role(self) -> None:
        """After each call of the session that may have changed it."""
        if session := self.session:
            is_main = session.is_chief and (session.is_live or not session.is_open)
            if is_main != self.is_main:
                self.is_main = is_main
                self._show_role(is_main)

    def on_main(self, name: str, action: Callable[[], Any]) -> bool:
        """Runs `action` on the main process, whichever that is by then. Gives whether that was here."""

        def as_main() -> None:
            self.update_role()
            action()

        if self.session and self.session.is_open:
            has_run = self.session.on_chief(name, as_main)[0]
            self.update_role()
            return has_run
        if self.is_main:
            action()
        return self.is_main

    def close(self) -> None:
        """Waits for the other workers, and saves."""
        if (session := self.session) and session.is_open:
            has_left_early = not (session.has_caught_up or session.should_stop or session.local_step)
            if has_left_early:
                session.warn_once(_LEFT_EARLY)
            session.close()
            self.update_role()
            if self.is_resumed and self.is_main and not (session.local_step or has_left_early):
                _log.warning(_FINISHED, self.directory)

    def abandon(self, error: BaseException) -> None:
        """Leaves the job, which goes on without this worker."""
        if self.session:
            self.session.abandon(error)


def _directory_in(folder: str | None) -> str | None:
    if folder is None:
        return None
    _runs_in[url := Folder.at(folder).url] += 1
    return os.path.join(folder, "paceline" if _runs_in[url] == 1 else f"paceline-{_runs_in[url]}")
