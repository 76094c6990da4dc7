"""What differs between Keras's backends. Only the one in use is imported."""

from functools import cache

from paceline.errors import UsageError
from paceline.keras.backends.base import KerasBackend


@cache
def current() -> KerasBackend:
    """The adapter for the backend that Keras is using."""
    import keras

    match keras.config.backend():
        case "torch":
            from paceline.keras.backends.torch import TorchBackend

            return TorchBackend()
        case "tensorflow":
            from paceline.keras.backends.tensorflow import TensorFlowBackend

            return TensorFlowBackend()
        case "jax":
            from paceline.keras.backends.jax import JaxBackend

            return JaxBackend()
        case other:
            raise UsageError(f"Keras's {other} backend cannot train. Set KERAS_BACKEND to torch, tensorflow or jax.")
