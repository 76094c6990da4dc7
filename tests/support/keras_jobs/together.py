"""Cases for a cluster, as successive jobs of one script: FOLDER CASE[:STRATEGY]...

Each worker saves what it got, and worker 1 adds what plain Keras gets.
"""

import os
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import keras
import paceline
from keras import callbacks, layers, optimizers
from keras_jobs import models
from keras_jobs.models import BATCH, classifier, table
from paceline import PacelineError, hooks
from paceline.keras import distribute

X, Y = table()
VALID = table(2 * BATCH + 3, seed=5)
QUIET = {"verbose": 0, "shuffle": False}
warnings.filterwarnings("ignore", "Gradients do not exist")


class Case:
    """`compare` runs a script under a job, and on worker 1 with plain Keras too."""

    def __init__(self, folder, strategy):
        self.folder, self.strategy = folder, strategy
        self.cluster = paceline.Cluster.detect()
        self.index = self.cluster.index

    def job(self, model, **options):
        return distribute(model, self.strategy, **options)

    def compare(self, make, script, **options):
        model = make()
        if self.index:  # The chief's weights are the ones that count.
            models.started(model, seed=self.index)
        with self.job(model, **options) as job:
            result = script(job, model)
        outcome = {"ours": [result, model.get_weights(), int(model.optimizer.iterations)], "step": job.global_step}
        outcome["examples"] = [worker.examples for worker in job.placement().workers]
        if self.index == 1 and not (self.folder / "plain").exists():
            plain = make()
            torch.save(
                [script(plain, plain), plain.get_weights(), int(plain.optimizer.iterations)], self.folder / "plain"
            )
        return outcome


def fit(trainer, model):
    return trainer.fit(X, Y, BATCH, 2, **QUIET).history


def everyday(case):
    def script(trainer, model):
        history = trainer.fit(X, Y, BATCH, 2, class_weight={0: 3.0}, validation_data=VALID, **QUIET).history
        again = trainer.fit(models.Batches(X, Y), steps_per_epoch=1, epochs=2, **QUIET).history
        rows = trainer.predict(VALID[0], 3, verbose=0)
        if trainer is model or trainer.is_chief:
            np.save(case.folder / f"rows-{'plain' if trainer is model else 'ours'}.npy", rows)
        else:
            assert rows.shape == (0, 3)
        slots = [variable.numpy() for variable in model.optimizer.variables]
        return history, again, trainer.evaluate(*VALID, 3, verbose=0), slots

    return case.compare(classifier, script)


def masks_and_weights(case):
    x, y, weights = models.texts()
    return case.compare(
        models.tagger, lambda trainer, _: trainer.fit(x, y, BATCH, 2, sample_weight=weights, **QUIET).history
    )


def schedule_clipping_and_decay(case):
    return case.compare(models.decayed, fit)


def own_schedule_and_step(case):
    def script(trainer, model):
        trainer.fit(X, Y, BATCH, 2, **QUIET)  # Plain Keras logs only the last batch of such a step.

    def make():
        return models.subclassed(models.OwnStep, optimizers.Lamb(models.Halving(), clipnorm=0.3, weight_decay=0.1))

    return case.compare(make, script)


def other_optimizers(case):
    """One for each layer. Nadam has a counter of its own, and Muon chooses by a variable's path."""

    def make():
        members = {
            "first": optimizers.Nadam(0.02, clipvalue=0.05, gradient_accumulation_steps=2),
            "second": optimizers.Muon(0.02, exclude_layers=["second_b"]),
        }
        model = keras.Sequential(
            [keras.Input((5,))]
            + [models.dense(4, "tanh", name=name) for name in ("first", "second_a", "second_b")]
            + [models.dense(3, "softmax", name="last")]
        )
        last = optimizers.Adafactor(0.05)
        multi = optimizers.MultiOptimizer(lambda variable: members.get(variable.path.split("/")[-2][:6], last))
        model.compile(multi, "sparse_categorical_crossentropy")
        return models.started(model)

    return case.compare(make, fit)


def mixed_precision(case):
    def make():
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            # A scale at which nothing overflows, since slices and whole batches do so at different ones.
            return classifier(optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 256.0), metrics=())
        finally:
            keras.mixed_precision.set_global_policy("float32")

    return case.compare(make, fit) | {"tolerance": 3e-3}


class Kill(callbacks.Callback):
    """Kills one worker in the middle of the third epoch, and holds the fourth until it is back."""

    def __init__(self, case, job, victim):
        self.case, self.job, self.victim = case, job, victim

    def on_train_batch_begin(self, batch, logs=None):
        step, mark = self.job.global_step, self.case.folder / "killed"
        if step == 7 and self.case.index == self.victim and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while step == 9 and self.job.placement().workers[self.victim].state in ("lost", "left", "starting"):
            time.sleep(0.05)


