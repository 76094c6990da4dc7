"""What the tasks of the lifecycle tests run."""

import json
import math
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

import paceline
from lifecycle.kit import BATCH, TRAIN, VALID, KillAt, kill_once, model_fn, open_session, train
from paceline.hooks import Checkpoint, EarlyStopping, Evaluate, KeepBest, StopOnNan, Summaries


def worse(scores):
    """Training lowers the loss, so by this the first evaluation stays the best."""
    return scores["loss"]


def unshared(folder):
    """Only worker 0 names the real directory, so the other tasks reach it as they would from another host."""
    cluster = paceline.Cluster.detect()
    return folder if cluster.is_chief else folder.with_name(f"{folder.name}-of-{cluster.role}")


def a_server_dies(folder):
    hooks = Summaries(2), Evaluate(VALID, 4, every_steps=4), Checkpoint(every_steps=10)
    return train(open_session(folder, *hooks, KillAt(17, folder / "killed", "ps")), 24).history


def the_chief_dies(folder):
    hooks = Summaries(2), Evaluate(VALID, 4, every_steps=4), KeepBest(worse), EarlyStopping(worse, patience=4)
    return train(open_session(unshared(folder), *hooks, KillAt(13, folder / "killed")), 40).global_step


class Heard(paceline.Hook):
    def __init__(self):
        self.steps = []

    def after_evaluate(self, session, name, scores):
        self.steps.append(session.scored_step)


def evaluations_are_shared(folder):
    heard = Heard()
    train(open_session(None, Evaluate(VALID, 4, every_steps=4), heard), 10)
    return heard.steps


def asynchronous(folder):
    estimator = paceline.Estimator(model_fn, unshared(folder), params={"lr": 0.02}, strategy="async")
    estimator.train(TRAIN, BATCH, steps=7)
    scores = estimator.train_and_evaluate(TRAIN, VALID, BATCH, steps=40, every_steps=5, hooks=[KeepBest(keep=None)])
    train(open_session(folder.with_name("later")), 2)  # The export must not come from here.
    estimator.export(folder / f"exported-{estimator.cluster.index}")
    wait_until((folder / "exported-1").exists)
    return scores, estimator.evaluate(VALID, 4), estimator.is_chief


def one_worker_diverges(folder):
    """Under Async the other sees nothing of it, and would go on for ever."""

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + (math.inf if paceline.Cluster.detect().index else 0)

    try:
        train(open_session(folder, StopOnNan(), loss=loss, strategy="async"))
    except paceline.DivergedError as error:
        return str(error)


def without_an_evaluator(folder):
    """Files keep each worker's first results. It returns those of the last time, which for worker 0 is a replay."""
    index, results = paceline.Cluster.detect().index, {}
    for case in (a_server_dies, evaluations_are_shared, asynchronous, one_worker_diverges, the_chief_dies):
        results[case.__name__] = case(folder / case.__name__)
        if not (path := folder / f"{case.__name__}-{index}.json").exists():
            path.write_text(json.dumps(results[case.__name__]))
    wait_until((folder / "the_chief_dies-0.json").exists)
    return results


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Classifier(nn.Module):
    def __init__(self, pixels, width):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Linear(pixels, width), nn.ReLU()), nn.Linear(width, 10)

    def forward(self, images):
        return self.head(self.encoder(images))


class Error(MulticlassAccuracy):
    def compute(self):
        return 1 - super().compute()


def classifier_fn(params):
    net = Classifier(params["pixels"], params["width"])
    metrics = {"accuracy": MulticlassAccuracy(10, average="micro"), "error": Error(10, average="macro")}
    optimizer = torch.optim.Adam(net.parameters(), params["lr"])
    return {"model": net, "optimizer": optimizer, "loss": F.cross_entropy, "metrics": metrics}


class Diary(paceline.Hook):
    """Notes who made each evaluation. An evaluator dies in its second, and training waits for the first two."""

    def __init__(self, folder, every):
        self.folder, self.every, self.cluster = folder, every, paceline.Cluster.detect()

    def with_scores(self, session, name, scores, model, step):
        if self.cluster.role == "evaluator" and step == 2 * self.every:
            kill_once(self.folder / "evaluator-killed")
        (self.folder / f"scored-{step}").write_text(json.dumps(scores | {"by": self.cluster.role}))

    def before_step(self, session):
        if self.cluster.has_evaluator and session.global_step in (self.every + 1, 2 * self.every + 1):
            wait_until((self.folder / f"scored-{session.global_step - 1}").exists)


def program(folder, data, valid, every, kill):
    """An Estimator from a warm start to an export; then a second, which the evaluator has to stop."""
    params = {"pixels": data[0].shape[1], "width": 64, "lr": 3e-3}
    warm_start = paceline.WarmStart(folder / "pre", include=r"encoder\..*")
    est = paceline.Estimator(classifier_fn, folder / "run", params=params, warm_start=warm_start)
    hooks = [StopOnNan(), KeepBest(("accuracy", "-error")), EarlyStopping("accuracy", patience=6), Diary(folder, every)]
    hooks += [KillAt(every + every // 2, folder / "chief-killed")] * kill
    scores = est.train_and_evaluate(data, valid, 32, max_steps=5 * every + 3, every_steps=every, hooks=hooks)
    rows = list(est.predict(valid[0], 64, checkpoint="best"))
    est.export(folder / "best.safetensors", checkpoint="best")
    exported = None if est.cluster.role == "evaluator" else load_file(folder / "best.safetensors")

    endless = paceline.Estimator(model_fn, unshared(folder / "endless"))
    hooks = [EarlyStopping(lambda scores: 0, patience=2)]
    ends = [endless.train_and_evaluate(TRAIN, VALID, BATCH, every_steps=10, hooks=hooks) for _ in range(2)]
    result = {"scores": scores, "rows": rows, "exported": exported, "ends": ends}
    torch.save(result, folder / f"{est.cluster.role}-{est.cluster.index}.pt")


class AwaitVerdict(paceline.Hook):
    """Holds training until the evaluator has scored step 4."""

    def before_step(self, session):
        if session.global_step == 5 and not os.environ.get("PACELINE_PATIENCE"):
            wait_until(Path(session.directory, "evaluator.state").exists)


def script(directory):
    hooks = [KeepBest(keep=None), Checkpoint(every_steps=2, keep=1), AwaitVerdict()]
    estimator = paceline.Estimator(model_fn, directory)
    scores = estimator.train_and_evaluate(TRAIN, VALID, BATCH, max_steps=30, every_steps=4, shuffle=False, hooks=hooks)
    print(json.dumps(scores))


if __name__ == "__main__":
    script(sys.argv[1])
    assert "tensorflow" not in sys.modules
