"""The cases about metrics, against torchmetrics fed all examples at once."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn
from torchmetrics import MaxMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

import paceline
from maths import models
from maths.loops import Case, start
from maths.recipes import descend, whole_batches


class LargestOutput(MaxMetric):
    def update(self, outputs, targets):
        super().update(outputs)


def classifier():
    """AUROC guesses for each batch whether it has logits. Negative outputs leave no doubt."""
    return models.mlp().append(nn.LogSoftmax(1))


def metrics():
    return {
        "accuracy": MulticlassAccuracy(3, average="micro"),
        "auroc": MulticlassAUROC(3),
        "largest": LargestOutput(),
    }


def scores(outputs, labels):
    fresh = metrics()
    for metric in fresh.values():
        metric.update(outputs, labels)
    return {name: metric.compute().item() for name, metric in fresh.items()}


@dataclass
class Evaluating(Case):
    examples: int
    batch_size: int

    def shared(self, worker):
        model, optimizer = start(classifier)
        with paceline.Session(model, optimizer, F.cross_entropy, metrics=metrics()) as session:
            for batch in session.batches(models.labelled(), 10):
                session.step(*batch)
            return session.evaluate(models.labelled(self.examples), self.batch_size)

    def plain(self, workers):
        model, optimizer = start(classifier)
        for inputs, labels in whole_batches(models.labelled(), 10):
            descend(F.cross_entropy(model(inputs), labels), optimizer)
        inputs, labels = models.labelled(self.examples)
        outputs = model(inputs).detach()
        return scores(outputs, labels) | {"loss": F.cross_entropy(outputs, labels).item()}


@dataclass
class EvaluatingTokens(Evaluating):
    """The first batch has no label at all."""

    def data(self):
        words, labels = models.sentences(self.examples)
        labels[: self.batch_size] = -100
        return words, labels

    def shared(self, worker):
        with paceline.Session(start(models.language)[0], loss=models.token_loss) as session:
            return session.evaluate(self.data(), self.batch_size)

    def plain(self, workers):
        words, labels = self.data()
        return {"loss": models.token_loss(start(models.language)[0](words), labels)[0].item()}


class Watching(paceline.Hook):
    chief_only = True

    def __init__(self):
        self.seen = {}

    def after_step(self, session, step):
        self.seen[step.global_step] = session.training_metrics()


class TrainingMetrics(Case):
    def shared(self, worker):
        (model, optimizer), hook = start(classifier), Watching()
        with paceline.Session(
            model, optimizer, F.cross_entropy, metrics=metrics(), hooks=[hook], micro_batches=2
        ) as session:
            for batch in session.batches(models.labelled(), 10, epochs=2):
                session.step(*batch)
        assert bool(hook.seen) == session.is_chief
        return {"some": hook.seen}

    def plain(self, workers):
        (model, optimizer), seen = start(classifier), {}
        for epoch in range(2):
            for inputs, labels in whole_batches(models.labelled(), 10, epoch):
                outputs = model(inputs)
                seen[len(seen) + 1] = scores(outputs.detach(), labels)
                descend(F.cross_entropy(outputs, labels), optimizer)
        return {"some": seen}


SCORING = {
    "evaluate_101": Evaluating(101, 8),
    "evaluate_2": Evaluating(2, 1),
    "evaluate_101_sentences": EvaluatingTokens(101, 8),
    "evaluate_2_sentences": EvaluatingTokens(2, 1),
    "training_metrics": TrainingMetrics(),
}
