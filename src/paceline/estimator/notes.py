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
EVALUATOR_STATE = "evaluator.state"
POLL_SECONDS = 0.2

Topic = Literal["begun", "ended", "stop", "alive", "scores"]


class TrainingRecord(msgspec.Struct, frozen=True):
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
    def read(cls, store: str) -> "TrainingRecord | None":
        """The record in the directory `store`; None if it is missing or damaged."""
        with attempt(f"read {store}/{TRAINING}"):
            data = Folder.at(store).read(TRAINING)
        try:
            return msgspec.json.decode(data or b"", type=cls)
        except (msgspec.DecodeError, UsageError):
            return None  # The next training call writes it anew.


class CallNotes:
    """The job notes about the script's `number`th training call. A lone process has none, and reads nothing."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        self.job_notes = JobNotes(cluster) if cluster.coordinator else None
        self._number = number

    def post(self, topic: Topic, note: bytes = b"yes") -> None:
        """Leaves a note on `topic` with the coordinator."""
        if self.job_notes:
            self.job_notes.post(f"estimator/{self._number}/{topic}", note)

    def read(self, topic: Topic) -> bytes | None:
        """The note on `topic`, or None if there is none yet."""
        return self.job_notes.read(f"estimator/{self._number}/{topic}") if self.job_notes else None

    def is_reachable(self) -> bool:
        """Whether there is a coordinator, and it answers now."""
        return self.job_notes is not None and self.job_notes.is_reachable()

    def close(self) -> None:
        """Drops the connection to the coordinator."""
        if self.job_notes:
            self.job_notes.close()


def write_evaluator_state(store: str, step: int, hooks: list[Hook]) -> None:
    """`evaluator.state`: the last step that the evaluator scored, and its hooks' states after that."""
    data = tree.dumps({"step": step, "hooks": Hooks(hooks).state_dict()})
    with attempt(f"write {store}/{EVALUATOR_STATE}"):
        Folder.at(store).replace(EVALUATOR_STATE, data)


def read_evaluator_state(store: str, hooks: list[Hook]) -> int:
    """Loads the states into `hooks`, and gives the step; 0 if no evaluator has scored one."""
    with attempt(f"read {store}/{EVALUATOR_STATE}"):
        data = Folder.at(store).read(EVALUATOR_STATE)
    if data is None:
        return 0
    try:
        state: dict[str, Any] = tree.loads(data)
    except Exception as error:
        raise CheckpointError(f"{store}/{EVALUATOR_STATE} is damaged ({error}). Delete it to judge afresh.") from error
    Hooks(hooks).load_state_dict(state["hooks"])
    return int(state["step"])
