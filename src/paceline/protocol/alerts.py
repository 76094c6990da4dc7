"""What the guards have found. The coordinator logs each alert, and keeps it among the job's faults."""

from typing import Literal

from msgspec import Struct

AlertKind = Literal["replica", "wrong", "data", "unchecked", "evicted", "spike", "stuck", "stalled", "poison", "script"]
"""In order: replicas differed; a worker's gradient was wrong; a suspect gradient came from its data; one could not be
checked; a worker was wrong too often; SkipSpikes skipped an update; a worker holds a step up; it has done so for the
stall limit; a slice fails wherever it runs; a worker runs another script or model."""

NOBODY = -1
"""As the worker of an alert that blames none."""


class Alert(Struct, tag=True, array_like=True):
    """The state machine raises some, and workers send others as an RPC."""

    kind: AlertKind
    worker: int
    step: int
    """The global step that the job had reached."""
    text: str
    """Whole sentences, which name the worker and its host themselves."""
