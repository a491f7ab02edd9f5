"""What `layouts="torch"` needs to know of the source, beyond one variable's name."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, whole_of
from weightsvc._checkpoint.derived import as_variable
from weightsvc._checkpoint.expressions import Expression, Stored
from weightsvc._restore import torch_layers
from weightsvc._restore.layouts import Layout
from weightsvc._restore.model import LiveModel, LiveVariable, derives_from
from weightsvc._restore.old_layouts import Conversion
from weightsvc._restore.scopes import Address, ScopeRule


class Assembled(NamedTuple):
    stored: Variable
    layout: Layout
    made_of: tuple[Variable, ...]


class TorchSources:
    def __init__(self, model: LiveModel, rule: ScopeRule) -> None:
        self._layers, self._rule = dict(model.layers), rule
        self._by_slashes = functools.cache(_by_slashes)

    def find(self, address: Address) -> Variable | None:
        """Either side's names may have kept their dots."""
        return self._by_slashes(address.checkpoint).get(address.name.replace(".", "/"))

    def assemble(self, target: LiveVariable, name: str, address: Address) -> Assembled | None:
        """Return a variable of a recurrent or attention layer, if the source has PyTorch's tensors for it."""
        scope, _, leaf = name.rpartition("/")
        owner, around = target.owners.get(name), self._layers.get(scope.rpartition("/")[0])
        try:
            if derives_from(owner, *torch_layers.CELLS):
                module, suffixes = torch_layers.recurrent_module(scope, self._layers)
                find = self._finder(module, name, address)
                made = next(
                    filter(None, (torch_layers.of_cell(owner, leaf, find, s) for s in suffixes)), None
                )
                doubt = (
                    None
                    if getattr(owner, "reset_after", True)
                    else "the gates of a GRU with reset_after=True"
                )
                return _assembled(made, Layout(doubt=doubt), "as PyTorch's recurrent layers")
            if derives_from(around, *torch_layers.ATTENTIONS) and leaf in ("kernel", "bias"):
                made = self._projection(target, name, address)
                return _assembled(made, Layout(is_assumed=leaf == "kernel"), "as PyTorch's attention")
        except MismatchError as error:
            raise MismatchError(
                f"Cannot restore {name!r} from PyTorch's layout: {error}. Nothing was changed."
            ) from None
        return None

    def _projection(self, target: LiveVariable, name: str, address: Address) -> Expression | None:
        scope, _, leaf = name.rpartition("/")
        module, _, role = scope.rpartition("/")
        # `scope` may lead to the projection's own module, or to its very tensor.
        own = self._finder(scope, name, address)("weight" if leaf == "kernel" else leaf) or self.find(address)
        if own is not None:
            return torch_layers.split_into_heads(Stored(own), role, target.shape)
        return torch_layers.of_attention(role, leaf, target.shape, self._finder(module, name, address))

    def _finder(self, module: str, name: str, address: Address) -> torch_layers.Find:
        """Look within the source's counterpart of the scope `module`, in which `name` lies."""
        tail = name.removeprefix(module).lstrip("/")
        if not f"/{address.name}".endswith(f"/{tail}"):
            return lambda _: None
        home = address.name.removesuffix(tail).rstrip("/")
        return lambda inner: self.find(Address(address.checkpoint, join(home, inner)))


def _assembled(expression: Expression | None, layout: Layout, title: str) -> Assembled | None:
    if expression is None:
        return None
    if isinstance(expression, Stored):
        return Assembled(expression.variable, Layout(), ())
    noted = layout._replace(reordering=Conversion(title, lambda array: array))
    return Assembled(as_variable(expression), noted, tuple(expression.variables()))


def _by_slashes(checkpoint: Checkpoint) -> dict[str, Variable]:
    return {name.replace(".", "/"): variable for name, variable in checkpoint.items()} | dict(checkpoint)


def untransposed_kernel(source: Checkpoint, pairs: Iterable[tuple[LiveVariable, Variable]]) -> str | None:
    """Name a kernel that has its inputs first, as GPT-2's have. Its bias shows that, or its Dense layer."""
    by_name = _by_slashes(whole_of(source))
    for name, kernel in by_name.items():
        bias = by_name.get(name.removesuffix("weight") + "bias") if name.endswith("weight") else None
        if bias is not None and _is_oblong(kernel) and bias.shape == kernel.shape[1:]:
            return kernel.name
    for target, kernel in pairs:
        if (
            _is_oblong(kernel)
            and kernel.shape == target.shape
            and derives_from(target.owners.get(target.name), "Dense")
        ):
            return kernel.name
    return None


def _is_oblong(kernel: Variable) -> bool:
    return len(kernel.shape) == 2 and kernel.shape[0] != kernel.shape[1]
