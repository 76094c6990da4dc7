"""Acts out a recording of TensorFlow through the public API, with files to make the workers take turns."""

import itertools
import time

import torch
import torch.nn.functional as F
from torch import nn, optim

import paceline


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"No worker made {path.name}.")
        time.sleep(0.005)


def _optimizer(parameters, spec):
    if spec["name"] == "adagrad":
        return optim.Adagrad(parameters, spec["lr"], initial_accumulator_value=spec["initial_accumulator_value"], eps=0)
    if spec["name"] == "adam":
        return optim.Adam(parameters, spec["lr"], (spec["beta1"], spec["beta2"]), spec["epsilon"])
    return optim.SGD(parameters, spec["lr"], spec.get("momentum", 0), nesterov=spec.get("nesterov", False))


def _gradients(model, kind, batch):
    if kind == "constant":
        return [
            torch.sparse_coo_tensor([given["indices"]], given["values"], parameter.shape, check_invariants=True)
            if isinstance(given := batch[name], dict)
            else torch.tensor(given)
            for name, parameter in model.items()
        ]
    batch = {key: torch.tensor(value) for key, value in batch.items()}
    if kind == "softmax_rows":
        rows = F.embedding(batch["ids"], model["w"], sparse=True)
        loss = F.cross_entropy(batch["x"] @ rows + model["b"], batch["labels"])
    else:
        rows = F.embedding(batch["ids"], model["emb"], sparse=True) if "emb" in model else 0
        loss = F.mse_loss(batch["x"] @ model["w"] + model["b"] + rows, batch["y"])
    return torch.autograd.grad(loss, list(model.values()))


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients were computed earlier."""

    @staticmethod
    def forward(context, gradients, *parameters):
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(context, factor):
        return None, *(gradient * factor for gradient in context.gradients)


def replay(case, worker):
    """By the number of each of this worker's submissions: whether it was applied, and what it then saw."""
    model = nn.ParameterDict({name: torch.tensor(value) for name, value in case["variables"].items()})
    own = case["gradient"]["per_worker"][worker.index]
    batches, seen = itertools.cycle(own if isinstance(own, list) else [own]), {}
    strategy = (
        paceline.SyncReplicas(case["params"]["replicas_to_aggregate"], sparse_average="row")
        if case["algorithm"] == "sync_replicas"
        else paceline.Async()
    )
    optimizer = _optimizer(model.parameters(), case["optimizer"])
    with paceline.Session(model, optimizer, strategy=strategy) as session:
        for number, event in enumerate(case["events"]):
            if event["workers"] != [worker.index]:
                continue
            if number:
                wait_for(worker.folder / f"{number - 1}.done")
            done = worker.folder / f"{number}.done"
            if event["op"] != "apply":
                session.state_dict()  # TensorFlow pulls at the start of a step.
                gradients = _gradients(model, case["gradient"]["kind"], next(batches))
                if isinstance(optimizer, optim.Adam):  # TensorFlow's Adam moves the absent rows too.
                    gradients = [gradient.to_dense() for gradient in gradients]
            if event["op"] != "compute":
                blocks = worker.index in event.get("blocked", ())
                if blocks:
                    done.touch()
                step = session.update(_WithGradients.apply(gradients, *model.values()))
                seen[number] = {"accepted": step.applied}
                if not blocks:
                    seen[number] |= {"global_step": step.global_step, "server": dict(session.state_dict())}
            done.touch()
        wait_for(worker.folder / f"{len(case['events']) - 1}.done")
    return seen, dict(model.state_dict())


def replay_local(case, worker):
    """By the number of each event of this worker's: the global step, its own weights and the center's."""
    model = nn.ParameterDict({name: torch.tensor(value) for name, value in case["variables"].items()})
    own, params = case["gradient"]["per_worker"][worker.index], case["params"]
    batches, seen = itertools.cycle(own if isinstance(own, list) else [own]), {}
    if case["algorithm"] == "model_average":
        strategy = paceline.ModelAverage(params["interval_steps"])
    elif case["algorithm"] == "agn":
        strategy = paceline.AccumulatedGradients(params["communication_period"])
    else:
        rho = case["resolved"]["rho"] if params["penalty"] else 0.0
        strategy = paceline.ElasticAverage(params["communication_period"], params["moving_rate"], rho)
    with paceline.Session(model, _optimizer(model.parameters(), case["optimizer"]), strategy=strategy) as session:
        for number, event in enumerate(case["events"]):
            if worker.index not in event["workers"]:
                continue
            for other in case["events"][number - 1]["workers"] if number else ():
                wait_for(worker.folder / f"{number - 1}.{other}.done")
            gradients = _gradients(model, case["gradient"]["kind"], next(batches))
            session.update(_WithGradients.apply(gradients, *model.values()))
            local = {name: value.detach().clone() for name, value in model.items()}
            seen[number] = {"local_step": session.local_step, "weights": local, "server": dict(session.state_dict())}
            seen[number]["global_step"] = session.global_step
            (worker.folder / f"{number}.{worker.index}.done").touch()
        for other in event["workers"]:
            wait_for(worker.folder / f"{number}.{other}.done")
    return seen
