"""What interrupts the worker protocol. It handles each of them, so none reaches a script."""


class EvictedError(Exception):
    """The job has gone on without this incarnation. The task joins again under a new name."""


class Unavailable(Exception):
    """The shared state cannot be reached now. The coordinator sorts that out once the workers wait between steps."""


class GroupBroken(Exception):
    """Under Hybrid: an operation has failed, and its process groups with it."""


class Terminating(Exception):
    """The process has got SIGTERM, and has waited long enough for its step to end by itself."""
