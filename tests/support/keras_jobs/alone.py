"""Cases for one process. Each compares a job with plain Keras, or meets a refusal."""

import warnings
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import keras
import paceline
from keras import callbacks, layers, optimizers
from keras_jobs import models
from keras_jobs.models import BATCH, assert_close, classifier, table
from paceline import MismatchError, UsageError, hooks
from paceline.keras import distribute

X, Y = table()
VALID = table(17, seed=5)
QUIET = {"verbose": 0, "shuffle": False}


def same_fit(make, *data, tolerance=1e-4, **options):
    """Fits twins, and gives them. Options that are functions make a fresh value for each."""

    def fresh():
        return QUIET | {name: value() if callable(value) else value for name, value in options.items()}

    plain, ours = make(), make()
    expected = plain.fit(*data, **fresh())
    with distribute(ours) as job:
        history = job.fit(*data, **fresh())
        assert_close(ours.get_weights(), plain.get_weights(), tolerance)
    assert history is ours.history and history.epoch == expected.epoch
    assert_close(history.history, expected.history, tolerance)
    assert_close(ours.get_weights(), plain.get_weights(), tolerance)
    assert int(ours.optimizer.iterations) == int(plain.optimizer.iterations)
    return ours, plain


def fit_evaluate_predict_and_train_on_batch(folder):
    """With dropout and batch normalization, which alone must draw and average as Keras does."""

    def make():
        middle = layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3, seed=3)
        return classifier(None, *middle, metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)])

    def use(trainer):
        first = trainer.fit(X, Y, 16, 2, validation_split=0.25, class_weight={0: 2.0, 2: 0.5}, **QUIET).history
        second = trainer.fit(X[:32], Y[:32], 16, 5, initial_epoch=3, **QUIET)
        return [
            first, second.history, second.epoch,
            trainer.train_on_batch(X[:16], Y[:16], return_dict=True),
            trainer.evaluate(X[:11], Y[:11], 16, verbose=0),
            trainer.evaluate(X[:11], Y[:11], 16, verbose=0, return_dict=True),
            trainer.predict(X[:11], verbose=0),
        ]  # fmt: skip

    ours, plain = make(), make()
    with distribute(ours) as job:
        assert_close(use(job), use(plain))
        assert job.global_step == int(ours.optimizer.iterations) == 9
        assert list(job.state_dict())[:2] == ["layers.0.kernel", "layers.0.bias"]
    ours.save(folder / "net.keras")
    loaded = keras.saving.load_model(folder / "net.keras")
    assert_close(loaded.get_weights(), plain.get_weights())
    assert_close([v.numpy() for v in loaded.optimizer.variables], [v.numpy() for v in plain.optimizer.variables])
    assert_close(ours.train_on_batch(X[:16], Y[:16]), plain.train_on_batch(X[:16], Y[:16]))
    with pytest.raises(UsageError, match="closed"):
        job.fit(X, Y)


