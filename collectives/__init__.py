"""Checked, fast collective operations for NumPy, torch and CuPy tensors."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from ._dynamo import keep_dynamo_out as _keep_dynamo_out
from .comm import Communicator, ReduceOp
from .comm._api.base import (
    BackendUnavailableError,
    CollectiveTimeoutError,
    DistributedError,
    LaunchError,
    MismatchError,
    PeerLostError,
    UsageError,
)

_keep_dynamo_out()

# The rest loads on first use, which keeps the import quick and free of torch.
_HOMES = {
    "._abort": ("abort",),
    "._elastic.job": ("Elastic",),
    "._init": ("init",),
    "._operations.copies": ("barrier", "broadcast"),
    "._operations.exchanges": ("all_to_all", "gather"),
    "._operations.grid": ("Grid", "exchange_halos"),
    "._operations.messages": ("poll", "probe", "recv", "send", "send_recv"),
    "._operations.object_messages": ("recv_object", "send_object"),
    "._operations.objects": ("all_gather_object", "broadcast_object", "gather_object", "scatter_object"),
    "._operations.peers": ("NO_RANK",),
    "._operations.reductions": ("all_reduce", "reduce"),
    "._operations.scan": ("scan",),
    "._operations.scatter": ("scatter",),
    "._operations.shards": ("all_gather", "reduce_scatter"),
    "._operations.shared": ("host_array", "shared_zeros"),
    "._profile.recording": ("profile",),
    "._spawn.caller": ("spawn",),
    "._training.balance": ("balance",),
    "._training.batch_norm": ("SyncBatchNorm",),
    "._training.gradient_sync": ("GradientSync",),
    "._training.gradients": ("average_gradients",),
    "._training.lockstep": ("lockstep",),
    "._training.sampling": ("batches", "shard"),
    "._training.state": ("broadcast_state",),
    ".comm._api.backends": ("MPICommunicator", "NCCLCommunicator", "NoOpCommunicator"),
    ".comm._api.base": ("Device", "empty_pool"),
    ".comm._api.group": ("Handle", "wait_all", "wait_any"),
    ".comm._api.system": ("default_device", "devices"),
}
_LAZY = {name: home for home, names in _HOMES.items() for name in names}
_SUBMODULES = ("testing", "torch_backend")

if TYPE_CHECKING:
    from . import testing as testing
    from . import torch_backend as torch_backend
    from ._abort import abort
    from ._elastic.job import Elastic
    from ._init import init
    from ._operations.copies import barrier, broadcast
    from ._operations.exchanges import all_to_all, gather
    from ._operations.grid import Grid, exchange_halos
    from ._operations.messages import poll, probe, recv, send, send_recv
    from ._operations.object_messages import recv_object, send_object
    from ._operations.objects import all_gather_object, broadcast_object, gather_object, scatter_object
    from ._operations.peers import NO_RANK
    from ._operations.reductions import all_reduce, reduce
    from ._operations.scan import scan
    from ._operations.scatter import scatter
    from ._operations.shards import all_gather, reduce_scatter
    from ._operations.shared import host_array, shared_zeros
    from ._profile.recording import profile
    from ._spawn.caller import spawn
    from ._training.balance import balance
    from ._training.batch_norm import SyncBatchNorm
    from ._training.gradient_sync import GradientSync
    from ._training.gradients import average_gradients
    from ._training.lockstep import lockstep
    from ._training.sampling import batches, shard
    from ._training.state import broadcast_state
    from .comm._api.backends import MPICommunicator, NCCLCommunicator, NoOpCommunicator
    from .comm._api.base import Device, empty_pool
    from .comm._api.group import Handle, wait_all, wait_any
    from .comm._api.system import default_device, devices
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f".{name}", __name__)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return __all__


del TYPE_CHECKING

__all__ = [
    "NO_RANK",
    "BackendUnavailableError",
    "CollectiveTimeoutError",
    "Communicator",
    "Device",
    "DistributedError",
    "Elastic",
    "GradientSync",
    "Grid",
    "Handle",
    "LaunchError",
    "MPICommunicator",
    "MismatchError",
    "NCCLCommunicator",
    "NoOpCommunicator",
    "PeerLostError",
    "ReduceOp",
    "SyncBatchNorm",
    "UsageError",
    "abort",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "average_gradients",
    "balance",
    "barrier",
    "batches",
    "broadcast",
    "broadcast_object",
    "broadcast_state",
    "default_device",
    "devices",
    "empty_pool",
    "exchange_halos",
    "gather",
    "gather_object",
    "host_array",
    "init",
    "lockstep",
    "poll",
    "probe",
    "profile",
    "recv",
    "recv_object",
    "reduce",
    "reduce_scatter",
    "scan",
    "scatter",
    "scatter_object",
    "send",
    "send_object",
    "send_recv",
    "shard",
    "shared_zeros",
    "spawn",
    "wait_all",
    "wait_any",
]
