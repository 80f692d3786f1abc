"""Answers requests for Gloo with this back end.

torch builds Gloo in a branch of its own, which no registration reaches. But every group is made by one
function, which torch looks up at each call. Wrapping that works whoever has imported `init_process_group`.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from ._names import FOR_GLOO, NAME
from ._registry import check_torch


def replace_gloo() -> None:
    """From now on, this process's requests for "gloo", or for the default on CPUs, get this back end.

    All ranks must call it before they make the group. `dist.get_backend` still gives the name that was
    asked for, and `group.name()` gives "collectives".
    """
    check_torch("replace_gloo")
    _wrap_once()


@cache
def _wrap_once() -> None:
    c10d: Any = dist.distributed_c10d
    c10d._new_process_group_helper = _without_gloo(c10d._new_process_group_helper)


def _without_gloo(make: Callable[..., Any]) -> Callable[..., Any]:
    signature, c10d = inspect.signature(make), dist.distributed_c10d

    @wraps(make)
    def make_without_gloo(*args: Any, **named: Any) -> Any:
        call = signature.bind(*args, **named)
        asked = call.arguments["backend"]
        config = c10d.BackendConfig(asked)
        if not _is_ours(config.get_device_backend_map()):
            return make(*args, **named)
        call.arguments.update(backend=NAME, backend_options=FOR_GLOO)
        known = set(c10d._world.pg_map)
        group, store = make(*call.args, **call.kwargs)
        if group in c10d._world.pg_map and group not in known:
            # Libraries branch on the name, and `monitored_barrier` insists on it.
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    return make_without_gloo


def _is_ours(backends: dict[str, Any]) -> bool:
    """A group of ours serves all its devices, so it cannot leave the GPUs to another back end."""
    if "gloo" not in backends.values():
        return False
    others = {device: name for device, name in backends.items() if name != "gloo"}
    if not torch.cuda.is_available():
        others.pop("cuda", None)
    if others:
        warnings.warn(
            f"collectives: replace_gloo leaves Gloo in a group that also has {', '.join(others.values())}. "
            'For CPU tensors, make a group with new_group(backend="gloo")',
            RuntimeWarning,
            stacklevel=1,
        )
    return not others
