"""`connect`, `save` and Registry, whose methods are the same for the embedded store and for a server."""

import contextlib
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

from weightsvc._base.errors import FormatError, NotFoundError, UnavailableError
from weightsvc._base.names import PROBE_SCOPE
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.memory import with_hidden
from weightsvc._registry.backend import Backend, HistoryEvent, Version
from weightsvc._registry.draft import Draft
from weightsvc._registry.push import push
from weightsvc._registry.refs import (
    Ref,
    check_draft,
    check_model,
    check_tag,
    parse_ref,
    parse_target,
    parse_version_ref,
)
from weightsvc._registry.rollback import roll_back
from weightsvc._sources import Files, Parents, PathOrUrl, as_parents, backend_for


class Registry:
    """Models, their versions and their tags. Get one from `weightsvc.connect`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def open(self, ref: str) -> Checkpoint:
        """Open a version. A tag is resolved now, so the checkpoint stays the same if the tag moves."""
        version = self._check_is_here(parse_version_ref(ref))
        return self._backend.open_version(version.model, str(version.selector))

    def save(
        self,
        what: object,
        target: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        probe: Any = None,
        files: Files = None,
        parents: Parents = None,
        partial: bool = False,
    ) -> Checkpoint:
        """Store a new version of the model `target`, and with "model:tag" move that tag to it.

        The arguments are those of `weightsvc.save`.
        """
        return _save(lambda: self, what, target, metadata, probe, files, parents, partial=partial)

    def draft(self, model: str, name: str) -> Draft:
        """Begin a version that many processes write, or join it if it has been begun."""
        return Draft(self._backend, check_model(model), check_draft(name))

    def models(self) -> list[str]:
        return sorted(model.name for model in self._backend.list_models())

    def versions(self, model: str) -> list[Version]:
        """List a model's versions, oldest first."""
        return self._backend.list_versions(check_model(model))

    def tag(self, ref: str, tag: str, *, if_at: int | None = None) -> None:
        """Point `tag` at a version.

        Raises:
            ConflictError: The tag is not at the number `if_at`, where 0 stands for absent.
        """
        version = self._check_is_here(parse_version_ref(ref))
        if if_at is not None and (isinstance(if_at, bool) or not isinstance(if_at, Integral) or if_at < 0):
            raise FormatError(f"`if_at` must be a version's number, or 0 for absent, not {if_at!r:.80}.")
        self._backend.set_tag(version.model, check_tag(tag), str(version.selector), if_at=if_at)

    def rollback(self, model: str, tag: str) -> Version:
        """Return a tag to its previous version, and return that. A second call goes further back."""
        return roll_back(self._backend, check_model(model), check_tag(tag))

    def history(self, model: str) -> list[HistoryEvent]:
        """List a model's changes, newest first. Each has time, actor, action, version, tag and previous."""
        return self._backend.history(check_model(model))

    def watch(self, ref: str, *, interval: float = 1.0) -> Iterator[Checkpoint]:
        """Yield a tag's version now, and again whenever it has moved.

        It waits while the tag is absent. Once the registry has answered, it also waits out any outage.
        """
        version = self._check_is_here(parse_version_ref(ref))
        if str(version.selector).isdecimal() or str(version.selector).startswith("@"):
            raise FormatError(f"{version} never moves. Watch a tag, or '{version.model}:latest'.")
        if not (isinstance(interval, int | float) and 0 < interval < math.inf):
            raise FormatError(f"`interval` must be a positive number of seconds, not {interval!r:.80}.")
        return _follow_tag(self._backend, version.model, str(version.selector), interval)

    def untag(self, model: str, tag: str) -> None:
        self._backend.remove_tag(check_model(model), check_tag(tag))

    def delete(self, ref_or_model: str, *, force: bool = False) -> None:
        """Delete a version, or a model with all its versions. What is tagged needs `force`."""
        ref = self._check_is_here(parse_ref(ref_or_model))
        if ref.selector is None:
            self._backend.delete_model(ref.model, force=force)
        else:
            self._backend.delete_version(ref.model, ref.selector, force=force)

    def undelete(self, ref_or_model: str) -> list[Version]:
        """Bring back a version, or what a model's last deletion took, with the tags that are still free.

        This works until gc has freed them, which by default is 7 days after it first finds them deleted.
        """
        found = self._check_is_here(parse_ref(ref_or_model))
        return self._backend.undelete(found.model, found.selector)

    def __repr__(self) -> str:
        return f"<weightsvc.Registry {self._backend.location}>"

    def _check_is_here(self, ref: Ref) -> Ref:
        """Return the ref, or raise a FormatError if it names another server."""
        if ref.server not in (None, self._backend.location):
            raise FormatError(f"{ref} names another registry than this one, {self._backend.location}.")
        return ref


def connect(location: PathOrUrl | None = None, *, token: str | None = None) -> Registry:
    """Return the registry in a directory or at an http(s) URL.

    The default is WEIGHTSVC_REGISTRY, else the user's data directory. WEIGHTSVC_TOKEN is sent to the
    default registry only.
    """
    return Registry(backend_for(location, token))