def killed(case, victim=0):
    """By then the rate has been cut, and the best epoch and the best file are behind."""

    def script(trainer, model):
        name = "plain" if trainer is model else "ours"
        listed = [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=1.0, factor=0.5),
            callbacks.EarlyStopping(patience=4, min_delta=1.0, restore_best_weights=True),
            callbacks.ModelCheckpoint(case.folder / f"{name}-{{epoch}}.keras", save_best_only=True, mode="max"),
            callbacks.CSVLogger(case.folder / f"{name}.csv"),
            *([] if trainer is model else [Kill(case, trainer, victim)]),
        ]
        history = trainer.fit(X, Y, BATCH, 9, callbacks=listed, validation_data=(X, Y), **QUIET).history
        return history, trainer.evaluate(X, Y, BATCH, verbose=0)

    return case.compare(classifier, script, directory=case.folder / "run")


def another_killed(case):
    return killed(case, victim=case.cluster.num_workers - 1)


def chief_decides(case):
    """Only the chief's callbacks would cut the rate and stop."""

    def script(trainer, model):
        decides = trainer is model or trainer.is_chief
        listed = [
            callbacks.ReduceLROnPlateau("loss", patience=1 if decides else 9, min_delta=1.0),
            callbacks.EarlyStopping("loss", patience=2 if decides else 9, min_delta=1.0),
        ]
        history = trainer.fit(X, Y, BATCH, 9, callbacks=listed, **QUIET).history
        return history, 100 * float(model.optimizer.learning_rate)

    return case.compare(classifier, script)


def chief_stops_in_an_epoch(case):
    def script(trainer, model):
        def stop(number, logs):
            model.stop_training = int(model.optimizer.iterations) == 4

        callback = callbacks.LambdaCallback(on_train_batch_end=stop)
        callback.chief_only = True
        return trainer.fit(X, Y, BATCH, 9, callbacks=[callback], **QUIET).history, fit(trainer, model)

    return case.compare(classifier, script)


def shuffled_tf_data(case):
    """Each worker shuffles its own copy, under one seed, and anew in each epoch."""
    import tensorflow as tf

    def script(trainer, model):
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=3).batch(BATCH)
        return trainer.fit(dataset, epochs=3, **QUIET).history

    return case.compare(classifier, script)


def killed_on_cached_tf_data(case):
    """The first epoch fills the cache, and the restarted worker takes no batch of that one."""
    import tensorflow as tf

    def script(trainer, model):
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=3).batch(BATCH).cache()
        listed = [] if trainer is model else [Kill(case, trainer, victim=1)]
        return trainer.fit(dataset, epochs=5, callbacks=listed, validation_data=dataset, **QUIET).history

    return case.compare(classifier, script, directory=case.folder / "run")


def shards(case):
    """Each worker reads one file, so a batch has the next ten examples of both."""
    files = paceline.Shards([0, 20], lambda start: zip(X[start : start + 20], Y[start : start + 20], strict=True))
    rows = np.r_[0:10, 20:30, 10:20, 30:40]

    def script(trainer, model):
        data = (X[rows], Y[rows]) if trainer is model else (files, None)
        valid = data if trainer is model else files
        return trainer.fit(*data, BATCH, 2, validation_data=valid, **QUIET).history

    return case.compare(classifier, script)


def new_data(case):
    """The second day has more examples, and is run twice."""
    days, directory = [(X[:40], Y[:40]), VALID, VALID], case.folder / "run"
    for day in days:
        with case.job(model := classifier(), directory=directory) as job:
            history = job.fit(*day, BATCH, 2, **QUIET).history
    if case.index == 1:
        plain = classifier()
        histories = [plain.fit(*day, BATCH, 2, **QUIET).history for day in days[:2]]
        torch.save([histories[-1], plain.get_weights(), int(plain.optimizer.iterations)], case.folder / "plain")
    ours = [history, model.get_weights(), int(model.optimizer.iterations)]
    return {"ours": ours, "step": job.global_step, "examples": job.placement().workers}


def sets_weights(case):
    """By hand, and by the moving average at the end of each fit. The last checkpoint must have them too."""

    def script(trainer, model):
        first = fit(trainer, model)
        model.set_weights([weights / 2 for weights in model.get_weights()])
        return first, trainer.evaluate(X, Y, BATCH, verbose=0), fit(trainer, model)

    def make():
        return classifier(optimizers.SGD(0.3, momentum=0.5, use_ema=True, ema_momentum=0.7))

    outcome = case.compare(make, script, directory=case.folder / "run")
    saved = paceline.load_weights(case.folder / "run")["layers.1.kernel"]
    np.testing.assert_array_equal(saved, outcome["ours"][1][2])
    return outcome


