"""Preparing the config of a Keras 2 model before it is built.

Keras 3 builds many such configs without complaint and then computes something else. `adapt_to_keras3` points
those at the functions and layers below, which compute as Keras 2 did. A model that is saved again names them
and this module, so neither may be renamed.

tf-keras computes the same, but can be made to run code from a file. `refuse_code` checks a config for that.
"""

import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import keras

from weightsvc._base.errors import FormatError
from weightsvc._frameworks.keras.configs import mappings_in


def adapt_to_keras3(config: Any) -> None:
    """Change a config in place, so that Keras 3 computes what Keras 2 did.

    Raises NotImplementedError if no config would make it do so.
    """
    has_masks = _makes_masks(config)
    for item in mappings_in(config):
        class_name = str(item.get("class_name"))
        if class_name == "TimeDistributed" and _makes_masks(item):
            raise NotImplementedError("no mask comes out of a TimeDistributed.")
        if has_masks and class_name in _WITH_KERAS2_MASKS:
            replacement = _WITH_KERAS2_MASKS[class_name]
            item.update(class_name=replacement, registered_name=replacement)
        for key, value in item.items():
            if key.endswith("activation") and value == "hard_sigmoid":
                item[key] = "weightsvc>keras2_hard_sigmoid"


def adapt_training_to_keras3(config: dict[str, Any], custom_objects: dict[str, Any]) -> None:
    """Change the arguments of `compile` in place, so that Keras 3 trains as Keras 2 did.

    Raises NotImplementedError if no arguments would make it do so.
    """
    # Keras 3 takes None for these, and then fails in the first step.
    if config.get("steps_per_execution", 1) is None:
        del config["steps_per_execution"]
    for item in mappings_in([config.get("optimizer"), config.get("optimizer_config")]):
        if item.get("name", "") is None:
            del item["name"]
        if item.pop("decay", 0):
            raise NotImplementedError("its optimizers have no `decay`. With compile=False none is needed.")
    optimizer = config.get("optimizer_config")
    if optimizer and not keras.saving.get_registered_object(optimizer["class_name"], custom_objects):
        _name_stock_optimizer(optimizer)


def _name_stock_optimizer(optimizer: dict[str, Any]) -> None:
    """Turn an .h5 file's "Custom>Adam", as Keras 2 calls its own newer optimizers, into Keras 3's "Adam".

    Keras 3.12 would put an optimizer with default settings in its place, and so lose the learning rate.
    """
    package, _, name = optimizer["class_name"].partition(">")
    if package == "Custom" and hasattr(keras.optimizers, name):
        optimizer["class_name"] = name
        for setting in ("jit_compile", "is_legacy_optimizer"):
            optimizer["config"].pop(setting, None)


def _makes_masks(config: Any) -> bool:
    return any(item.get("mask_zero") or item.get("class_name") == "Masking" for item in mappings_in(config))


@keras.saving.register_keras_serializable("weightsvc")  # type: ignore[untyped-decorator]
def keras2_hard_sigmoid(x: Any) -> Any:
    """Return Keras 2's hard sigmoid, which has the slope 1/5. That of Keras 3 has the slope 1/6."""
    return keras.ops.clip(0.2 * x + 0.5, 0.0, 1.0)


# Each of the next four functions is a layer's `compute_mask` as it was in Keras 2. A mask is true where a
# step counts.


def _merged_mask(layer: Any, inputs: Any, mask: Any = None) -> Any:
    """Keep the steps that count in all inputs. Keras 3 keeps those that count in any."""
    masks = [each for each in mask or () if each is not None]
    return reduce(keras.ops.logical_and, masks) if masks else None


def _concatenated_mask(layer: Any, inputs: Any, mask: Any = None) -> Any:
    """Keep the steps that count in all inputs, by applying Keras 3's "any" to the inverted masks."""
    if mask is None or all(each is None for each in mask):
        return None
    inverted = []
    for tensor, its_mask in zip(inputs, mask, strict=True):
        if its_mask is None:
            inverted.append(keras.ops.zeros_like(tensor, "bool"))
        else:
            inverted.append(keras.ops.logical_not(its_mask))
    return keras.ops.logical_not(keras.layers.Concatenate.compute_mask(layer, inputs, inverted))


def _no_mask(layer: Any, inputs: Any, mask: Any = None) -> None:
    """Drop the mask, which Keras 3 passes on."""


def _same_mask(layer: Any, inputs: Any, mask: Any = None) -> Any:
    """Pass the mask on, which Keras 3 drops."""
    return mask


def _register_subclass(class_name: str, compute_mask: Callable[..., Any]) -> str:
    """Register a subclass of a stock layer that has another `compute_mask`, and return its registered name.

    The subclass keeps the name of its base, since a .keras file finds a layer's weights by its class's name.
    """
    base = getattr(keras.layers, class_name)

    def call_without_masks(self: Any, inputs: Any) -> Any:
        # Keras 3 would leave masked values out of the result, where Keras 2 counted them.
        return base.call(self, keras.tree.map_structure(_copy_without_mask, inputs))

    members: dict[str, Any] = {"compute_mask": compute_mask, "__module__": __name__}
    if class_name == "TimeDistributed":
        members["supports_masking"] = property(lambda self: True, lambda self, value: None)
    else:
        members["call"] = call_without_masks
    subclass = type(class_name, (base,), members)
    keras.saving.register_keras_serializable("weightsvc", f"Keras2{class_name}")(subclass)
    return f"weightsvc>Keras2{class_name}"