def compiled_by_xla(folder):
    """With weights that a pass writes: a layer's statistics, and a kernel that is trained too."""

    def make():
        model = classifier(None, layers.BatchNormalization(momentum=0.5), layers.SpectralNormalization(models.dense(4)))
        model.compile(optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy", jit_compile=jit)
        return model

    jit = keras.config.backend() != "torch"
    same_fit(make, X[:40], Y[:40], batch_size=BATCH, epochs=2)


def unseeded_draws(folder):
    """Keras's global generator is seeded for each slice, whether or not the script has drawn from it before."""
    in_layer = keras.config.backend() != "jax"  # There Keras refuses such a draw.

    class Noise(layers.Layer):
        def call(self, x, training=False):
            return x + keras.random.normal((8,)) if training and in_layer else x

    def outcome(draws_first):
        keras.utils.set_random_seed(1)
        if draws_first:
            keras.random.normal((1,))
        model = classifier(optimizers.SGD(0.1), Noise())
        with distribute(model, slices=2) as job:
            job.fit(X[:40], Y[:40], BATCH, **QUIET)
            return model.get_weights(), keras.ops.convert_to_numpy(keras.random.normal((3,)))

    assert_close(outcome(False), outcome(True))


def several_inputs_and_outputs(folder):
    x, y, weights = models.texts()
    x, y, weights = keras.tree.map_structure(lambda array: array[:40], (x, y, weights))
    ours, plain = same_fit(models.tagger, x, y, BATCH, 2, sample_weight=weights)
    with distribute(ours) as job:
        assert_close(job.predict(x, BATCH, verbose=0), plain.predict(x, BATCH, verbose=0))


def kinds_of_data(folder):
    x, y = X[:40], Y[:40]

    def endless():
        while True:
            yield from ((x[:BATCH], y[:BATCH]), (x[BATCH:], y[BATCH:]))

    kinds = [
        (lambda: models.Batches(x, y), {}),
        (lambda: DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), BATCH), {}),
        (lambda: models.Batches(x, y), {"steps_per_epoch": 1}),
        (lambda: x, {"y": y, "batch_size": BATCH, "steps_per_epoch": 1}),
    ]
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)
        kinds += [(lambda: dataset, {}), (dataset.repeat, {"steps_per_epoch": 3})]
    ours, plain = classifier(), classifier()
    with distribute(ours) as job:
        for make, options in kinds:
            options |= QUIET | {"epochs": 3, "validation_data": models.Batches(x, y), "validation_freq": 2}
            assert_close(job.fit(make(), **options).history, plain.fit(make(), **options).history)
        # Plain Keras reads ahead of a generator, and loses those batches.
        job.fit(endless(), steps_per_epoch=3, epochs=2, verbose=0)
        plain.fit(x, y, BATCH, 3, **QUIET)
        assert_close(
            job.evaluate(endless(), steps=1, verbose=0), plain.evaluate(x[:BATCH], y[:BATCH], BATCH, verbose=0)
        )
    assert_close(ours.get_weights(), plain.get_weights())


def shuffles_every_epoch_anew(folder):
    class Noting(models.Batches):
        def __getitem__(self, index):
            read[-1].append(index)
            return super().__getitem__(index)

        def on_epoch_begin(self):
            read.append([])

    read = []
    with distribute(classifier()) as job:
        for _ in range(2):
            job.fit(Noting(*table(8 * BATCH)), epochs=2, verbose=0)
    assert len({tuple(epoch) for epoch in read}) == 4
    assert all(sorted(epoch) == list(range(8)) for epoch in read)


def moving_average_and_accumulation(folder):
    def make():
        options = {"use_ema": True, "ema_momentum": 0.7, "gradient_accumulation_steps": 2, "global_clipnorm": 0.1}
        return classifier(optimizers.SGD(0.5, **options), kernel_constraint=keras.constraints.MaxNorm(0.8))

    same_fit(make, X[:40], Y[:40], 10, 2, validation_data=VALID, callbacks=lambda: [callbacks.SwapEMAWeights()])


def mixed_precision(folder):
    def make():
        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            return classifier(optimizers.SGD(0.2))
        finally:
            keras.mixed_precision.set_global_policy("float32")

    ours, _ = same_fit(make, X[:40], Y[:40], BATCH, 2, tolerance=2e-3)
    assert isinstance(ours.optimizer, optimizers.LossScaleOptimizer)


def missing_gradients_and_frozen_layers(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        same_fit(models.subclassed, X[:40], Y[:40], BATCH, 2)


def custom_train_step(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        same_fit(lambda: models.subclassed(models.OwnStep), X, Y, len(X), 3)


def callbacks_and_weights_that_the_script_sets(folder):
    def use(trainer, model, name):
        batches = []
        listed = [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=1.0, factor=0.5),
            callbacks.EarlyStopping(patience=2, min_delta=1.0, restore_best_weights=True),
            callbacks.LambdaCallback(on_train_batch_end=lambda number, logs: batches.append((number, logs))),
            callbacks.ModelCheckpoint(folder / f"{name}.weights.h5", save_weights_only=True),
            callbacks.CSVLogger(folder / f"{name}.csv"),
        ]
        valid = (X[:BATCH], Y[:BATCH])
        history = trainer.fit(X[:40], Y[:40], BATCH, 9, callbacks=listed, validation_data=valid, shuffle=False).history
        results = [history, batches, model.get_weights(), trainer.evaluate(*valid)]
        model.set_weights([weights / 2 for weights in model.get_weights()])
        results += [trainer.fit(X[:40], Y[:40], BATCH, **QUIET).history, model.get_weights()]
        model.load_weights(folder / f"{name}.weights.h5")
        results += [trainer.fit(X[:40], Y[:40], BATCH, **QUIET).history, model.get_weights()]
        return [*results, np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)]

    ours, plain = classifier(), classifier()
    with distribute(ours) as job:
        results = use(job, ours, "ours")
    assert len(results[0]["loss"]) == 3
    assert_close(results, use(plain, plain, "plain"))


