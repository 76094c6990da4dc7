"""`launch`: runs a function as a supervised job, from a script or a notebook."""

import codecs
import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from io import BytesIO
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

import cloudpickle

from paceline import errors
from paceline.errors import JobError, PacelineError, UsageError
from paceline.launcher.call import call_paths, result_path
from paceline.launcher.options import LaunchOptions
from paceline.launcher.outcome import Outcome
from paceline.launcher.output import Console, Write, terminal_columns
from paceline.launcher.plan import make_plan
from paceline.launcher.sites import open_site
from paceline.launcher.supervisor import Supervisor


def launch(
    fn: Callable[..., Any],
    *args: Any,
    workers: int = 2,
    servers: int = 0,
    strategy: str | None = None,
    max_restarts: int = 3,
    min_workers: int | None = None,
    transport: str | None = None,
    copies: int | None = None,
    lease: float | None = None,
    stall_limit: float | None = None,
    slices: int | None = None,
    max_slice: float | None = None,
    chaos: str | None = None,
    evaluator: bool = False,
    imports: str | Sequence[str] | None = None,
    listen: str | None = None,
    on: str = "local",
    cpus_per_worker: float | None = None,
    gpus_per_worker: float | None = None,
    cpus_per_server: float | None = None,
    autoscale: bool = False,
    send: str | Path | Sequence[str | Path] | None = None,
) -> list[Any]:
    """Calls `fn(*args)` in each of `workers` new processes, and returns their results by index.

    The options are those of `paceline run`. A worker that dies is restarted, and calls `fn` again.
    One that left the job early has None for its result.

    If the job fails, the error carries the first real traceback. It has that error's class if that
    is one of Paceline's, and is a `JobError` otherwise.
    """
    if not callable(fn):
        raise UsageError(f"launch got a {type(fn).__name__} to run. Pass the function, without calling it.")
    if strategy is not None and not isinstance(strategy, str):
        raise UsageError(
            f"launch got a {type(strategy).__name__} as its strategy. "
            "Give a name such as 'async', or pass the object to the Session inside the function."
        )
    if chaos is not None and not isinstance(chaos, str):
        raise UsageError(f"launch got {chaos!r} for chaos. Give a spec such as 'kill,every=15'.")
    if os.environ.get("PACELINE_ROLE"):
        raise UsageError(
            "launch was called inside a task of another job, where every worker would start a job of its "
            "own. Run this script with plain python, and do not call launch while a module is imported."
        )
    options = LaunchOptions.of(
        as_flags=False, workers=workers, servers=servers, evaluator=evaluator, strategy=strategy,
        max_restarts=max_restarts, transport=transport, copies=copies, lease=lease, chaos=chaos, imports=imports,
        slices=slices, max_slice=max_slice, min_workers=min_workers, stall_limit=stall_limit,
        listen=listen, on=on, cpus_per_worker=cpus_per_worker, gpus_per_worker=gpus_per_worker,
        cpus_per_server=cpus_per_server, autoscale=autoscale or None, send=send,
    )  # fmt: skip
    import_paths = dict.fromkeys(("worker", "ps", "evaluator"), tuple(map(os.path.abspath, sys.path)))
    plan = make_plan(options, import_paths, default_workers=2)
    packed = _pack(fn, args)
    console = Console(_as_text(sys.stdout), _as_text(sys.stderr), terminal_columns(sys.stderr))
    with open_site(options, plan, console) as site:
        for path, data in zip(call_paths(site.scratch), packed, strict=True):
            path.write_bytes(data)
        if listen is not None:
            console.say(f"the job listens at {site.address}")
        # -P: the caller's sys.path decides whether the current folder is searched.
        arguments = ["-P", "-m", "paceline.launcher.call"]
        outcome = Supervisor(plan, site, arguments, arguments).run()
        if outcome.signal:  # It would have ended this process, and now does.
            signal.raise_signal(outcome.signal)
        if outcome.exit_status:
            raise _error(outcome)
        return [
            _unpack(result_path(site.scratch, index)) if index in outcome.finished else None
            for index in range(plan.workers)
        ]


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a launched function, and notes the optimizer classes that it meets, which the servers need."""

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.optimizers: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        optim = sys.modules.get("torch.optim")
        if optim is not None and isinstance(value, type) and issubclass(value, optim.Optimizer):
            self.optimizers.append(value)
        # cloudpickle takes `torch.classes` along with any function that says `.classes`, and then fails on it.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


def _pack(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[bytes, bytes]:
    """The call for the workers, and for the servers the optimizer classes that it refers to."""
    try:
        (pickler := _FunctionPickler(call := BytesIO())).dump((fn, args))
        _FunctionPickler(optimizers := BytesIO()).dump(pickler.optimizers)
        return call.getvalue(), optimizers.getvalue()
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers: {error}. "
            "Make files, locks and sessions inside the function."
        ) from error


def _unpack(path: Path) -> Any:
    # A function that ends in sys.exit(0) leaves no result.
    return cloudpickle.loads(path.read_bytes()) if path.exists() else None


def _error(outcome: Outcome) -> PacelineError:
    traceback = outcome.cause.traceback if outcome.cause else None
    kind: type[PacelineError] = getattr(errors, traceback.paceline_error if traceback else "", JobError)
    return kind(outcome.report)


def _as_text(stream: TextIO) -> Write:
    """A notebook's streams take only text."""
    decoder = codecs.getincrementaldecoder(stream.encoding or "utf-8")("backslashreplace")

    def write(data: bytes) -> None:
        stream.write(decoder.decode(data))
        stream.flush()

    return write
