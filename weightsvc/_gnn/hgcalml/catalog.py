"""Turns the class and the settings of a layer in one of HGCalML's files into a layer that computes the same.

A class becomes the user's own class of that name, one of our ports in `layers`, one of our graph layers, or
one of Keras's. Each stored setting must be implemented, or be known to make no difference at inference. Any
other is refused, since it may be the only sign that another release of HGCalML computed something else.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras

from weightsvc._gnn.hgcalml.layers import features, neighbours, reduction
from weightsvc._gnn.hgcalml.layers.base import REQUIRED, HgcalmlLayer
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing

Config = dict[str, Any]

# The settings that every Keras layer has.
BASE_SETTINGS = ("name", "trainable", "dtype")
# Settings of RaggedGravNet and DistanceWeightedMessagePassing, each with the one value that we implement.
FIXED_SETTINGS = {
    "sumwnorm": False,
    "feature_activation": "relu",
    "activation": "relu",
    "exp_distances": True,
    "use_approximate_knn": False,
}
# These settings change neither weights nor outputs, in any layer or in RaggedGravNet.
_IGNORED = re.compile(r"dynamic|_promptnames|record_metrics|record_batch_time|print_\w+|debug")
IGNORED_BY_GRAVNET = ("coord_initialiser_noise", "n_knn_bins")
# These matter only in training, and may name further classes of HGCalML's.
_FOR_TRAINING = re.compile(r"\w+_(initializer|regularizer|constraint)")

# Our ports of HGCalML's classes, by name. PassThrough and Slice stand for classes of other names.
_PORTS: dict[str, type[HgcalmlLayer]] = {
    port.__name__: port
    for port in HgcalmlLayer.__subclasses__()
    if port.__module__ in (features.__name__, neighbours.__name__, reduction.__name__)
    and port not in (features.PassThrough, features.Slice)
}
# Losses, plots and metrics, which return their first input.
_PASS_THROUGH = {
    *("PlotCoordinates", "AverageDistanceRegularizer", "MLReductionMetrics", "LLEdgeClassifier"),
    *("LLClusterCoordinates", "LLFillSpace", "LLNotNoiseClassifier", "LLFullObjectCondensation"),
}
# Keras's own layers that compute in Keras 3 what they did in Keras 2.
_STOCK = {
    *("Dense", "Activation", "Dropout", "BatchNormalization", "LayerNormalization", "Reshape", "Flatten"),
    *("Concatenate", "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"),
}


class UnsupportedClassError(Exception):
    """weightsvc does not implement a layer's class."""


class UnsupportedSettingsError(Exception):
    """A layer's config lacks these settings, or has values for them that weightsvc does not implement."""

    def __init__(self, settings: list[str]) -> None:
        super().__init__(*settings)
        self.settings = settings


def is_hgcalml_class(class_name: str) -> bool:
    return class_name in _PORTS or class_name in _PASS_THROUGH or class_name in _GRAPH_LAYERS


def is_ignored_setting(key: str) -> bool:
    return _IGNORED.fullmatch(key) is not None


def is_early_gravnet_config(settings: Config) -> bool:
    """Whether a config is from an early release, whose `n_neighbours` counted the point itself."""
    return "sumwnorm" not in settings


def make_layer(class_name: str, config: Config, custom_objects: Mapping[str, Any]) -> Any:
    """Return the unbuilt layer for a stored class and config, or raise one of the two errors above."""
    if custom := keras.saving.get_registered_object(class_name, custom_objects):
        parameters = inspect.signature(custom).parameters
        taken = {
            key: value for key, value in config.items() if key in parameters or not is_ignored_setting(key)
        }
        return custom.from_config(taken)
    base = {key: config[key] for key in BASE_SETTINGS if key in config}
    settings = {
        key: value for key, value in config.items() if key not in base and not is_ignored_setting(key)
    }
    if class_name in _PASS_THROUGH:
        # With this setting, a loss layer returns its loss too.
        if settings.get("return_lossval"):
            raise UnsupportedSettingsError(["return_lossval"])
        return features.PassThrough(**base)
    if class_name == "SlicingOpLambda":
        # `load_model` adds the index to the config, if the layer's slice_spec is a constant.
        if "index" not in settings:
            raise UnsupportedSettingsError(["slice_spec"])
        return features.Slice(index=settings["index"], **base)
    if class_name in _PORTS:
        return _make_port(_PORTS[class_name], settings, base)
    if class_name in _GRAPH_LAYERS:
        return _GRAPH_LAYERS[class_name](settings, base)
    if class_name in _STOCK:
        return _make_stock_layer(getattr(keras.layers, class_name), settings, base, custom_objects)
    raise UnsupportedClassError


