"""Messages by which the coordinator compares the workers' whole weights."""

from paceline.protocol.step import Message

ROTATION_STEPS = 100
"""The samples of so many steps in a row cover all the weights."""
BLOCKS = 16
"""A tensor is hashed in so many parts, which tells a changed element from an edit of the whole."""

Hashes = dict[str, dict[str, list[int]]]
"""For each set of workers that hold the same tensors: the hashes of each tensor's blocks, by its name."""


class Compare(Message):
    """Before a checkpoint: asks whether this worker's weights are the others' too. The answer is Compared."""

    is_between_steps: bool
    """Its script has run the whole body of its loop, as have the others' by the time that they ask for a batch."""


class HashWeights(Message):
    """Send WeightHashes, and then make your request again. It may answer any request that waits."""

    comparison: int
    is_detailed: bool
    """Otherwise one hash stands for all the tensors of a set."""


class WeightHashes(Message):
    """The answer is Compared, or HashWeights again for the details."""

    comparison: int
    hashes: Hashes
    has_changed: bool = False
    """The weights are known not to be as the latest update left them."""


class Compared(Message):
    """The comparison is over."""

    is_void: bool = False
    """This worker's weights are not to be used, and will be replaced."""


class ComparisonOverdue(Message):
    """Event: compare the workers that are there, and wait for no others."""

    comparison: int
