"""`restore`, `restore_tree` and `verify`, which open the source and choose the framework."""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from weightsvc import _sources
from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.capture import open_source
from weightsvc._frameworks.nests.objects import accessors_of, advice_on
from weightsvc._frameworks.nests.restoring import restore_nest, restoring_group_in
from weightsvc._frameworks.table import framework_of, kinds_of_model
from weightsvc._restore.framework import not_verifiable
from weightsvc._restore.layouts import Layouts
from weightsvc._restore.options import RestoreOptions
from weightsvc._restore.ranks import open_together
from weightsvc._restore.report import Report
from weightsvc._restore.resize import Resize
from weightsvc._restore.restore import restore_into
from weightsvc._restore.scopes import Scope
from weightsvc._restore.verify import EagerVerification, Verification


def restore(
    model: object,
    source: _sources.Source,
    scope: Scope = None,
    *,
    strict: bool = True,
    layouts: Layouts = None,
    cast: bool = False,
    dry_run: bool = False,
    resize: Mapping[str, Resize] | None = None,
    optimizer: bool | None = None,
    since: _sources.Source | None = None,
) -> Report:
    """Assign stored values to the variables of a built model: all of them, or none.

    A variable's name leaves out the model's own. In Keras it is the chain of layer names, as in
    "encoder/dense/kernel"; in a tf.Module, the path of attributes; in a torch.nn.Module, its key in the
    state_dict, with slashes; in a list, the variable's own name.

    Args:
        model: A Keras model or layer, a tf.Module, a loaded SavedModel, a torch.nn.Module, or a list or
            mapping of variables. Or an optimizer, a scheduler or another object with `state_dict` and
            `load_state_dict`, which takes whatever state the source has for it.
        source: A Checkpoint, a path, a URL, a ref or a mapping of arrays.
        scope: Where each variable lies in the source. None: under its own name. A string: under that scope.
            A mapping from scopes of the model to scopes of the source, or to other Checkpoints: the longest
            key wins, and variables under no key or under None are left alone. A callable: it turns the
            model's name into the source's, or into None to skip the variable.
        strict: Whether a variable that is missing, differs in shape or dtype, or is left over in a restored
            layer is an error. Otherwise the rest is restored, and the report lists these.
        layouts: "torch" for PyTorch's names and axis orders. Or a mapping from globs of the model's names to
            "torch", to an einops pattern, or to a pair of a pattern and its axis sizes.
        cast: Convert dtypes. Floats are rounded; a value that the new dtype cannot hold is an error.
        dry_run: Check and report, but assign nothing. Only the stored copies of tied weights are read.
        resize: Maps globs of the model's names to "overlap", which copies the leading box that both shapes
            share, or to a Vocabulary. What has no source keeps the model's value.
        optimizer: Whether to restore the state of a compiled Keras model's optimizer too. By default it is
            restored along with a whole model, if it is built and the state fits. True builds it, and raises
            if the state does not fit.
        since: The version that the model is believed to hold. Only what differs from it is read. The result
            is the same either way, since the model's values are checked.

    Raises:
        MismatchError: With everything that does not fit. Matching nothing is an error even if not strict.
    """
    framework = framework_of(model)
    if (framework is None or not framework.is_in_place) and accessors_of(model):
        with _opener_for(model, dry_run)(source) as checkpoint:
            return restore_nest(model, checkpoint, scope, RestoreOptions(strict, dry_run=dry_run))[1]
    if framework is None:
        raise FormatError(
            f"Cannot restore into an object of type {type(model).__name__}: `restore` takes "
            f"{kinds_of_model(in_place=True)}, and then the source. For a tree of arrays, use `restore_tree`."
            + advice_on(model)
        )
    if not framework.is_in_place:
        raise FormatError(
            f"Cannot restore into a {type(model).__name__} of JAX's arrays, which never change. Use "
            "`tree, report = weightsvc.restore_tree(tree, source)`."
        )
    group = framework.restoring_group(model)
    opener = _opener_for(model, dry_run)
    with open_together(group, opener, source) as checkpoint, _opened_if_given(since) as before:
        options = RestoreOptions(strict, layouts, cast, dry_run, resize, optimizer, before)
        return restore_into(framework, model, checkpoint, scope, options, group)[1]


def restore_tree(
    tree: Any,
    source: _sources.Source,
    scope: Scope = None,
    *,
    strict: bool = True,
    layouts: Layouts = None,
    cast: bool = False,
    dry_run: bool = False,
    resize: Mapping[str, Resize] | None = None,
    optimizer: bool | None = None,
    since: _sources.Source | None = None,
) -> tuple[Any, Report]:
    """Return a nest or a JAX pytree like `tree` that holds the stored values, and the report.

    A leaf's name is its path, as in "params/Dense_0/kernel". Models, optimizers, schedulers and generators in
    a nest are restored in place: all of them, or none. Tensors, arrays and plain values come back in the
    returned tree, and `tree` keeps its own, except for tensors that one of its optimizers trains. In a
    pytree, a leaf may also be a jax.Array, a ShapeDtypeStruct or a PRNG key, and keeps its sharding. Every
    process that holds a shard calls this. The other arguments are those of `restore`.
    """
    framework = framework_of(tree)
    if framework and framework.is_in_place and not isinstance(tree, Mapping | list | tuple):
        raise FormatError(f"A {type(tree).__name__} is no pytree. `restore` assigns to it in place.")
    of_pytree = framework if framework and not framework.is_in_place else None
    group = of_pytree.restoring_group(tree) if of_pytree else restoring_group_in(tree)
    opener = _opener_for(tree, dry_run)
    with open_together(group, opener, source) as checkpoint, _opened_if_given(since) as before:
        options = RestoreOptions(strict, layouts, cast, dry_run, resize, optimizer, before)
        if of_pytree:
            return restore_into(of_pytree, tree, checkpoint, scope, options, group)
        return restore_nest(tree, checkpoint, scope, options, group)


def _opener_for(what: object, dry_run: bool) -> Callable[[_sources.Source], Checkpoint]:
    """Return what opens the source. Where there may be DTensors, it lets their ranks agree on a version."""
    if dry_run or "torch.distributed.tensor" not in sys.modules:
        return open_source
    from weightsvc._frameworks.meshes import open_for_meshes

    return functools.partial(open_for_meshes, what)


def _opened_if_given(source: _sources.Source | None) -> AbstractContextManager[Checkpoint | None]:
    # A Checkpoint is not opened again. Even one that has been closed still knows its digests.
    if source is None or isinstance(source, Checkpoint):
        return nullcontext(source)
    return open_source(source)


def verify(model: Any, source: _sources.Source, *, tolerance: float | None = None) -> Verification:
    """Check that a Keras model, as it is now, computes what was recorded with `save(..., probe=...)`.

    Each layer gets its recorded input, so that errors do not pile up. Nothing is restored.

    Args:
        tolerance: The largest error allowed, relative to the largest magnitude of a layer's output.
            By default 1e-4 in float32, and more or less in other types.
    """
    if (framework := framework_of(model)) is None:
        raise not_verifiable(model)
    with open_source(source) as checkpoint:
        checks = framework.replay_probe(model, checkpoint, tolerance)
    first = next((name for name, check in checks.items() if not check.ok), None)
    kind = Verification if framework.makes_graphs(model) else EagerVerification
    return kind(first is None, first, checks)
