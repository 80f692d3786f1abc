"""Registers the back end with torch, and makes the default process group."""

import os
import sys
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from collectives._operations.runner import refuse
from collectives.comm._backend import Backend
from collectives.comm._errors import UsageError

from ._checks import agree
from ._group import NAME, Group

_CALL = "torch_backend.init"


def init(comm: Backend) -> None:
    """Collective: start `torch.distributed` on `comm`, in place of `init_process_group`.

    It sets RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE. `destroy_process_group` leaves `comm` open.
    """
    if not isinstance(comm, Backend):
        raise UsageError(
            f"{_CALL}: comm must be a built-in communicator, such as collectives.init() returns, "
            f"not {type(comm).__name__}"
        )
    if comm.backend == "threads" and comm.size > 1:
        raise UsageError(
            f"{_CALL}: torch.distributed has one rank per process, but these {comm.size} ranks are threads. "
            "Start them with mpirun"
        )
    if dist.is_initialized():
        remedy = "Remove the call to init_process_group, or call destroy_process_group first"
        refuse(_CALL, comm, UsageError(f"torch.distributed has already been started. {remedy}"))
    agree(comm, _CALL, {})

    os.environ.pop("TORCH_DIST_INIT_BARRIER", None)  # the ranks have just met, and they share no store
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # torch's hook holds back all output until the one before it returns, and ours ends the job.
    hook = sys.excepthook
    dist.init_process_group(NAME, store=HashStore(), rank=comm.rank, world_size=comm.size, pg_options=comm)
    sys.excepthook = hook
    os.environ.update(
        RANK=str(comm.rank),
        WORLD_SIZE=str(comm.size),
        LOCAL_RANK=str(comm.local_rank),
        LOCAL_WORLD_SIZE=str(comm.local_size),
    )


def _create(options: Any, comm: object) -> Group:
    if isinstance(comm, Backend):
        return Group(comm, owns_comm=False)
    world = dist.group.WORLD
    if not isinstance(world, Group):
        raise UsageError(f'the "{NAME}" back end is started by collectives.{_CALL}(comm)')
    # Only a torch that does not hand `new_group` to the default group gets here.
    group = world.new_group(options.global_ranks_in_group, options.timeout)
    assert group is not None
    return group