def _make_port(port: type[HgcalmlLayer], settings: Config, base: Config) -> Any:
    taken = {key: settings.get(key, default) for key, default in port.SETTINGS.items()}
    unknown = [key for key in settings if key not in taken and key not in port.IGNORED_SETTINGS]
    missing = [key for key, value in taken.items() if value is REQUIRED]
    # The class can judge the values only if it has them all.
    faulty = unknown + (missing or port.unsupported(taken))
    if faulty:
        raise UnsupportedSettingsError(faulty)
    return port(**taken, **base)


def _make_gravnet(settings: Config, base: Config) -> Any:
    sizes = ("n_neighbours", "n_dimensions", "n_filters", "n_propagate")
    _check_settings(settings, sizes, {**FIXED_SETTINGS, "return_self": True}, IGNORED_BY_GRAVNET)
    if is_early_gravnet_config(settings):
        raise UnsupportedSettingsError(["sumwnorm"])
    return GravNet(**{size: settings[size] for size in sizes}, return_graph=True, **base)


def _make_message_passing(settings: Config, base: Config) -> Any:
    _check_settings(settings, ("n_feature_transformation",), FIXED_SETTINGS)
    return DistanceWeightedMessagePassing(settings["n_feature_transformation"], **base)


_GRAPH_LAYERS: dict[str, Callable[[Config, Config], Any]] = {
    "RaggedGravNet": _make_gravnet,
    "DistanceWeightedMessagePassing": _make_message_passing,
}


def _check_settings(
    settings: Config, required: tuple[str, ...], fixed: Mapping[str, Any], ignored: tuple[str, ...] = ()
) -> None:
    """Raise unless the required settings are there, and every other one is ignored or has its fixed value."""
    faulty = [key for key in required if key not in settings]
    for key, value in settings.items():
        has_fixed_value = key in fixed and value == fixed[key]
        if key not in required and key not in ignored and not has_fixed_value:
            faulty.append(key)
    if faulty:
        raise UnsupportedSettingsError(faulty)


def _make_stock_layer(
    layer_class: Any, settings: Config, base: Config, custom_objects: Mapping[str, Any]
) -> Any:
    settings = {key: value for key, value in settings.items() if not _FOR_TRAINING.fullmatch(key)}
    if layer_class is keras.layers.BatchNormalization and isinstance(settings.get("axis"), list):
        # Keras 2 stores a list of axes, and Keras 3 takes one.
        if len(settings["axis"]) != 1:
            raise UnsupportedSettingsError(["axis"])
        settings["axis"] = settings["axis"][0]
    parameters = inspect.signature(layer_class.__init__).parameters
    faulty = [key for key in settings if key not in parameters]
    if settings.get("activation") is not None:
        settings["activation"] = _activation_named(str(settings["activation"]), custom_objects)
        if settings["activation"] is None:
            faulty.append("activation")
    if faulty:
        raise UnsupportedSettingsError(faulty)
    return layer_class(**settings, **base)


def _activation_named(name: str, custom_objects: Mapping[str, Any]) -> Any:
    """Return the function that computes what this activation did in Keras 2, or None."""
    if custom := keras.saving.get_registered_object(name, custom_objects):
        return custom
    if name == "hard_sigmoid":
        # Keras 3 has changed its slope.
        return None
    return getattr(keras.activations, name, None)
