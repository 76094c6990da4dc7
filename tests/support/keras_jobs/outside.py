"""Cases for one process, about what lies outside a model's variables and arrays: files, datasets and constants."""

import itertools
import warnings

import numpy as np
import pytest

import keras
import paceline
from keras import layers, optimizers
from keras_jobs import models
from keras_jobs.models import BATCH, assert_close, classifier, table
from paceline import MismatchError, PacelineWarning, UsageError, WarmStart, hooks
from paceline.keras import distribute

X, Y = table(40)
QUIET = {"verbose": 0, "shuffle": False}


class Scaled(layers.Layer):
    """It keeps a constant from its variable, and renews that where Keras tells such a layer to."""

    def build(self, shape):
        self.stored = self.add_weight((), "ones", trainable=False)
        self.factor = 1.0

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.factor = float(self.stored.numpy())

    def call(self, x):
        return x * self.factor


def normalizing(data=None, seed=0):
    model = classifier(optimizers.SGD(0.1), seed=seed, metrics=())
    model = keras.Sequential([keras.Input((5,)), layers.Normalization(), Scaled(), model])
    model.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    if data is not None:
        model.layers[0].adapt(data)
        model.layers[1].load_own_variables({"0": np.float32(0.5)})
    return model


def constants_follow_the_weights(folder):
    plain = normalizing(3 * X + 2)
    with distribute(normalizing(3 * X + 2), directory=folder) as job:
        job.fit(X, Y, BATCH, **QUIET)
    plain.fit(X, Y, BATCH, 2, **QUIET)
    for options, epochs in (({"warm_start": folder}, 1), ({"directory": folder}, 2)):
        model = normalizing(seed=1)
        model.predict(X, len(X), verbose=0)  # Its graph has the old constants.
        with distribute(model, **options) as job:
            job.fit(X, Y, BATCH, epochs, **QUIET)
        assert_close(model.predict(X, len(X), verbose=0), plain.predict(X, len(X), verbose=0))
    with distribute(model) as job:
        job.predict(X, len(X), verbose=0)
        model.layers[0].adapt(X)
        plain.layers[0].adapt(X)
        assert_close(job.predict(X, len(X), verbose=0), keras.ops.convert_to_numpy(plain(X)))


def a_layer_writes_its_kernel_under_a_custom_step(folder):
    class Normed(models.OwnStep):
        def __init__(self):
            super().__init__()
            self.middle = layers.SpectralNormalization(models.dense(8))

        def call(self, x):
            return self.last(self.middle(self.first(x), training=True))

    warnings.filterwarnings("ignore", "Gradients do not exist")
    plain = models.subclassed(Normed)
    plain.fit(X, Y, BATCH, **QUIET)
    with distribute(models.subclassed(Normed)) as job:
        job.fit(X, Y, BATCH, **QUIET)
    if keras.config.backend() != "jax":  # There, plain Keras also keeps nothing that this step's pass writes.
        assert np.abs(plain.middle.kernel.numpy() - models.subclassed(Normed).middle.kernel.numpy()).max() > 0.1
    assert_close(job.model.get_weights(), plain.get_weights())


