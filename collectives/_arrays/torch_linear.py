"""A collective as a step that torch can differentiate: backwards, forwards and under `torch.func`."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from collectives._dynamo import shield


@dataclass
class LinearMap:
    """A linear function of a tensor, which treats all its axes but the first alike.

    `compute` runs it on plain data. `transpose` maps a gradient back, and can itself be differentiated.
    `before_tangent` is called before the function runs a second time, on a dual tensor's tangent.
    """

    compute: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]
    before_tangent: Callable[[], object]

    @shield
    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _Linear.apply(x, self)  # type: ignore[no-untyped-call]
        return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, function: LinearMap) -> Tensor:
        # A tangent that is known to be zero has no memory until it is cloned.
        return function.compute(x.clone() if x._is_zerotensor() else x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.function = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.function.transpose(gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        ctx.function.before_tangent()
        return ctx.function(tangent)

    @staticmethod
    def vmap(info: Any, batch_axes: tuple[int, None], x: Tensor, function: LinearMap) -> Any:
        """The batch travels as one more axis, at the end."""
        result = function(x.movedim(batch_axes[0], -1))
        return result, result.ndim - 1


# torch asks for this signature in every call.
_Linear.forward.__signature__ = signature(_Linear.forward)  # type: ignore[attr-defined]
