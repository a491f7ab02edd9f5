"""What all of HGCalML's layers share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras

from weightsvc._frameworks.keras.integer_outputs import Meaning, same_as
from weightsvc._gnn.layers.on_tensorflow import on_tensorflow
from weightsvc._gnn.precision import turn_tf32_off


class HgcalmlLayer(keras.layers.Layer):  # type: ignore[misc]
    """A subclass declares its settings as data, and computes in `apply`. Saved files hold its name."""

    # What it takes, each with its default, or with ... if it has none.
    SETTINGS: ClassVar[Mapping[str, Any]] = {}
    # The settings of the original that make no difference at inference.
    IDLE_SETTINGS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        keras.saving.register_keras_serializable("weightsvc")(cls)

    def __init__(self, **keywords: Any) -> None:
        settings = {name: keywords.pop(name, default) for name, default in self.SETTINGS.items()}
        super().__init__(**keywords)
        turn_tf32_off()
        self.supports_jit = False
        for name, value in settings.items():
            setattr(self, name, value)

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        """Name those of its own settings whose values it does not implement."""
        return []

    def build(self, input_shape: Any) -> None:
        """Without this, Keras would trace the layer just to look for weights."""

    @on_tensorflow
    def call(self, inputs: Any) -> Any:
        return self.apply(*inputs) if isinstance(inputs, list | tuple) else self.apply(inputs)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        """Say what an integer output holds, so that batches can be joined. Most layers only move values."""
        return same_as(inputs[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.SETTINGS}}
