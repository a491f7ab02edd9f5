"""Which library a module belongs to."""

from collections.abc import Iterator
from typing import Any

import torch

from weightsvc._base.names import join, relative_to
from weightsvc._frameworks.torch.modules import LiveModule, unwrapped
from weightsvc._frameworks.torch.pretrained import private
from weightsvc._frameworks.torch.pretrained.library import Library, Tensors, stand_in
from weightsvc._frameworks.torch.pretrained.of_diffusers import Diffusers
from weightsvc._frameworks.torch.pretrained.of_peft import Peft
from weightsvc._frameworks.torch.pretrained.of_transformers import Transformers


def libraries_in(root: Any, model: LiveModule) -> dict[str, Library]:
    """Return the library of each outermost module that belongs to one, by the module's scope."""
    if not (isinstance(root, torch.nn.Module) and private.is_any_imported()):
        return {}
    return {scope: kind(module, _stand_ins_under(scope, model)) for scope, module, kind in _search(root, "")}


def _search(module: Any, scope: str) -> Iterator[tuple[str, Any, type[Library]]]:
    module = unwrapped(module)
    if kind := _kind_of(module):
        yield scope, module, kind
        return
    for name, child in module.named_children():
        yield from _search(child, join(scope, name))


def _stand_ins_under(scope: str, model: LiveModule) -> Tensors:
    own: dict[str, Any] = {}
    for variable in model.variables:
        within_scope = [relative_to(name, scope) for name in variable.names]
        keys = [name.replace("/", ".") for name in within_scope if name]
        if keys:
            own |= dict.fromkeys(keys, stand_in(variable.shape, variable.dtype))
    return own


def _kind_of(module: Any) -> type[Library] | None:
    if private.is_of_peft(module):
        return Peft
    if private.is_of_diffusers(module):
        kind: type[Library] = Diffusers
    elif private.is_of_transformers(module) and private.converts_weights():
        kind = Transformers
    else:
        return None
    if not any(map(private.is_adapter_layer, module.modules())):
        return kind
    if kind is Transformers and private.has_loaded_adapter(module):
        return Peft
    # The model's config does not describe layers that were injected into it.
    return None
