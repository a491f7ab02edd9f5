"""The table of frameworks.

A framework is imported only if the program has imported its library, since only then can it have models.
"""

import importlib
import sys
from typing import NamedTuple

from weightsvc._restore.framework import Framework


class Row(NamedTuple):
    # The module in this package that has the FRAMEWORK.
    module: str
    # The libraries whose objects it knows.
    libraries: tuple[str, ...]
    # What error messages call the objects that it claims.
    kinds: str
    # Whether `restore` takes those objects. Otherwise they are for `restore_tree`.
    is_in_place: bool = True


# The first that claims an object wins. A Keras layer may be a torch.nn.Module or a tf.Module too,
# and TensorFlow takes every list and mapping that is left.
FRAMEWORKS = [
    Row("keras.framework", ("keras", "tf_keras"), "a Keras model or layer"),
    Row("torch.framework", ("torch",), "a torch.nn.Module"),
    Row("jax.framework", ("jax",), "any JAX pytree", is_in_place=False),
    Row("tf_modules", ("tensorflow",), "a tf.Module, a list or mapping of variables"),
    Row("saved_models", ("tensorflow",), "what tf.saved_model.load returns"),
]


def framework_of(what: object) -> Framework | None:
    """Return the framework that claims an object, if any does."""
    for row in FRAMEWORKS:
        if any(sys.modules.get(library) for library in row.libraries):
            framework: Framework = importlib.import_module(f"{__package__}.{row.module}").FRAMEWORK
            if framework.claims(what):
                return framework
    return None


def kinds_of_model(*, in_place: bool = False) -> str:
    """Return a list, for error messages, of all kinds of model, or of those that are restored in place."""
    return ", ".join(sorted(row.kinds for row in FRAMEWORKS if row.is_in_place or not in_place))
