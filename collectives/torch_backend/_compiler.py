"""Keeps torch's tracers out of the back end."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from collectives.comm._errors import UsageError

C = TypeVar("C", bound=type)


def untraced(cls: C) -> C:
    """Make `torch.compile` run the methods that torch calls, and all that they call, as they are."""
    for name, method in list(vars(cls).items()):
        is_for_torch = not name.startswith("_") or hasattr(cls.__base__, name)
        if isinstance(method, FunctionType) and is_for_torch and name != "__init__":
            setattr(cls, name, _disabled(method))
    return cls


def _disabled(method: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` imports Dynamo, which takes seconds, so it waits until someone else has."""
    guarded = cache(lambda: torch.compiler.disable(method))  # type: ignore[no-untyped-call]

    @wraps(method)
    def call(*args: Any, **named: Any) -> Any:
        return (guarded() if "torch._dynamo" in sys.modules else method)(*args, **named)

    return call


def refuse_make_fx(call: str) -> None:
    """It records only what passes through torch's dispatcher, which a group written in Python does not."""
    if get_proxy_mode() is not None:
        raise UsageError(
            f"{call}: make_fx would leave this call out of its graph. Use torch.compile, torch.export or "
            "torch.distributed._functional_collectives"
        )
