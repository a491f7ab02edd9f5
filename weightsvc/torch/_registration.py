"""Registers Python functions as PyTorch operators, which torch.compile and torch.export treat as a whole."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from weightsvc.torch._arguments import refuse

Function = Callable[..., Any]

_LIBRARY = torch.library.Library("weightsvc", "DEF")
# An operator reads values on the host, which a CUDA graph cannot record. Older releases lack that tag.
_TAGS = tuple(
    getattr(torch.Tag, name) for name in ("pt2_compliant_tag", "cudagraph_unsafe") if hasattr(torch.Tag, name)
)


def operator(outputs_like: Function, backward: Function | None = None) -> Callable[[Function], Function]:
    """Return a decorator that registers a function under its own name, and replaces it with the operator.

    Args:
        outputs_like: It takes the function's arguments, and returns empty tensors like its outputs.
        backward: It takes the gradient of the first output, the function's arguments, and its other outputs.
            It returns the gradients of the first arguments. Without it, all outputs must be integers.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, op_name=name, mutates_args=()), tags=_TAGS)
        # Where torch.compile leaves an operator out of its graph, it would otherwise trace into the function.
        _LIBRARY.impl(name, torch.compiler.disable(function), "CompositeExplicitAutograd")
        op: Function = getattr(torch.ops.weightsvc, name).default
        torch.library.register_fake(op, _refusing_meta_among_real(outputs_like), lib=_LIBRARY)
        if backward is None:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
            return op
        return _differentiable(op, backward)

    return register


def _refusing_meta_among_real(outputs_like: Function) -> Function:
    """Wrap `outputs_like` so that it refuses a meta tensor among real ones.

    With any argument on the meta device PyTorch skips the kernel, which would leave real outputs unwritten.
    """

    def checked(first: torch.Tensor, *others: Any) -> Any:
        if not first.is_meta and any(isinstance(each, torch.Tensor) and each.is_meta for each in others):
            refuse(f"No argument may be on the meta device, since the points are on {first.device}")
        return outputs_like(first, *others)

    return checked


def no_second_derivatives(*_: Any) -> NoReturn:
    """Stand as the `backward` of an operator that computes a gradient."""
    raise RuntimeError("weightsvc's graph ops have no second derivatives.")


def _differentiable(op: Function, gradients_of: Function) -> Function:
    """Register the gradient of an operator, and return a function that calls the operator with it."""

    class Differentiable(torch.autograd.Function):  # type: ignore[misc]
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return op(*arguments)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            # An operator's first output is its result, which no gradient needs and a caller may overwrite.
            kept = (*inputs, *output[1:]) if isinstance(output, tuple) else inputs
            ctx.save_for_backward(*(each for each in kept if isinstance(each, torch.Tensor)))
            ctx.others = {at: each for at, each in enumerate(kept) if not isinstance(each, torch.Tensor)}
            ctx.input_count = len(inputs)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
            kept = list(ctx.saved_tensors)
            for at, other in ctx.others.items():
                kept.insert(at, other)
            gradients = gradients_of(grad, *kept)
            return (*gradients, *[None] * (ctx.input_count - len(gradients)))

    torch.library.register_autograd(
        op, Differentiable.backward, setup_context=Differentiable.setup_context, lib=_LIBRARY
    )

    def call(*arguments: Any) -> Any:
        # A traced graph needs the operator, with its gradient. torch.func takes only an autograd.Function.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return op(*arguments)
        return Differentiable.apply(*arguments)

    return call