def save(
    what: object,
    target: str,
    *,
    metadata: Mapping[str, Any] | None = None,
    probe: Any = None,
    files: Files = None,
    parents: Parents = None,
    partial: bool = False,
) -> Checkpoint:
    """Store a new version, and return it.

    Args:
        what: A Keras model or layer, whose config and optimizer state are kept too; a tf.Module; a
            torch.nn.Module; a JAX pytree; a list of variables; a nest of mappings and lists with arrays or
            variables in it; or a Checkpoint. If it is sharded over several processes, each calls this.
        target: "model", or "model:tag" to move that tag too; either may follow a server's URL.
        metadata: Anything that JSON can hold.
        probe: For `verify`: a batch, which is stored with what each layer makes of it. Or a mapping from
            layer names to `(inputs, outputs)` that were recorded elsewhere.
        files: What belongs to the model, such as its config: relative paths to bytes, or to files on disk.
        parents: Checkpoints, refs, paths or URLs. By default, what `restore`, `load_model` or an initializer
            read into the model, or the Checkpoint that is saved.
        partial: Leave out what has no array form. By default that is an error, and nothing is stored.
    """

    def registry() -> Registry:
        return connect(parse_target(target).server)

    return _save(registry, what, target, metadata, probe, files, parents, partial=partial)


def _save(
    registry: Callable[[], Registry],
    what: object,
    target: str,
    metadata: Mapping[str, Any] | None,
    probe: Any,
    files: Files,
    parents: Parents,
    *,
    partial: bool,
) -> Checkpoint:
    """Store a version in what `registry` returns, together with any other ranks that hold shards of it."""
    # These are imported only now, so that programs that only read start sooner.
    from weightsvc._checkpoint.partial import beyond_scope, leave_out
    from weightsvc._formats.model_folders import with_files
    from weightsvc._frameworks.capture import capture, live_variables_in, process_group_of, walked
    from weightsvc._frameworks.together import save_together
    from weightsvc._restore.ranks import fail_together

    contents = walked(what)
    group = process_group_of(what, contents)

    @functools.cache
    def destination() -> tuple[Backend, Ref]:
        found = registry()
        return found._backend, found._check_is_here(parse_target(target))

    def complete(checkpoint: Checkpoint) -> Checkpoint:
        # A probe runs the model, in which all ranks must take part. The files are those of rank 0.
        with_probe = checkpoint if probe is None else _with_probe(checkpoint, what, probe)
        if group and group.rank != 0:
            return checkpoint
        if files is None:
            return with_probe
        # What has files is no scope any more, so the push could not tell what the scope has lost.
        return with_files(leave_out(with_probe, beyond_scope(with_probe), "save", partial=partial), files)

    def named() -> list[str] | None:
        return None if parents is None else as_parents(destination()[0], parents)

    def store() -> int:
        # A rank that left here on its own would meet the others with its next save, and so mix two steps.
        backend, to = fail_together(group, "save", destination)
        if group:
            return save_together(group, contents, backend, to, complete, metadata, named, partial=partial)
        checkpoint = complete(capture(contents, may_view=True))
        return push(
            checkpoint, backend, to.model, to.selector, metadata, parents=named(), partial=partial
        ).number

    number = group.meet_to_save(target, live_variables_in(contents), store) if group else store()
    backend, to = destination()
    return backend.open_version(to.model, str(number))


def _with_probe(checkpoint: Checkpoint, what: object, probe: Any) -> Checkpoint:
    """Return the checkpoint with a probe: activations that the user gives, or a batch run through `what`."""
    from weightsvc._frameworks.probes import encode_activations
    from weightsvc._frameworks.table import framework_of
    from weightsvc._restore.framework import NO_BATCH

    hidden_values = encode_activations(probe, _keras_mask_of)
    if hidden_values is None:
        framework = framework_of(what)
        if framework is None:
            raise FormatError(NO_BATCH)
        hidden_values = framework.record_probe(what, probe)
    return with_hidden(checkpoint, PROBE_SCOPE, hidden_values)


def _keras_mask_of(tensor: Any) -> Any:
    """Return a tensor's Keras mask or None, without importing Keras into a program that has not."""
    if not (sys.modules.get("keras") or sys.modules.get("tf_keras")):
        return None
    from weightsvc._frameworks.keras.private import mask_of

    return mask_of(tensor)


def _follow_tag(backend: Backend, model: str, tag: str, interval: float) -> Iterator[Checkpoint]:
    """Yield each version that a tag is found at, asking again every `interval` seconds."""
    seen = None
    has_answered = False
    is_down = False
    while True:
        checkpoint = None
        try:
            with contextlib.suppress(NotFoundError):
                number = backend.resolve(model, tag).number
                if number != seen:
                    checkpoint = backend.open_version(model, str(number))
            has_answered, is_down = True, False
        except UnavailableError as error:
            # A registry that has never answered is more likely a wrong address than an outage.
            if not has_answered:
                raise
            if not is_down:
                logging.getLogger("weightsvc").warning("Still watching %s:%s. %s", model, tag, error)
            is_down = True
        if checkpoint is None:
            time.sleep(interval)
        else:
            seen = number
            yield checkpoint
