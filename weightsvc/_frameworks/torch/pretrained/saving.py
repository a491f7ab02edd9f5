"""Describing a library's model as `save_pretrained` would write it."""

import dataclasses
from collections.abc import Mapping

from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._frameworks.torch.modules import LiveModule
from weightsvc._frameworks.torch.pretrained.library import Library, Tensors, stand_in
from weightsvc._frameworks.torch.tensors import dtype_of, is_distributed
from weightsvc._restore.model import LiveVariable


def as_pretrained(library: Library, model: LiveModule) -> LiveModule:
    """Return the model with the variables and the files that its library would write.

    Where those cannot be had, or would not load again, the model keeps its own variables.
    """
    variables = {model.keys[name]: variable for variable in model.variables for name in variable.names}
    tensors = _stand_ins(library.own)
    saved = library.to_save(tensors)
    if saved is None:
        return model
    own_ids = set(map(id, tensors.values()))
    if any(tensor.is_meta and id(tensor) not in own_ids for tensor in saved.values()):
        # The library converts some tensors, and so needs their values.
        tensors = {key: variable.first_shard.detach() for key, variable in variables.items()}
        are_at_hand = not any(each.is_meta or is_distributed(each) for each in tensors.values())
        saved = library.to_save(tensors) if are_at_hand else None

    if saved is not None and library.loads_again(_stand_ins(saved)):
        model = _with_variables(model, saved, tensors, variables)
    elif library.translate(_stand_ins(library.own)) != {key: key for key in library.own}:
        # With a config beside them, the library would take the model's own tensors for others.
        return model
    return dataclasses.replace(model, files=library.files())


def _stand_ins(tensors: Tensors) -> Tensors:
    """Return another stand-in for each key, even where the tensors are tied."""
    return {key: stand_in(tensor.shape, dtype_of(tensor)) for key, tensor in tensors.items()}


def _with_variables(
    model: LiveModule, saved: Tensors, tensors: Tensors, variables: Mapping[str, LiveVariable]
) -> LiveModule:
    """Return the model with a variable for each of `saved`, which the library has made of `tensors`."""
    own_keys = {id(tensor): key for key, tensor in tensors.items()}
    # A tied name that the library leaves out still finds its variable.
    taken = {own_keys.get(id(tensor)) for tensor in saved.values()} | saved.keys()
    listed = []
    keys: dict[str, str] = {}
    for key, tensor in saved.items():
        shape = tuple(tensor.shape)
        variable = LiveVariable([], shape, dtype_of(tensor), {whole(shape): tensor})
        if id(tensor) in own_keys:
            variable = variables[own_keys[id(tensor)]]
        tied = [model.keys[name] for name in variable.names if model.keys[name] not in taken]
        taken.update(tied)
        names = {with_slashes(each): each for each in (key, *tied)}
        listed.append(dataclasses.replace(variable, names=list(names)))
        keys |= names
    return dataclasses.replace(model, variables=listed, keys=keys)