def resumes_and_reruns(folder):
    """It is stopped in the third epoch, after the best one and a cut of the rate; then finished; then run again."""

    def script(trainer, model, name):
        model.set_weights([weights * 0.9 for weights in model.get_weights()])
        listed = [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=1.0, factor=0.5),
            callbacks.EarlyStopping(patience=3, min_delta=1.0, restore_best_weights=True),
            callbacks.CSVLogger(folder / f"{name}.csv"),
        ]
        valid = (X[:BATCH], Y[:BATCH])
        return trainer.fit(X[:40], Y[:40], BATCH, 9, callbacks=listed, validation_data=valid, **QUIET).history

    class Crash(paceline.Hook):
        def between_steps(self, session):
            if session.global_step == 5:
                session.save()
                raise KeyboardInterrupt

    plain = classifier()
    expected = script(plain, plain, "plain")
    with pytest.raises(KeyboardInterrupt), distribute(model := classifier(), directory=folder, hooks=Crash()) as job:
        script(job, model, "ours")
    for steps in (3, 0):
        with distribute(model := classifier(seed=7), directory=folder) as job:
            assert_close(script(job, model, "ours"), expected)
        assert job.local_step == steps and job.global_step == int(model.optimizer.iterations) == 8
        assert_close(model.get_weights(), plain.get_weights())
        logs = [np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1) for name in ("ours", "plain")]
        assert_close(*logs)
    assert_close(paceline.load_weights(folder)["layers.1.bias"].numpy(), plain.get_weights()[-1])

    for options in ({"directory": folder, "checkpoint": "latest"}, {"warm_start": folder}):
        with distribute(model := classifier(seed=7), **options):
            assert_close(model.get_weights(), plain.get_weights())
    with pytest.raises(MismatchError, match="saved optimizer is Adam"):
        distribute(classifier("sgd"), directory=folder)
    with pytest.raises(MismatchError, match="initial_epoch"), distribute(classifier(), directory=folder) as job:
        job.fit(X[:40], Y[:40], BATCH, 9, initial_epoch=4, **QUIET)


def hooks_beside_callbacks(folder):
    class Noting(paceline.Hook):
        def after_step(self, session, step):
            metrics.append(session.training_metrics(self))

        def after_evaluate(self, session, name, scores):
            seen.append((scores, model.get_weights()))

    seen, metrics, model, plain = [], [], classifier(), classifier()
    valid = (X[:BATCH], Y[:BATCH])
    listed = [hooks.Evaluate(valid, BATCH, every_steps=2), hooks.StopAtStep(last_step=3), Noting()]
    with distribute(model, hooks=listed) as job:
        assert job.fit(X[:40], Y[:40], BATCH, 5, **QUIET).epoch == [0, 1]
        assert job.should_stop and job.global_step == 3
        assert job.fit(X[:40], Y[:40], BATCH, 5, **QUIET).history == {}
    plain.fit(X[:40], Y[:40], BATCH, **QUIET)
    assert_close(seen[0], (plain.evaluate(*valid, verbose=0, return_dict=True), plain.get_weights()))
    assert_close(metrics[2]["accuracy"], plain.train_on_batch(*valid)[1])


def terminates_on_nan(folder):
    x = X[:40].copy()
    x[25] = np.nan
    with distribute(model := classifier()) as job:
        history = job.fit(x, Y[:40], BATCH, 5, callbacks=[callbacks.TerminateOnNaN()], **QUIET)
    assert history.epoch == [0] and all(np.isfinite(weights).all() for weights in model.get_weights())


