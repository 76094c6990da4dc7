"""Says who sends the session's state to whom. The state itself goes from worker to worker.

A sender serves its live tensors, so its StateOffered is answered only when nobody reads them any more. Until then it
counts as running, and no step can begin in lockstep. A receiver may become a sender, so N workers load in log N turns.
"""

from itertools import islice

from paceline.protocol.coordinator.run import Run
from paceline.protocol.coordinator.state import StateTransfer
from paceline.protocol.messages import CollectiveRequest, LoadState, Ok, RequestBody, SendState, StateOffered

MAX_HELPERS = 3
RECEIVERS_EACH = 2
"""That read from the donor, or from one relay, at the same time."""


def begin(run: Run, donor: str, receivers: list[str], model: bool) -> None:
    """Asks the donor for its state, and a few other current workers for their copies of its model."""
    waiting = run.workers.waiting
    have_copies = model and run.lockstep and not run.spec.mode.is_sharded
    others = (worker for worker in waiting if worker != donor and run.is_current(worker))
    helpers = list(islice(others, MAX_HELPERS)) if have_copies else []
    transfer = run.recovery.transfer = StateTransfer(run.number(), donor, waiting[donor].point, helpers)
    transfer.asked = dict.fromkeys([donor, *helpers])
    transfer.queue = {worker: waiting[worker].point for worker in receivers}
    for sender in transfer.asked:
        run.answer(sender, SendState(transfer.command_id, model, sender == donor, has_helpers=bool(helpers)))


def on_offered(run: Run, worker: str, offer: StateOffered) -> None:
    """`worker` serves the state from now on, unless the transfer was given up meanwhile."""
    transfer = run.recovery.transfer
    if not (transfer and transfer.command_id == offer.transfer and transfer.awaits(worker)):
        run.answer(worker, Ok())
        return
    _end_turn(transfer, worker)
    transfer.asked.pop(worker, None)
    transfer.senders[worker] = offer.address
    if not offer.address:  # It is in the blob store, where all can get it at once.
        transfer.free += [worker] * len(transfer.queue)
    elif worker not in transfer.helpers:
        transfer.free += [worker] * RECEIVERS_EACH
    _advance(run, transfer)


def on_other_request(run: Run, worker: str, body: RequestBody) -> None:
    """`worker` neither serves nor reads any more. For one that is lost, `body` is a Next."""
    transfer = run.recovery.transfer
    if transfer is None or isinstance(body, StateOffered):
        return
    if not isinstance(body, CollectiveRequest):  # Which a cut model may need in order to give its state.
        transfer.asked.pop(worker, None)
    transfer.senders.pop(worker, None)
    _end_turn(transfer, worker)
    _advance(run, transfer, busy=worker)


def end(run: Run) -> None:
    """Lets the senders go on. Those who have not got the state by now ask again."""
    transfer, run.recovery.transfer = run.recovery.transfer, None
    for sender in transfer.senders if transfer else ():
        run.answer(sender, Ok())


def sources_of(run: Run, receiver: str) -> list[str]:
    """The addresses at which `receiver` may still expect an answer."""
    transfer = run.recovery.transfer
    if transfer is None or receiver not in transfer.loading:
        return []
    senders = (transfer.loading[receiver], *transfer.helpers)
    return [transfer.senders[sender] for sender in senders if transfer.senders.get(sender)]


def order_load(run: Run, worker: str, command: LoadState) -> None:
    """The worker counts as having the state only once it has named this command in a request."""
    member = run.workers.members[worker]
    member.command, member.load_makes_current = command.command_id, not command.is_early
    run.answer(worker, command)


def _end_turn(transfer: StateTransfer, receiver: str) -> None:
    if (sender := transfer.loading.pop(receiver, None)) is not None:
        transfer.free.append(sender)


def _advance(run: Run, transfer: StateTransfer, busy: str = "") -> None:
    """`busy` is the worker whose request is being handled, which must not get an answer to an earlier one."""
    if transfer.asked or not run.live:
        return
    waiting, turn = run.workers.waiting, []
    while transfer.free and transfer.queue:
        worker = next(iter(transfer.queue))
        if worker == busy or worker not in waiting or waiting[worker].point != transfer.queue[worker]:
            del transfer.queue[worker]
        elif (sender := transfer.free.pop()) in transfer.senders:
            del transfer.queue[worker]
            transfer.loading[worker] = sender
            turn.append(worker)
    for worker in turn:
        run.admit(worker)
        # One that only wants a look, from an earlier point, will need the script's state again.
        is_early = waiting[worker].wants == "look" and waiting[worker].point < transfer.point
        has_model, relays = run.workers.behind.get(worker) != "model", bool(transfer.queue)
        sources = sources_of(run, worker)
        order_load(run, worker, LoadState(run.number(), transfer.command_id, is_early, sources, has_model, relays))
    if not transfer.loading or transfer.senders.get(transfer.donor) == "":
        end(run)
