"""Objects that give out their state and take it back: optimizers, schedulers, scalers and generators."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.libraries import is_instance
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.nests import Leaf, leaves_of
from weightsvc._frameworks.plain_values import take_apart

# The methods of PyTorch's objects, of the generators of PyTorch and NumPy, and of Python's generators.
_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))
# Settings that PyTorch has added to its optimizers and schedulers, or has removed, between its releases.
_CHANGED_SETTINGS = {
    *("capturable", "differentiable", "foreach", "fused", "maximize", "decoupled_weight_decay"),
    *("anneal_func", "default_min_lr", "scale_fn", "verbose"),
}
# What optimizers of any library keep in the shape of its parameter.
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
# Adafactor keeps these for the rows and the columns of a parameter.
_FACTORS = {"row_var": -1, "col_var": -2}


class Accessors(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors_of(what: Any) -> Accessors | None:
    """Return the functions that get and set an object's state, or None if it has none."""
    if isinstance(what, type):
        return None
    if isinstance(what, np.random.Generator):
        what = what.bit_generator
    if isinstance(what, np.random.BitGenerator):
        return Accessors(lambda: what.state, lambda state: setattr(what, "state", state))
    for getter, setter in _METHODS:
        if callable(getattr(what, getter, None)) and callable(getattr(what, setter, None)):
            return Accessors(getattr(what, getter), getattr(what, setter))
    return None


def is_optimizer(what: object) -> bool:
    return is_instance(what, "torch.optim", "Optimizer")


def advice_on(what: object) -> str:
    """Return a sentence for an error, if the object is an optimizer whose state goes only with its model."""
    if not hasattr(type(what), "apply_gradients"):
        return ""
    return (
        " Such an optimizer is saved and restored with its model: compile a Keras model with it and restore "
        "that with optimizer=True, or on TensorFlow put both into one tf.train.Checkpoint."
    )