def averaged_each_step(case):
    """With plain SGD, the mean of three steps on equal batches is one step on them all."""
    x, y, workers = X[:36], Y[:36], case.cluster.num_workers

    def script(trainer, model):
        size = 12 if trainer is model else 12 // workers
        first = trainer.fit(x, y, size, 2, validation_data=VALID, validation_batch_size=BATCH, **QUIET).history
        model.set_weights([weights / 2 for weights in model.get_weights()])
        return first, trainer.fit(x, y, size, **QUIET).history

    return case.compare(lambda: classifier(optimizers.SGD(0.3)), script)


def own_batches(case):
    """The update is on the workers' batches joined."""
    workers = case.cluster.num_workers

    def script(trainer, model):
        rows = slice(0, 6 * workers) if trainer is model else slice(6 * case.index, 6 * case.index + 6)
        histories = [trainer.fit(X[rows] * scale, Y[rows], epochs=2, **QUIET).history for scale in (1, 2)]
        return histories, trainer.train_on_batch(X[rows], Y[rows])

    return case.compare(classifier, script, local_data=True)


def fit_in_a_loop(case):
    net = keras.Sequential([keras.Input((1,)), models.dense(1)])
    net.compile(optimizers.SGD(0.05), "mse")
    rng, calls = np.random.default_rng(case.index), 0
    with case.job(net, directory=case.folder / "run", local_data=True, hooks=[hooks.StopAtStep(150)]) as job:
        while not job.should_stop:
            x = rng.normal(size=(8, 1))
            job.fit(x, 3 * x - 1, verbose=0)
            calls += 1
        steps = [job.global_step, int(net.optimizer.iterations)]
    return {"line": [weights.item() for weights in net.get_weights()], "steps": steps, "calls": calls}


def learns(case):
    """For strategies whose result depends on the workers' speeds, or that round gradients."""
    x, y = table(600)
    model = classifier(optimizers.Adam(0.01), layers.BatchNormalization(momentum=0.8))
    before = model.evaluate(x, y, 600, verbose=0)[0]
    with case.job(model) as job:
        history = job.fit(x, y, BATCH, 3, verbose=0).history
        scores = job.evaluate(x, y, 600, verbose=0)
    assert abs(scores[0] - model.evaluate(x, y, 600, verbose=0)[0]) < 1e-5
    return {
        "losses": [before, model.evaluate(x, y, 600, verbose=0)[0]],
        "history": history,
        "weights": model.get_weights(),
        "steps": [job.global_step, int(model.optimizer.iterations)],
    }


def noise(case):
    """On each worker's own batches. test_keras_slices.py has the noise of slices."""
    keras.utils.set_random_seed(0)
    model = classifier(None, layers.Dropout(0.5))
    with case.job(model, local_data=True) as job:
        job.fit(X, Y, BATCH, **QUIET)
        return {"mask": keras.ops.convert_to_numpy(model.layers[1](np.ones(64), training=True)).tolist()}


def refused(case, script, model=None):
    try:
        with case.job(model or classifier()) as job:
            script(job)
    except PacelineError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"error": ""}


def different_data(case):
    return refused(case, lambda job: job.fit(X + case.index, Y, BATCH, **QUIET))


def different_weights(case):
    def script(job):
        job.model.layers[0].bias.assign(np.full(8, case.index, "float32"))
        job.fit(X, Y, BATCH, **QUIET)

    return refused(case, script)


def generator(case):
    return refused(case, lambda job: job.fit((X, Y) for _ in range(3)))


def constraint(case):
    return refused(case, lambda job: None, classifier(kernel_constraint=keras.constraints.MaxNorm(1)))


class Forgetful(optimizers.SGD):
    def __init__(self, boost=1.0, **options):
        super().__init__(**options)
        self.boost = boost


def optimizer_with_hidden_settings(case):
    return refused(case, lambda job: None, classifier(Forgetful(2.0)))


def optimizer_that_servers_lack(case):
    return refused(case, lambda job: job.fit(X, Y, **QUIET), classifier(Forgetful()))


def resets_its_optimizer(case):
    """Gives the warnings of a plain fit, and of one whose callback sets the slots."""
    model, texts = classifier(optimizers.Adam()), []
    reset = callbacks.LambdaCallback(on_epoch_begin=lambda *_: [v.assign(v * 0) for v in model.optimizer.variables[2:]])
    with case.job(model) as job:
        for given in ([], [reset]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", paceline.PacelineWarning)
                job.fit(X, Y, callbacks=given, **QUIET)
            texts.append([str(each.message) for each in caught if each.category is paceline.PacelineWarning])
    return {"warnings": texts}


def stateful(case):
    model = keras.Sequential([keras.Input((2, 1), batch_size=4), layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    return refused(case, lambda job: None, model)


if __name__ == "__main__":
    for label in sys.argv[2:]:
        name, _, strategy = label.partition(":")
        case, began = Case(Path(sys.argv[1]) / label, strategy), time.process_time()
        case.folder.mkdir(exist_ok=True)
        torch.save(globals()[name](case), case.folder / f"worker-{case.index}")
        print(f"{label}: {time.process_time() - began:.1f} s", flush=True)