def binned(boundaries):
    model = keras.Sequential([keras.Input((5,)), layers.Discretization(boundaries), models.dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def a_resume_needs_the_same_bins(folder):
    for name, options in (("shared", {}), ("own", {"local_data": True})):
        for _ in range(2):
            with distribute(binned([0.0, 1.0]), directory=folder / name, **options) as job:
                job.fit(X, Y, BATCH, **QUIET)
        refused = pytest.raises(MismatchError, match=r"layer discretization\w* has another vocabulary, or other bins")
        with refused, distribute(binned([0.0, 2.0]), directory=folder / name, **options) as job:
            job.fit(X, Y, BATCH, **QUIET)


def plain_fit_is_refused_while_the_job_is_open(folder):
    model, before = classifier(), classifier().get_weights()
    with distribute(model):
        for call in (model.fit, model.train_on_batch):
            with pytest.raises(UsageError, match=r"job\.fit"):
                call(X, Y)
        model.save(folder / "net.keras")
    assert_close(model.get_weights(), before, 0)
    with pytest.raises(ZeroDivisionError), distribute(model):
        raise ZeroDivisionError
    model.fit(X, Y, len(X), verbose=0)


def ragged_input_is_refused(folder):
    rows = [[1.0] * (1 + number % 5) for number in range(len(X))]
    objects = np.array(rows, object)
    kinds = [(rows, Y), (objects, Y), ({"a": objects}, Y), (models.Batches(objects, Y),), (lambda: [(objects, Y)],)]
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        ragged = tf.ragged.constant(rows)
        kinds += [(ragged, Y), (tf.data.Dataset.from_tensor_slices((ragged, Y)).batch(BATCH),)]
        kinds += [(tf.sparse.from_dense(X), Y)]
    with distribute(classifier()) as job:
        for data in kinds:
            for call, arguments in ((job.fit, data), (job.evaluate, data), (job.predict, data[:1])):
                with pytest.raises(UsageError, match=r"(ragged|sparse) input cannot be cut"):
                    call(*arguments, verbose=0)


class Reshuffling(models.Batches):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.generator = np.random.default_rng(4)

    def on_epoch_end(self):
        order = self.generator.permutation(len(self.x))
        self.x, self.y = self.x[order], self.y[order]


def a_pydataset_has_the_order_of_plain_fit(folder):
    for options in ({"epochs": 3}, {"epochs": 2, "steps_per_epoch": 4}):
        ours, plain = classifier(metrics=()), classifier(metrics=())
        with distribute(ours) as job:
            for trainer in (job, plain):
                trainer.fit(Reshuffling(*table(4 * BATCH)), verbose=0, **options)
        assert_close(ours.get_weights(), plain.get_weights())


def tf_datasets():
    """Each gives the same again when it is made anew. The options are for `fit`."""
    import tensorflow as tf

    def shuffled():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=3).batch(10)

    def noisy():
        tf.random.set_seed(1)
        return shuffled().map(lambda x, y: (x + tf.random.normal((10, 5)), y))

    return {
        "shuffled": (shuffled, {}),
        "cached": (lambda: shuffled().cache(), {}),
        "of unknown length": (lambda: shuffled().filter(lambda x, y: True), {}),
        "cached, of unknown length": (lambda: shuffled().filter(lambda x, y: True).cache(), {}),
        "in steps": (lambda: shuffled().cache().shuffle(4, seed=1), {"steps_per_epoch": 2}),
        "repeated": (lambda: shuffled().repeat(), {"steps_per_epoch": 3}),
        "noisy": (noisy, {}),
    }


def tf_data_has_the_order_of_plain_fit_and_resumes(folder):
    def script(trainer, make, options):
        dataset = make()
        for epochs in (2, 2):
            trainer.fit(dataset, epochs=epochs, **QUIET, **options)

    def make_model():
        return classifier(optimizers.SGD(0.3), metrics=())

    warnings.filterwarnings("ignore", "Your input ran out")
    differing = []
    for name, (make, options) in tf_datasets().items():
        plain, whole, resumed = make_model(), make_model(), make_model()
        script(plain, make, options)
        with distribute(whole) as job:
            script(job, make, options)
        stop = hooks.StopAtStep(last_step=job.global_step - 1)
        for model, listed in ((make_model(), [stop]), (resumed, [])):
            with distribute(model, directory=folder / name, hooks=listed) as job:
                script(job, make, options)
        # On the other backends, plain Keras draws for a batch that it builds the loss with.
        is_like_plain = name != "noisy" or keras.config.backend() == "tensorflow"
        for what, other in (("resumed", resumed), ("plain", plain if is_like_plain else whole)):
            if not np.allclose(whole.get_weights()[0], other.get_weights()[0], atol=1e-4):
                differing.append((name, what))
    assert not differing, differing


def new_data_in_an_old_directory(folder):
    """Each day is run twice, and trained on once. The second has as many examples as the first, the third more."""
    days = [table(count, seed) for seed, count in enumerate((40, 40, 60))]
    kinds = {
        "arrays": lambda x, y: {"x": x, "y": y, "batch_size": BATCH},
        "batches": lambda x, y: {"x": models.Batches(x, y)},
        "named": lambda x, y: {"x": Reshuffling(x, y)},
    }
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        kinds["tf"] = lambda *day: {"x": tf.data.Dataset.from_tensor_slices(day).shuffle(99, seed=1).batch(BATCH)}

    def fit(trainer, data, **options):
        rates = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else 0.05)
        return trainer.fit(**data, epochs=2, callbacks=[rates], **QUIET, **options).history

    for name, kind in kinds.items():
        plain = classifier(metrics=())
        for number, day in enumerate(days):
            expected = fit(plain, kind(*day))
            for _ in range(2):
                with distribute(model := classifier(metrics=()), directory=folder / name) as job:
                    assert_close(fit(job, kind(*day), version=str(number) if name == "named" else None), expected)
                assert_close(model.get_weights(), plain.get_weights())
                assert job.global_step == int(plain.optimizer.iterations)


