"""Lets torch's C++ reach a group through its back end, as `torch.ops.c10d` and the flight recorder do."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from ._names import DEVICES

_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "scatter"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("gather", "gather_single", "alltoall", "all_to_all_single", "send", "recv", "recv_anysource"),
    "getBackendName",
)


class _Forwarder(Backend):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        for name in _METHODS:
            setattr(self, name, getattr(group, name))


def attach_backend(group: dist.ProcessGroup) -> Backend | None:
    """The group must keep the result alive. Before torch 2.14, a back end cannot be written in Python."""
    if not hasattr(dist.ProcessGroup, "get_backend"):
        return None
    backend, kind = _Forwarder(group), dist.ProcessGroup.BackendType.CUSTOM
    for device in DEVICES:
        group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)
    return backend
