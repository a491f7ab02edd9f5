"""The graph of a rebuilt HGCalML model: which layer is called on which tensors.

Keras's own Functional model always needs all inputs, and runs all layers. With the graph at hand, DictModel
runs only the layers that its outputs need, and so does without the inputs that feed only losses.

A call is named "layer/number", and a tensor "layer/number/output". An input of the model counts as the first
output of the first call of its name. Saved files hold these names, in what `get_config` returns.
"""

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


def call_of(tensor: str) -> str:
    """Return the name of the call that makes a tensor."""
    return tensor.rpartition("/")[0]


def _input_tensor(name: str) -> str:
    return tensor_name(name, 0, 0)


class Call(NamedTuple):
    """One call of a layer. A shared layer has several, which `number` counts."""

    layer: str
    number: int
    # Names of tensors, nested as the layer takes them.
    arguments: Any

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.number}"


class Wiring:
    """A model's inputs, layers, calls and outputs.

    Args:
        inputs: The "shape" and the "dtype" of each input, by its name.
        layers: The layers, which `connect` builds.
        calls: The calls of those layers, each after the calls that it needs.
        outputs: Names of tensors, nested as the model returns them.
        replaced: HGCalML's classes that have become a class of another name, which lacks their settings.
    """

    def __init__(
        self,
        inputs: Mapping[str, Mapping[str, Any]],
        layers: Sequence[Any],
        calls: Sequence[Call],
        outputs: Any,
        replaced: Collection[str] = (),
    ) -> None:
        self.inputs = inputs
        self.layers = {layer.name: layer for layer in layers}
        self.calls = calls
        self.outputs = outputs
        self.replaced = sorted(replaced)
        # The names of the symbolic tensors that `connect` has made, by their ids.
        self._names: dict[int, str] = {}
        # For each call, the inputs of the model that it needs.
        self._inputs_of_call = {call_of(_input_tensor(name)): {name} for name in inputs}
        for call in calls:
            self._inputs_of_call[call.name] = self._inputs_needed_for(self._needed_arguments(call))

    def connect(self) -> tuple[dict[str, Any], Any]:
        """Build the layers, and return the symbolic inputs and outputs of a Functional model."""
        inputs = {
            name: keras.Input(batch_shape=tuple(spec["shape"]), dtype=spec["dtype"], name=name)
            for name, spec in self.inputs.items()
        }
        tensors = {_input_tensor(name): tensor for name, tensor in inputs.items()}
        for call in self.calls:
            try:
                tensors |= self._run_call(call, call.arguments, tensors)
            except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
                raise FormatError(
                    f"weightsvc cannot call the {type(self.layers[call.layer]).__name__} {call.layer!r} on "
                    f"{call.arguments}. It may be a variant that weightsvc does not implement. {error}"
                ) from error
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        used = set(tf.nest.flatten([self.outputs, [call.arguments for call in self.calls]]))
        # Keras refuses an input that leads nowhere.
        connected = {name: tensor for name, tensor in inputs.items() if _input_tensor(name) in used}
        return connected, tf.nest.map_structure(tensors.__getitem__, self.outputs)

    def missing_inputs(self, given: Collection[str]) -> dict[str, list[str]]:
        """Map each output that cannot be computed from the inputs given to the inputs that it lacks."""
        missing_by_output = {}
        for key, tensors in self._outputs_by_key().items():
            if missing := self._inputs_needed_for(tensors).difference(given):
                missing_by_output[key] = sorted(missing)
        return missing_by_output

    def computed_outputs(self) -> set[str]:
        """Return the keys of the outputs that are more than an input handed back."""
        inputs = {_input_tensor(name) for name in self.inputs}
        return {
            key
            for key, tensors in self._outputs_by_key().items()
            if not inputs.issuperset(tf.nest.flatten(tensors))
        }

    def run(self, inputs: Mapping[str, Any], without: Collection[str]) -> Any:
        """Compute the model's outputs, apart from those named in `without`."""
        outputs = self.outputs
        if without:
            outputs = {key: tensors for key, tensors in outputs.items() if key not in without}
        return self.compute(outputs, inputs)

    def name_of(self, symbolic: Any) -> str:
        """Return the name of a symbolic tensor that `connect` has made."""
        return self._names[id(symbolic)]

    def compute(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        """Return the values of nested names of tensors. Only the layers that those need are called."""
        # Going backwards, find the calls that are needed, and count how often each tensor is used.
        uses = Counter(tf.nest.flatten(outputs))
        needed_calls = {call_of(tensor) for tensor in uses}
        for call in reversed(self.calls):
            if call.name in needed_calls:
                arguments = tf.nest.flatten(self._needed_arguments(call))
                uses.update(arguments)
                needed_calls.update(map(call_of, arguments))

        # Going forwards, run them, and free each tensor after its last use.
        tensors = {_input_tensor(name): tensor for name, tensor in inputs.items()}
        for call in self.calls:
            if call.name in needed_calls:
                arguments = self._needed_arguments(call)
                tensors |= self._run_call(call, arguments, tensors)
                uses.subtract(tf.nest.flatten(arguments))
                tensors = {name: tensor for name, tensor in tensors.items() if uses[name]}
        return tf.nest.map_structure(tensors.__getitem__, outputs)

    def get_config(self) -> dict[str, Any]:
        return {
            # These are lists, since the order of a mapping may not survive saving.
            "inputs": [{"name": name, **spec} for name, spec in self.inputs.items()],
            "layers": [keras.saving.serialize_keras_object(layer) for layer in self.layers.values()],
            "calls": [call._asdict() for call in self.calls],
            "outputs": self.outputs,
            "replaced": self.replaced,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any) -> "Wiring":
        replaced = config["replaced"]
        supplied = [name for name in replaced if keras.saving.get_registered_object(name, custom_objects)]
        if supplied:
            raise FormatError(
                f"This model was saved with weightsvc's stand-in for {abridge(supplied)}. To use your own "
                "class, load HGCalML's file with it."
            )
        inputs = {spec["name"]: {"shape": spec["shape"], "dtype": spec["dtype"]} for spec in config["inputs"]}
        layers = [_deserialized(entry, custom_objects) for entry in config["layers"]]
        return cls(inputs, layers, [Call(**call) for call in config["calls"]], config["outputs"], replaced)

    def _needed_arguments(self, call: Call) -> Any:
        """Return a call's arguments, without those that only the original's losses and plots read."""
        if isinstance(self.layers[call.layer], PassThrough) and isinstance(call.arguments, list):
            return call.arguments[:1]
        return call.arguments

    def _inputs_needed_for(self, tensors: Any) -> set[str]:
        inputs = set()
        for tensor in tf.nest.flatten(tensors):
            inputs |= self._inputs_of_call[call_of(tensor)]
        return inputs

    def _run_call(self, call: Call, arguments: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Call a layer on the tensors that `arguments` names, and return its outputs by their names."""
        layer = self.layers[call.layer]
        outputs = tf.nest.flatten(layer(tf.nest.map_structure(tensors.__getitem__, arguments)))
        return {tensor_name(call.layer, call.number, at): output for at, output in enumerate(outputs)}

    def _outputs_by_key(self) -> Mapping[str, Any]:
        return self.outputs if isinstance(self.outputs, Mapping) else {"": self.outputs}


def _deserialized(entry: dict[str, Any], custom_objects: Any) -> Any:
    """Return the unbuilt layer for an entry of a saved config. A user's class of that name wins over ours."""
    if keras.saving.get_registered_object(entry["class_name"], custom_objects):
        entry = {**entry, "registered_name": entry["class_name"], "module": None}
    return keras.saving.deserialize_keras_object({**entry, "build_config": None}, custom_objects)