def _copy_without_mask(tensor: Any) -> Any:
    if keras.backend.backend() != "tensorflow":
        return keras.ops.copy(tensor)
    import tensorflow as tf

    return tf.identity(tensor)


_KERAS2_MASK_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"), _merged_mask),
    **dict.fromkeys(("Identity", "Normalization", "Rescaling"), _no_mask),
    "Concatenate": _concatenated_mask,
    "TimeDistributed": _same_mask,
}
# For each of those classes, the registered name of the subclass that replaces it in a model with masks.
_WITH_KERAS2_MASKS = {name: _register_subclass(name, rule) for name, rule in _KERAS2_MASK_RULES.items()}


# Objects of these classes hold bytecode, or call whatever attribute the file names.
_CLASSES_WITH_CODE = ("Lambda", "__lambda__", "ClassMethod", "InstanceMethod", "InstanceProperty")
# The modules that a config may name. tf-keras would import any other too.
_SAFE_MODULE = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|initializers|regularizers|constraints|activations|optimizers|losses"
    r"|metrics|mixed_precision|engine|models)(\.\w+)*)?"
)
# The functions of TensorFlow that a config may call, since they only compute.
_SAFE_FUNCTION = re.compile(
    r"(compat\.v[12]\.)?((math|nn|linalg|image|signal|strings|random|bitwise|dtypes|__operators__)\.\w+"
    r"|cast|concat|stack|unstack|split|reshape|transpose|squeeze|expand_dims|tile|repeat|pad|gather|gather_nd"
    r"|where|shape|size|rank|range|fill|zeros|ones|zeros_like|ones_like|one_hot|clip_by_value|clip_by_norm|slice"
    r"|strided_slice|reverse|roll|identity|stop_gradient|convert_to_tensor|broadcast_to|boolean_mask|einsum"
    r"|tensordot|norm|sort|argsort|sequence_mask|ensure_shape|eye|meshgrid|linspace|scatter_nd|constant"
    r"|tensor_scatter_nd_\w+|space_to_\w+|depth_to_space|batch_to_space\w*|reduce_\w+|matmul|searchsorted)"
)


def refuse_code(config: Any, label: str, custom_objects: Mapping[str, Any]) -> None:
    """Raise a FormatError if tf-keras could run code from the file while it builds or calls this config.

    tf-keras's own safe mode covers neither .h5 files nor imports.
    """
    for item in mappings_in(config):
        if not isinstance(item.get("class_name"), str):
            continue
        fault = _code_in(item) or _unknown_import_in(item, custom_objects)
        if fault:
            raise FormatError(
                f"{label} has {fault}, through which a file could run code, so it is not rebuilt in safe "
                "mode. Build the model and call weightsvc.restore."
            )


def _code_in(item: dict[str, Any]) -> str | None:
    """Describe the bytecode or the call with side effects in one object's config, or return None."""
    # tf-keras looks up a registered name in place of the class's name, so both count.
    names = {str(name).rpartition(">")[2] for name in (item["class_name"], item.get("registered_name"))}
    settings = item.get("config")
    if not isinstance(settings, dict):
        settings = {}

    with_code = names.intersection(_CLASSES_WITH_CODE)
    if with_code:
        return f"a {min(with_code).strip('_')}"
    if names & {"TFOpLambda", "SlicingOpLambda"}:
        function = str(settings.get("function"))
        if not _SAFE_FUNCTION.fullmatch(function):
            return f"a call of tf.{function:.80}"
    if "TensorFlowOpLayer" in names:
        # Keras 3 may run without TensorFlow, but tf-keras has imported it by now.
        from weightsvc._frameworks.tensorflow import private as tf_private

        node = settings.get("node_def")
        op = str(node.get("op")) if isinstance(node, dict) else ""
        if not tf_private.only_computes(op):
            return f"the op {op:.80}"
    return None


def _unknown_import_in(item: dict[str, Any], custom_objects: Mapping[str, Any]) -> str | None:
    """Describe what tf-keras would import for one object's config, or return None if it knows the object."""
    import tf_keras

    module = item.get("module")
    if module is None or _SAFE_MODULE.fullmatch(str(module)):
        return None
    if item["class_name"] == "function":
        name = item.get("config")
    else:
        name = item.get("registered_name") or item["class_name"]
    if tf_keras.saving.get_registered_object(str(name), custom_objects) is not None:
        return None
    # tf-keras writes "builtins" as the module of its own activations, losses and metrics.
    stock_modules = (tf_keras.activations, tf_keras.losses, tf_keras.metrics)
    if module == "builtins" and any(hasattr(stock, str(name)) for stock in stock_modules):
        return None
    return f"{name!r:.80} from the module {module!r:.80}, which is not in `custom_objects`"