def refusals_of_models_and_options(folder):
    unbuilt, uncompiled = keras.Sequential([models.dense(1)]), keras.Sequential([keras.Input((1,)), models.dense(1)])
    unbuilt.compile("sgd", "mse")
    with_two = classifier()
    with_two.critic_optimizer = optimizers.SGD()
    growing = classifier(optimizers.LossScaleOptimizer(optimizers.SGD(), dynamic_growth_steps=5))
    model = classifier()
    for subject, options, text in [
        (unbuilt, {}, "keras.Input"),
        (uncompiled, {}, "model.compile"),
        (torch.nn.Linear(1, 1), {}, "paceline.Session"),
        (with_two, {}, "critic_optimizer"),
        (growing, {}, "dynamic_growth_steps"),
        (model, {"precision": "bf16"}, "set_global_policy"),
        (model, {"accumulate": 2}, "gradient_accumulation_steps"),
        (model, {"directroy": "runs"}, "no option `directroy`"),
        (model, {"local_data": "yes"}, "local_data"),
    ]:
        with pytest.raises(UsageError, match=text):
            distribute(subject, **options)


def refusals_of_calls(folder):
    with closing(distribute(model := classifier())) as job:
        for arguments, options, text in [
            ((X, Y), {"callbacks": [callbacks.BackupAndRestore(str(folder))]}, "directory="),
            ((X, Y), {"callbacks": [hooks.Log()]}, "hooks="),
            ((X, Y), {"class_weight": [1, 2]}, "class_weight"),
            ((X, Y), {"class_weight": {0: 1}, "sample_weight": np.ones(len(X))}, "sample_weight"),
            ((X, Y), {"validation_split": 0.999}, "validation_split"),
            ((X, Y), {"validation_data": VALID, "validation_freq": 0}, "validation_freq"),
            ((X, Y), {"steps_per_epoch": 0}, "steps"),
            ((X, Y), {"batch_size": "32"}, "batch_size"),
            ((models.Batches(X, Y), Y), {}, "y and sample_weight"),
            ((models.Batches(X, Y),), {"validation_split": 0.2}, "validation_data"),
        ]:
            with pytest.raises(UsageError, match=text):
                job.fit(*arguments, verbose=0, **options)
        with pytest.raises(paceline.DataError, match="different lengths"):
            job.fit(X, Y[:5])
        model.compile(model.optimizer, "sparse_categorical_crossentropy", metrics=["sparse_categorical_crossentropy"])
        assert_close(*job.evaluate(X, Y, len(X), verbose=0))
        model.optimizer.beta_1 = 0.5
        with pytest.raises(UsageError, match="settings have changed"):
            job.fit(X, Y, verbose=0)
        model.layers[0].trainable = False
        with pytest.raises(UsageError, match="other trainable weights"):
            job.fit(X, Y, verbose=0)
        model.compile("sgd", "sparse_categorical_crossentropy")
        with pytest.raises(UsageError, match="another optimizer"):
            job.fit(X, Y, verbose=0)
        assert job.global_step == 0
    frozen = model.get_weights()[0]
    with distribute(model) as job:  # The way out that those errors name.
        job.fit(X, Y, len(X), verbose=0)
    assert job.global_step == 1 and (model.get_weights()[0] == frozen).all()


def refusals_of_steps_and_metrics(folder):
    class Twice(models.OwnStep):
        def update(self, gradients):
            for _ in range(2):
                super().update(gradients)

        def stateless_update(self, slots, gradients, trained):
            super().stateless_update(slots, gradients, trained)
            return super().stateless_update(slots, gradients, trained)

    class Clamping(models.OwnStep):
        def update(self, gradients):
            super().update(gradients)
            self.last.bias.assign(self.last.bias * 0.5)

        def stateless_update(self, slots, gradients, trained):
            trained, slots = super().stateless_update(slots, gradients, trained)
            return [value * 0.5 if value.shape == (3,) else value for value in trained], slots

    class Largest(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_variable((), "zeros", name="value")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y_pred)))

        def result(self):
            return self.value.value

    for model, text in [
        (models.subclassed(Twice), "made 2 updates"),
        (models.subclassed(Clamping), "changes layers.1.bias itself"),
        (classifier(metrics=[Largest()]), "largest.* is not a sum"),
    ]:
        before = model.get_weights()
        with distribute(model) as job, pytest.raises(UsageError, match=text):
            job.fit(X, Y, verbose=0)
        assert_close(model.get_weights(), before, 0)
