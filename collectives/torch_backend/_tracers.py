"""Refuses the tracers that would lose our calls. `collectives._dynamo` keeps torch.compile out."""

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from collectives.comm._api.base import UsageError

_in_jit_trace = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping TorchScript
_function_modes, _dispatch_modes = torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack
_in_profile = torch._C._autograd._profiler_enabled


def is_observed() -> bool:
    """Whether a tracer, a mode or the profiler may be watching. It is quick, and errs towards True."""
    return bool(_function_modes() or _dispatch_modes() or _in_jit_trace() or _in_profile())


def refuse_tracers(call: str) -> None:
    """They record only what passes through torch's dispatcher, which a group written in Python does not."""
    if _in_jit_trace() or get_proxy_mode() is not None:
        tracer = "torch.jit.trace" if _in_jit_trace() else "make_fx"
        raise UsageError(
            f"{call}: {tracer} would leave this call out of its graph. Use torch.compile, or the calls in "
            "torch.distributed._functional_collectives"
        )
