"""The errors that Paceline raises and the warning that it gives. Each names a cause and a remedy."""

RESTART_STATUS = 75
"""The exit status by which a script asks the launcher for a restart, as RestartRequired does."""


class PacelineError(Exception):
    """The base of every error that Paceline raises."""


class UsageError(PacelineError, ValueError):
    """An argument, a setting or an order of calls that Paceline cannot honour."""


class ClusterError(PacelineError):
    """The tasks cannot find or reach each other, or the cluster is described wrongly."""


class MismatchError(PacelineError):
    """Two workers, or a script and its checkpoint, disagree about the model, the data or the calls."""


class DataError(PacelineError):
    """Data that cannot be shared among workers."""


class DivergedError(PacelineError):
    """The loss is not finite any more."""


class CheckpointError(PacelineError):
    """A checkpoint cannot be written or read, or its directory belongs to another job."""


class JobError(PacelineError):
    """The job cannot go on, because of what happened in another task."""


class FaultyWorkerError(PacelineError):
    """This worker has given wrong results too often, so the job goes on without it."""


class RestartRequired(PacelineError):
    """The job went back to a point that this script has passed. A new process can replay to it."""


class PacelineWarning(UserWarning):
    """Training goes on, but perhaps not as the script's author expects."""


def public_name(error: PacelineError) -> str:
    """The name of the error's nearest class in this module, by which another task can raise it again."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)
