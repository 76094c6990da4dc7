"""A task of `launch`: calls the function that was left in the job's folder and leaves its result, or serves."""

import os
import sys
from pathlib import Path

import cloudpickle

from paceline.cluster import Cluster
from paceline.errors import UsageError


def call_paths(scratch: Path) -> tuple[Path, Path]:
    """The files that hold the pickled function with its arguments, and the optimizer classes that they refer to."""
    return scratch / "launch-call", scratch / "launch-optimizers"


def result_path(scratch: Path, index: int) -> Path:
    """The file in which worker `index` leaves its pickled result."""
    return scratch / f"launch-result-{index}"


def call(scratch: Path, index: int) -> None:
    """Runs the launched function. A worker then writes its result for `launch` to read."""
    fn, args = cloudpickle.loads(call_paths(scratch)[0].read_bytes())
    result = fn(*args)
    if (job := sys.modules.get("paceline.worker.process")) is not None:
        job.close_open_session()  # only then does a returned model hold the final weights
    if os.environ["PACELINE_ROLE"] != "worker":
        return
    try:
        data = cloudpickle.dumps(result)
    except Exception as error:
        raise UsageError(
            f"The launched function's result cannot be sent back: {error}. "
            "Return plain values, tensors or a state dict."
        ) from error
    result_path(scratch, index).write_bytes(data)


def serve(scratch: Path) -> None:
    """Runs a server, after putting a notebook's optimizer classes into `__main__`, where it will look for them."""
    for kind in cloudpickle.loads(call_paths(scratch)[1].read_bytes()):
        if kind.__module__ == "__main__":
            setattr(sys.modules["__main__"], kind.__qualname__, kind)
    Cluster.detect().serve()


if __name__ == "__main__":
    if os.environ["PACELINE_ROLE"] == "ps":
        serve(Path(os.environ["PACELINE_SCRATCH"]))
    call(Path(os.environ["PACELINE_SCRATCH"]), int(os.environ["PACELINE_INDEX"]))
