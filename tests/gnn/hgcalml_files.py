"""Writes models as HGCalML's Keras 2.4 did."""

import json

import h5py
import numpy as np


class HgcalmlFile:
    """A tensor is a tuple of a layer's name, the number of its call, and that of its output."""

    def __init__(self):
        self.layers, self.weights, self.inputs = {}, {}, []

    def input(self, name, shape, dtype="float32"):
        self._add("InputLayer", name, {"batch_input_shape": [None, *shape], "dtype": dtype})
        self.inputs.append((name, 0, 0))
        return self.inputs[-1]

    def layer(self, class_name, name, arguments, weights=(), keywords=None, **settings):
        self._add(class_name, name, {"trainable": True, "dtype": "float32", **settings})
        self.weights[name] = {f"{name}/{leaf}:0": np.float32(value) for leaf, value in dict(weights).items()}
        return self.call(name, arguments, keywords)

    def layer_on_new_inputs(self, class_name, name, inputs, **options):
        """Add a layer with an input for each of its arrays. Return its output, and the arrays by name."""
        arrays = inputs if isinstance(inputs, list) else [inputs]
        named = {f"{name}_in{number}": array for number, array in enumerate(arrays)}
        tensors = [self.input(key, array.shape[1:], array.dtype.name) for key, array in named.items()]
        arguments = tensors if isinstance(inputs, list) else tensors[0]
        return self.layer(class_name, name, arguments, **options), named

    def call(self, name, arguments, keywords=None):
        def node(nested):
            return [*nested, keywords or {}] if isinstance(nested, tuple) else list(map(node, nested))

        nodes = self.layers[name]["inbound_nodes"]
        is_bare = isinstance(arguments, list) or self.layers[name]["class_name"] == "SlicingOpLambda"
        nodes.append(node(arguments if is_bare else [arguments]))
        return name, len(nodes) - 1, 0

    def write(self, path, outputs, class_name="DictModel"):
        graph = {"layers": list(self.layers.values()), "input_layers": self.inputs, "output_layers": outputs}
        with h5py.File(path, "w") as file:
            file.attrs["model_config"] = json.dumps(
                {"class_name": class_name, "config": {"name": "net", **graph}}
            )
            file.attrs["keras_version"] = "2.4.0"
            root = file.create_group("model_weights")
            root.attrs["layer_names"] = np.array(list(self.layers), "S")
            for name in self.layers:
                group, weights = root.create_group(name), self.weights.get(name, {})
                group.attrs["weight_names"] = np.array(list(weights), "S")
                for key, value in weights.items():
                    group[key] = value
        return path

    def _add(self, class_name, name, config):
        self.layers[name] = {
            "class_name": class_name,
            "config": {"name": name, **config},
            "name": name,
            "inbound_nodes": [],
        }


def output(tensor, number):
    """Return another output of the call that made a tensor."""
    return (*tensor[:2], number)