def is_optimizer_state(value: object) -> bool:
    """Tell whether a value is the state_dict of one of PyTorch's optimizers."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
    )


def _is_scheduler(what: object) -> bool:
    return is_instance(what, "torch.optim.lr_scheduler", "LRScheduler")


def class_of(what: Any) -> str | None:
    """Return the class of an optimizer or a scheduler, which only one of that class may take the state of."""
    if is_optimizer(what):
        # Libraries such as accelerate wrap the optimizer that the user made.
        while is_optimizer(getattr(what, "optimizer", None)):
            what = what.optimizer
    elif not _is_scheduler(what):
        return None
    return type(what).__name__


def copy_of_state(what: object, state: Any) -> Any:
    """Return the state of an object in a form that loading another state does not change."""
    if is_optimizer(what):
        # An optimizer replaces its tensors and does not write into them, so they need no copies.
        return state
    # What deepcopy finds in its memo it does not copy. So foreign objects, such as bound methods, are shared.
    memo: dict[int, Any] = {}
    _, arrays = take_apart(state, "", lambda foreign, name: memo.setdefault(id(foreign), foreign))
    for array in arrays.values():
        if is_instance(array, "torch", "Tensor"):
            memo[id(array)] = array.detach().clone()
    return copy.deepcopy(state, memo)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def difference_from(what: Any, live: Any, stored: Any, variables: Mapping[Leaf, Variable]) -> str | None:
    """Return a clause that says why a stored state does not fit an object, or None if nothing suggests that.

    `live` is the object's present state. In `stored`, a Leaf stands for each tensor. This finds what
    load_state_dict would accept although training would then fail or go wrong.
    """
    if isinstance(live, Mapping) != isinstance(stored, Mapping):
        return "the source has another kind of value there"
    if is_optimizer(what) and is_optimizer_state(live):
        if not is_optimizer_state(stored):
            return "what the source has there is not the state of an optimizer"
        return _difference_in_groups(what, live, stored) or _difference_in_shapes(what, stored, variables)
    if _is_scheduler(what):
        return _difference_in_schedulers(live, stored)
    if isinstance(live, Mapping) and live and live.keys().isdisjoint(stored):
        return f"the source has none of {list(live)!r:.200} there"
    return None


def _difference_in_groups(optimizer: Any, live: Any, stored: Any) -> str | None:
    ours, theirs = live["param_groups"], stored["param_groups"]
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in theirs):
        return "the source's groups list no parameters"
    our_sizes, their_sizes = ([len(group["params"]) for group in groups] for groups in (ours, theirs))
    if our_sizes != their_sizes:
        return f"its groups have {our_sizes} parameters, and the source's {their_sizes}"
    of_any_optimizer = _settings_of_all_optimizers()
    for our, their in zip(ours, theirs, strict=True):
        # A setting that is a switch, or is unset, may be newer than the source.
        needed = {key for key, value in optimizer.defaults.items() if not isinstance(value, bool | None)}
        differing = (needed - their.keys()) | (of_any_optimizer & (their.keys() - our.keys()))
        if differing := differing - _CHANGED_SETTINGS:
            return f"the source's is of another class: only one of them has the settings {sorted(differing)}"
        # This is all that tells the state of Adam from that of AdamW.
        key = "decoupled_weight_decay"
        if key in our and key in their and our[key] != their[key]:
            return f"it has {key}={our[key]}, and the source's has not: one may be Adam, and the other AdamW"
        if "param_names" in our and "param_names" in their:
            pairs = zip(our["param_names"], their["param_names"], strict=False)
            for our_name, their_name in pairs:
                # Wrappers such as DataParallel add a prefix.
                if not (
                    f".{our_name}".endswith(f".{their_name}") or f".{their_name}".endswith(f".{our_name}")
                ):
                    return f"it has the parameter {our_name!r} where the source's has {their_name!r}"
    return None


def _settings_of_all_optimizers() -> set[str]:
    optim = sys.modules["torch.optim"]
    classes = [each for each in vars(optim).values() if isinstance(each, type)]
    return {name for each in classes for name in inspect.signature(each).parameters}


def _difference_in_shapes(optimizer: Any, stored: Any, variables: Mapping[Leaf, Variable]) -> str | None:
    parameters = parameters_of(optimizer)
    if any(is_instance(each, "torch.nn", "UninitializedParameter") for each in parameters):
        return None
    is_from_pytorch = hasattr(sys.modules["torch.optim"], str(class_of(optimizer)))
    is_from_pytorch &= type(optimizer).__module__.startswith("torch.")
    numbers = [number for group in stored["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters, strict=True):
        state = stored["state"].get(number) if isinstance(number, int | str) else None
        for key, value in state.items() if isinstance(state, dict) else ():
            expected = list(parameter.shape)
            if is_instance(optimizer, "torch.optim", "LBFGS"):
                expected = [sum(each.numel() * (1 + each.is_complex()) for each in parameters)]
            elif key in _FACTORS and len(expected) > 1:
                expected[_FACTORS[key]] = 1
            if not (is_from_pytorch or key in _MOMENTS):
                continue
            for leaf in leaves_of(value):
                shape = variables[leaf].shape if isinstance(leaf, Leaf) else ()
                if shape and shape != tuple(expected):
                    return f"{leaf.name!r} has the shape {shape}, and its parameter needs {tuple(expected)}"
    return None


def _difference_in_schedulers(live: Any, stored: Any) -> str | None:
    if not (isinstance(live, Mapping) and isinstance(stored, Mapping)):
        return None
    keys = {key for key in live.keys() ^ stored.keys() if not str(key).startswith("_")} - _CHANGED_SETTINGS
    # A scheduler of the user's own may gain attributes while it runs, but those that it starts with stay.
    if keys & live.keys() or keys & _settings_of_all_schedulers():
        return f"the source's is of another class: only one of them has {sorted(map(str, keys))}"
    for key in ("base_lrs", "min_lrs", "_schedulers"):
        ours, theirs = live.get(key), stored.get(key)
        if isinstance(ours, list) and isinstance(theirs, list) and len(ours) != len(theirs):
            return f"it has {len(ours)} {key}, and the source's has {len(theirs)}"
    for ours, theirs in zip(live.get("_schedulers", ()), stored.get("_schedulers", ()), strict=False):
        if difference := _difference_in_schedulers(ours, theirs):
            return difference
    return None


def _settings_of_all_schedulers() -> set[str]:
    schedulers = sys.modules["torch.optim.lr_scheduler"]
    classes = [each for each in vars(schedulers).values() if isinstance(each, type)]
    classes = [each for each in classes if issubclass(each, schedulers.LRScheduler)]
    return {name for each in classes for name in inspect.signature(each).parameters}


def distributed_images(what: Any, live: Any, stored: Any) -> Iterator[tuple[Leaf, Any]]:
    """Yield the leaves of a stored state that must become DTensors, each with a DTensor that is sharded so.

    `live` is the present state, and `what` the object that holds it, if any.
    """
    if is_optimizer(what) and is_optimizer_state(stored):
        yield from _images_in_optimizer(what, stored)
    yield from _images_in(live, stored)


def _images_in_optimizer(optimizer: Any, stored: Any) -> Iterator[tuple[Leaf, Any]]:
    """Pair the state with the parameters, since a fresh optimizer has no state to go by."""
    numbers = [number for group in stored["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        state = stored["state"].get(number) if isinstance(number, int | str) else None
        if isinstance(state, dict) and _is_distributed(parameter):
            for key, value in state.items():
                if key != "step" and isinstance(value, Leaf):
                    yield value, parameter


def _images_in(live: Any, stored: Any) -> Iterator[tuple[Leaf, Any]]:
    if isinstance(stored, Leaf) and _is_distributed(live):
        yield stored, live
    elif isinstance(stored, dict) and isinstance(live, Mapping):
        for key, value in stored.items():
            yield from _images_in(live.get(key), value)
    elif isinstance(stored, list | tuple) and isinstance(live, list | tuple):
        for pair in zip(live, stored, strict=False):
            yield from _images_in(*pair)


def _is_distributed(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")
