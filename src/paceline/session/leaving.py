"""Tells the coordinator that this worker gives its session up, and which examples were the cause."""

import traceback

from msgspec import structs

from paceline.coordinator.client import CoordinatorClient
from paceline.errors import DataError
from paceline.protocol import messages as m
from paceline.protocol.worker.membership import Membership
from paceline.step.failures import Failures, show_note


def leave_session(
    client: CoordinatorClient, membership: Membership, failures: Failures, error: BaseException | None, is_alone: bool
) -> None:
    """Once the loop has ended. If the job stops for a poison example, the error gets the explanation as a note."""
    kind, mode = type(error).__name__ if error else "", membership.spec.mode
    failure, was_loading = failures.blame(error) if error else (None, False)
    if error is None or failure is None or is_alone or not membership.view.current:
        client.leave(kind, membership.leave_plan())
        return
    # A failed step leaves no trace on servers. A cut model cannot be saved by one worker that is leaving.
    can_save = not mode.is_sharded and (was_loading or mode.servers)
    failure = structs.replace(failure, error=kind, site=_site(error))
    failure.checkpoint = failures.checkpoint if membership.spec.directory else ""
    if failure.checkpoint is None and can_save and isinstance(error, DataError):  # No restart follows this error.
        failure.checkpoint = failures.save()
    answer = client.leave(kind, membership.leave_plan(), failure)
    if isinstance(answer, m.Resend):
        saved = structs.replace(failure, checkpoint=failures.save()) if can_save else None
        answer = client.leave(kind, membership.leave_plan(), saved)
    if isinstance(answer, m.Refused) and answer.text.startswith(m.POISON):
        show_note(error, answer.text)


def _site(error: BaseException) -> str:
    """Where it was raised, in words that are the same on every host."""
    places = [f"{frame.f_code.co_qualname}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    return f"{type(error).__name__} {places[-1] if places else ''}"
