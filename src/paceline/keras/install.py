"""Makes weights that the script has set the shared ones, with no update, between two epochs of shared data.

Nobody has a batch then, and nobody gets past this task before it is done, so the servers are at rest.
"""

from dataclasses import replace

from torch import Tensor

from paceline.session.seat import Seat
from paceline.session.sharing import Sharing, Task
from paceline.strategies.base import Unavailable


def install(seat: Seat, sharing: Sharing, weights: dict[str, Tensor], hand_fed: bool) -> None:
    """Every worker calls it, with the same weights. The optimizers keep their state."""

    def look() -> str:
        seat.wait("look")
        return ""

    def on_servers(_: list[bytes]) -> bytes:
        shared = seat.freeze(with_optimizers=True)[0]
        roster = seat.link.outlook().roster
        seat.engine.found(replace(shared, weights=weights))
        if roster is None or any(roster.filling) or seat.link.outlook().roster != roster:
            raise Unavailable  # A copy of a shard may have been made from the old weights. Do it again.
        return b""

    seat.replace_held_weights(weights)
    if seat.terms.mode.servers:
        sharing.run(Task("install", 0, look, on_servers, chief_first=True), hand_fed)
    seat.engine.overwrite(replace(seat.engine.export(with_optimizers=True), weights=weights))