def data_in_another_order_is_not_new(folder):
    def fit(seed, stop):
        data = Reshuffling(X, Y)
        data.generator = np.random.default_rng(seed)
        with distribute(classifier(metrics=()), directory=folder, hooks=[hooks.StopAtStep(last_step=stop)]) as job:
            job.fit(data, epochs=3, verbose=0)
        return job.global_step

    assert [fit(1, stop=3), fit(2, stop=99)] == [3, 6]
    with pytest.warns(PacelineWarning, match="version="):
        assert fit(3, stop=99) == 6


def shards(folder):
    files = {"a": slice(0, 20), "empty": slice(0, 0), "b": slice(20, 40)}
    single = paceline.Shards(list(files), lambda name: zip(X[files[name]], Y[files[name]], strict=True))
    batched = paceline.Shards(list(files), lambda name: [(X[files[name]], Y[files[name]])], batched=True)
    inputs = paceline.Shards(list(files), lambda name: iter(X[files[name]]))
    weights = {"class_weight": {0: 2.0}} | QUIET
    plain = classifier()
    expected = plain.fit(X, Y, 10, 2, validation_data=(X, Y), **weights).history
    for data, local in itertools.product((single, batched), (False, True)):
        with distribute(model := classifier(), local_data=local) as job:
            assert_close(job.fit(data, batch_size=10, epochs=2, validation_data=data, **weights).history, expected)
            assert_close(job.predict(inputs, 10, verbose=0), plain.predict(X, 10, verbose=0))
            with pytest.raises(UsageError, match="cannot have a number of steps"):
                job.fit(data, steps_per_epoch=2)
        assert_close(model.get_weights(), plain.get_weights())


class Tower(keras.Model):
    """With layers in attributes, a list, a dict and another model. Kernels of one shape must not be mixed up."""

    def __init__(self):
        super().__init__()
        self.last = models.dense(3, "softmax")
        self.stack = [models.dense(5), layers.LayerNormalization(), models.dense(5)]
        self.named = {"z": models.dense(5), "a": keras.Sequential([models.dense(5)])}
        self.normed = layers.BatchNormalization()
        self.gain = self.add_weight((5,), "ones")

    def call(self, x):
        for layer in (*self.stack, *self.named.values()):
            x = layer(x)
        return self.last(self.normed(x) * self.gain)


def tower(seed):
    model = Tower()
    model(X[:2])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_weights)
    return models.started(model, seed)


def square(seed, classes=3):
    inputs = keras.Input((5,))
    shared = models.dense(5)
    hidden = layers.GRU(5)(layers.Reshape((5, 1))(shared(models.dense(5)(shared(inputs)))))
    model = keras.Model(inputs, models.dense(classes, "softmax")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_weights)
    return models.started(model, seed)


def assert_starts_from(source, model, expected):
    distribute(model, warm_start=source).close()
    assert_close(model.get_weights(), expected, 0)
    assert int(model.optimizer.iterations) == 0


