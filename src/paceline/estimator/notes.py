"""What the workers and an evaluator tell each other about one training call.

The directory holds what must outlast the job, or reach an evaluator that sees no cluster. The job notes hold what
must not be taken for an earlier job's.
"""

from typing import Any, Literal

import msgspec

from paceline.cluster import Cluster
from paceline.coordinator.job_notes import JobNotes
from paceline.errors import CheckpointError, UsageError
from paceline.estimator.goal import Goal
from paceline.hooks.base import Hook, Hooks
from paceline.storage.folder import Folder, attempt
from paceline.tensors import tree

TRAINING = "training.json"
VERDICT = "evaluator.state"
POLL_SECONDS = 0.2

Topic = Literal["begun", "ended", "stop", "alive", "scores"]


class Training(msgspec.Struct, frozen=True):
    """`training.json`: the latest training call on the directory."""

    call: int
    goal: Goal
    awaits_evaluator: bool
    time: float = 0.0
    final_step: int | None = None
    """Once the call has ended. The checkpoint of that step follows."""
    failure: str = ""

    def write(self, store: str) -> None:
        """Replaces the file in the directory `store`."""
        with attempt(f"write {store}/{TRAINING}"):
            Folder.at(store).replace(TRAINING, msgspec.json.encode(self))

    @classmethod
    def read(cls, store: str) -> "Training | None":
        """The record in the directory `store`; None if it is missing or damaged."""
        with attempt(f"read {store}/{TRAINING}"):
            data = Folder.at(store).read(TRAINING)
        try:
            return msgspec.json.decode(data or b"", type=cls)
        except (msgspec.DecodeError, UsageError):
            return None  # The next training call writes it anew.


class Notes:
    """The job notes about the script's `number`th training call. A lone process has none, and reads nothing."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        self.board, self._number = JobNotes(cluster) if cluster.coordinator else None, number

    def post(self, topic: Topic, note: bytes = b"yes") -> None:
        """Leaves a note on `topic` with the coordinator."""
        if self.board:
            self.board.post(f"estimator/{self._number}/{topic}", note)

    def read(self, topic: Topic) -> bytes | None:
        """The note on `topic`, or None if there is none yet."""
        return self.board.read(f"estimator/{self._number}/{topic}") if self.board else None

    def is_reachable(self) -> bool:
        """Whether there is a coordinator, and it answers now."""
        return self.board is not None and self.board.is_reachable()

    def close(self) -> None:
        """Drops the connection to the coordinator."""
        if self.board:
            self.board.close()


def write_verdict(store: str, step: int, hooks: list[Hook]) -> None:
    """`evaluator.state`: the last step that the evaluator scored, and its hooks' states after that."""
    data = tree.dumps({"step": step, "hooks": Hooks(hooks).state_dict()})
    with attempt(f"write {store}/{VERDICT}"):
        Folder.at(store).replace(VERDICT, data)


def read_verdict(store: str, hooks: list[Hook]) -> int:
    """Loads the states into `hooks`, and gives the step; 0 if no evaluator has scored one."""
    with attempt(f"read {store}/{VERDICT}"):
        data = Folder.at(store).read(VERDICT)
    if data is None:
        return 0
    try:
        verdict: dict[str, Any] = tree.loads(data)
    except Exception as error:
        raise CheckpointError(f"{store}/{VERDICT} is damaged ({error}). Delete it to judge afresh.") from error
    Hooks(hooks).load_state_dict(verdict["hooks"])
    return int(verdict["step"])
