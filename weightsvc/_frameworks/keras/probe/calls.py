"""Stepping in between a model and its layers, for one run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras.layers import layers_under


@contextlib.contextmanager
def calls_replaced(root: Any, replacement: Callable[[str, Any], Any]) -> Iterator[None]:
    """Give each layer under `root` the `call` that `replacement` makes from its first name and itself."""
    named = {id(layer): (name, layer) for name, layer in reversed(list(layers_under(root)))}
    with contextlib.ExitStack() as stack:
        for name, layer in named.values():
            if name:
                stack.enter_context(_with_call(layer, replacement(name, layer)))
        yield


@contextlib.contextmanager
def _with_call(layer: Any, call: Any) -> Iterator[None]:
    # Past Keras's own __setattr__, which tracks what it is given.
    own = vars(layer).get("call")
    vars(layer)["call"] = call
    try:
        yield
    finally:
        del vars(layer)["call"]
        if own is not None:
            vars(layer)["call"] = own


def arrays_in(nest: Any) -> list[Array]:
    """Return the tensors among a call's arguments or results, as NumPy's own types."""
    tensors = [leaf for leaf in keras.tree.flatten(nest) if hasattr(leaf, "dtype") and hasattr(leaf, "shape")]
    arrays = [keras.ops.convert_to_numpy(tensor) for tensor in tensors]
    return [
        a if a.dtype.kind in "fiu" else a.astype(np.float32)
        for a in arrays
        if a.size and a.dtype.kind not in "OSUc"
    ]