def warm_start_from_keras_files(folder):
    for make, name in itertools.product((tower, square), ("net.keras", "net.weights.h5")):
        saved = make(1)
        saved.optimizer.iterations.assign(7)
        (saved.save if name.endswith("keras") else saved.save_weights)(folder / name)
        assert_starts_from(folder / name, make(2), saved.get_weights())
    wider = square(2, classes=4)
    with pytest.raises(MismatchError, match=r"layers\.3\.kernel from layers/dense_2/vars/0.*shape"):
        distribute(wider, warm_start=folder / "net.keras")
    expected = [*saved.get_weights()[:-2], *wider.get_weights()[-2:]]
    assert_starts_from(WarmStart(folder / "net.keras", exclude="layers.3"), wider, expected)

    adapted = classifier(seed=2)
    adapted.layers[0].enable_lora(2)
    adapted.compile("sgd", "sparse_categorical_crossentropy")
    (saved := classifier(seed=1)).save(folder / "net.keras")
    distribute(adapted, warm_start=folder / "net.keras").close()
    assert_close(*(keras.ops.convert_to_numpy(model(X)) for model in (adapted, saved)))


def looking_up(vocabulary):
    lookup = layers.IntegerLookup(vocabulary=vocabulary)
    model = keras.Sequential([keras.Input((), dtype="int64"), lookup, layers.Embedding(4, 3), layers.Softmax()])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def repeated_ids_on_tensorflow(folder):
    """Times one, a table's gradient is dense there too."""

    class Summed(layers.Embedding):
        def call(self, ids):
            return keras.ops.take(self.embeddings * 1.0, ids, axis=0)

    def make(kind, optimizer):
        model = keras.Sequential([keras.Input((), dtype="int32"), kind(3, 3), layers.Softmax()])
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return models.started(model)

    for optimizer, like in (("sgd", layers.Embedding), ("adam", Summed)):
        plain = make(like, optimizer)
        plain.fit(Y[::-1], Y, BATCH, **QUIET)
        with warnings.catch_warnings(record=True) as heard, distribute(make(layers.Embedding, optimizer)) as job:
            warnings.simplefilter("always")
            job.fit(Y[::-1], Y, BATCH, **QUIET)
        assert_close(job.model.get_weights(), plain.get_weights(), 1e-6)
        differs = optimizer == "adam" and keras.config.backend() == "tensorflow"
        assert sum("each use of an id" in str(warning.message) for warning in heard) == differs


def warm_start_from_tensorflow(folder):
    """Only TensorFlow's backend can write these. The others read what a `tf.Module` of the same form has saved."""
    import tensorflow as tf

    if keras.config.backend() != "tensorflow":
        saved, module = classifier(seed=1), tf.Module()
        for number, layer in enumerate(saved.layers):
            parts = {name: tf.Variable(getattr(layer, name).numpy()) for name in ("kernel", "bias")}
            setattr(module, f"layer_with_weights-{number}", tf.train.Checkpoint(**parts))
        assert_starts_from(tf.train.Checkpoint(net=module).save(f"{folder}/old"), classifier(), saved.get_weights())
        return
    for make in (tower, square, lambda seed: classifier(seed=seed)):
        saved = make(1)
        for checkpoint in (
            tf.train.Checkpoint(saved),
            tf.train.Checkpoint(step=tf.Variable(1), optimizer=saved.optimizer, net=saved),
            tf.train.Checkpoint(average=make(3), model=saved),
        ):
            assert_starts_from(checkpoint.save(f"{folder}/ckpt"), make(2), saved.get_weights())
    saved.export(folder / "exported", verbose=False)
    assert_starts_from(folder / "exported", make(2), saved.get_weights())
    with pytest.raises(MismatchError, match="several models like this one: a and b"):
        distribute(make(2), warm_start=tf.train.Checkpoint(a=saved, b=make(3)).save(f"{folder}/two"))

    looking_up([5, 6, 7]).save(folder / "words.keras")
    with warnings.catch_warnings(action="error", category=PacelineWarning):
        distribute(looking_up([5, 6, 7]), warm_start=folder / "words.keras").close()
    with pytest.warns(PacelineWarning, match="another vocabulary"):
        distribute(looking_up([7, 6, 5]), warm_start=folder / "words.keras").close()
