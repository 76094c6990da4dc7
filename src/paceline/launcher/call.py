"""A worker of `launch`: calls the function that was left in the job's folder, and leaves its result."""

import os
import sys
from pathlib import Path

import cloudpickle

from paceline.errors import UsageError


def call_path(scratch: Path) -> Path:
    return scratch / "launch-call"


def result_path(scratch: Path, index: int) -> Path:
    return scratch / f"launch-result-{index}"


def call(scratch: Path, index: int) -> None:
    fn, args = cloudpickle.loads(call_path(scratch).read_bytes())
    result = fn(*args)
    if (job := sys.modules.get("paceline.session.job")) is not None:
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


if __name__ == "__main__":
    call(Path(sys.argv.pop()), int(os.environ["PACELINE_INDEX"]))
