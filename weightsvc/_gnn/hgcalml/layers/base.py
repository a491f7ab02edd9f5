"""The base class of our ports of HGCalML's layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras

from weightsvc._frameworks.keras.event_batches import Meaning, same_as
from weightsvc._gnn.layers.common import on_tensorflow, turn_tf32_off

# In SETTINGS, this stands for the default of a setting that has none.
REQUIRED = object()


class HgcalmlLayer(keras.layers.Layer):  # type: ignore[misc]
    """A layer that declares its settings as data, and computes in `apply`, which gets each input by itself.

    Every subclass is registered with Keras under its own name, which saved files hold.
    """

    # The settings that the layer takes, with their defaults. Each becomes an attribute.
    SETTINGS: ClassVar[Mapping[str, Any]] = {}
    # The settings of the original that make no difference at inference.
    IGNORED_SETTINGS: ClassVar[tuple[str, ...]] = ()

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
        """Return the names of those of SETTINGS whose values the layer does not implement."""
        return []

    def build(self, input_shape: Any) -> None:
        """Build nothing. Without this method, Keras would trace the layer just to look for weights."""

    @on_tensorflow
    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, list | tuple):
            return self.apply(*inputs)
        return self.apply(inputs)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        """Say what an integer output holds, so that batches can be joined. Most layers only move values."""
        return same_as(inputs[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.SETTINGS}}
