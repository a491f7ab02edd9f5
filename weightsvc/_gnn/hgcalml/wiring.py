"""Which layer is called on what. Saved files hold this, as `get_config` gives it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._gnn.hgcalml.layers.features import PassThrough


def tensor_name(layer: str, call: int, output: int) -> str:
    """Name an output of a layer's nth call. Nested outputs count flat."""
    return f"{layer}/{call}/{output}"


def _call_of(tensor: str) -> str:
    return tensor.rpartition("/")[0]


class Call(NamedTuple):
    layer: str
    number: int
    # Names of tensors, nested as the layer takes them.
    arguments: Any

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.number}"


class Wiring:
    def __init__(
        self,
        inputs: Mapping[str, Mapping[str, Any]],
        layers: Sequence[Any],
        calls: Sequence[Call],
        outputs: Any,
        replaced: Sequence[str] = (),
    ) -> None:
        """`inputs` gives each one's shape and dtype. Each of `calls` comes after those that it needs."""
        self.inputs = inputs
        self.layers = {layer.name: layer for layer in layers}
        self.calls = calls
        # HGCalML's classes for which one of another name stands, without the original's settings.
        self.replaced = sorted(replaced)
        # Names of tensors, nested as the model returns them.
        self.outputs = outputs
        self._names: dict[int, str] = {}
        self._inputs_behind = {_call_of(tensor_name(name, 0, 0)): {name} for name in inputs}
        for call in calls:
            behind = (self._inputs_behind[_call_of(tensor)] for tensor in tf.nest.flatten(self._needed(call)))
            self._inputs_behind[call.name] = set().union(*behind)

    def connect(self) -> tuple[dict[str, Any], Any]:
        """Build the layers, and return the symbolic inputs and outputs of a Functional model."""
        inputs = {
            name: keras.Input(batch_shape=tuple(spec["shape"]), dtype=spec["dtype"], name=name)
            for name, spec in self.inputs.items()
        }
        tensors = {tensor_name(name, 0, 0): tensor for name, tensor in inputs.items()}
        for call in self.calls:
            try:
                tensors |= self._results(call, call.arguments, tensors)
            except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
                raise FormatError(
                    f"weightsvc cannot call the {type(self.layers[call.layer]).__name__} {call.layer!r} on "
                    f"{call.arguments}. It may be a variant that weightsvc does not implement. {error}"
                ) from error
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        used = set(tf.nest.flatten([self.outputs, [call.arguments for call in self.calls]]))
        # Keras refuses an input that leads nowhere.
        connected = {name: tensor for name, tensor in inputs.items() if tensor_name(name, 0, 0) in used}
        return connected, tf.nest.map_structure(tensors.__getitem__, self.outputs)

    def lacking(self, given: Collection[str]) -> dict[str, list[str]]:
        """Map each output that cannot be computed from the inputs given to those that it lacks."""
        lacks = {
            key: sorted(
                {name for tensor in tensors for name in self._inputs_behind[_call_of(tensor)]} - {*given}
            )
            for key, tensors in self._tensors_by_output().items()
        }
        return {key: names for key, names in lacks.items() if names}

    def computed_outputs(self) -> set[str]:
        """The outputs that are more than an input handed back."""
        inputs = {tensor_name(name, 0, 0) for name in self.inputs}
        return {key for key, tensors in self._tensors_by_output().items() if not inputs.issuperset(tensors)}

    def run(self, inputs: Mapping[str, Any], without: Collection[str]) -> Any:
        """Compute the model's outputs, apart from those named in `without`."""
        outputs = {k: v for k, v in self.outputs.items() if k not in without} if without else self.outputs
        return self.compute(outputs, inputs)

    def name_of(self, symbolic: Any) -> str:
        """Return the name of a symbolic tensor that `connect` has made."""
        return self._names[id(symbolic)]

    def compute(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        """Call only the layers that the named tensors need, and let go of each tensor after its last use."""
        uses = Counter(tf.nest.flatten(outputs))
        calls, wanted = [], set(map(_call_of, uses))
        for call in reversed(self.calls):
            if call.name in wanted:
                calls.append(call)
                uses.update(needed := tf.nest.flatten(self._needed(call)))
                wanted.update(map(_call_of, needed))

        tensors = {tensor_name(name, 0, 0): tensor for name, tensor in inputs.items()}
        for call in reversed(calls):
            tensors |= self._results(call, self._needed(call), tensors)
            uses.subtract(tf.nest.flatten(self._needed(call)))
            tensors = {name: tensor for name, tensor in tensors.items() if uses[name]}
        return tf.nest.map_structure(tensors.__getitem__, outputs)

    def get_config(self) -> dict[str, Any]:
        return {
            # As lists, since the order of a mapping may not survive.
            "inputs": [{"name": name, **spec} for name, spec in self.inputs.items()],
            "layers": [keras.saving.serialize_keras_object(layer) for layer in self.layers.values()],
            "calls": [call._asdict() for call in self.calls],
            "outputs": self.outputs,
            "replaced": self.replaced,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any) -> "Wiring":
        replaced = config["replaced"]
        if own := [name for name in replaced if keras.saving.get_registered_object(name, custom_objects)]:
            raise FormatError(
                f"This model was saved with weightsvc's stand-in for {abridge(own)}. To use your own class, "
                "load HGCalML's file with it."
            )
        inputs = {spec["name"]: {"shape": spec["shape"], "dtype": spec["dtype"]} for spec in config["inputs"]}
        layers = [_deserialized(entry, custom_objects) for entry in config["layers"]]
        return cls(inputs, layers, [Call(**call) for call in config["calls"]], config["outputs"], replaced)

    def _needed(self, call: Call) -> Any:
        is_cut = isinstance(self.layers[call.layer], PassThrough) and isinstance(call.arguments, list)
        return call.arguments[:1] if is_cut else call.arguments

    def _results(self, call: Call, arguments: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        results = self.layers[call.layer](tf.nest.map_structure(tensors.__getitem__, arguments))
        return {
            tensor_name(call.layer, call.number, at): out for at, out in enumerate(tf.nest.flatten(results))
        }

    def _tensors_by_output(self) -> dict[str, list[str]]:
        outputs = self.outputs if isinstance(self.outputs, Mapping) else {"": self.outputs}
        return {key: tf.nest.flatten(tensors) for key, tensors in outputs.items()}


def _deserialized(entry: dict[str, Any], custom_objects: Any) -> Any:
    """A user's class of the same name wins over ours. Layers are built as they are connected."""
    if keras.saving.get_registered_object(entry["class_name"], custom_objects):
        entry = {**entry, "registered_name": entry["class_name"], "module": None}
    return keras.saving.deserialize_keras_object({**entry, "build_config": None}, custom_objects)
