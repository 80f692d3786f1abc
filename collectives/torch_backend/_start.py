"""Makes the default process group out of a communicator that the user has started."""

import os
import sys
import warnings

import torch.distributed as dist

from collectives._operations.runner import refuse
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import PROGRESS, Backend

from ._names import NAME
from ._registry import check_torch

_CALL = "torch_backend.init"


def init(comm: Backend) -> None:
    """Collective: start `torch.distributed` on `comm`, in place of `init_process_group`.

    It sets RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE. `destroy_process_group` leaves `comm` open.
    """
    check_torch(_CALL)
    if not isinstance(comm, Backend):
        raise UsageError(
            f"{_CALL}: comm must be a built-in communicator, such as collectives.init() returns, "
            f"not {type(comm).__name__}"
        )
    if comm.backend == "threads" and comm.size > 1:
        raise UsageError(
            f"{_CALL}: torch.distributed has one rank per process, but these {comm.size} ranks are threads. "
            "Start them with torchrun, mpirun or collectives.spawn"
        )
    if dist.is_initialized():
        remedy = "Remove the call to init_process_group, or call destroy_process_group first"
        refuse(_CALL, comm, UsageError(f"torch.distributed has already been started. {remedy}"))
    _start_default_group(comm)
    _set_variables(comm)


def _start_default_group(comm: Backend) -> None:
    # These use parts of torch that a version which is too old may lack.
    from ._group import Group
    from ._store import open_store

    store = open_store(comm, _CALL)
    os.environ.pop("TORCH_DIST_INIT_BARRIER", None)  # the ranks have just met, and may share no store
    # torch's hook holds back all output until the one before it returns, and ours ends the job.
    hook, world = sys.excepthook, Group(comm, store, owns_comm=False)
    dist.init_process_group(NAME, store=store, rank=comm.rank, world_size=comm.size, pg_options=world)
    sys.excepthook = hook


def _set_variables(comm: Backend) -> None:
    """A lone process keeps those that tell of a job which it has not joined."""
    variables = {
        "RANK": str(comm.rank),
        "WORLD_SIZE": str(comm.size),
        "LOCAL_RANK": str(comm.local_rank),
        "LOCAL_WORLD_SIZE": str(comm.local_size),
    }
    told = os.environ.get("WORLD_SIZE", "")
    if max(comm.size, PROGRESS.job_size) == 1 and told.isdecimal() and int(told) > 1:
        warnings.warn(
            f"collectives: WORLD_SIZE is {told}, but this process has not joined that job, and is rank 0 of "
            "1 in torch.distributed. To join it, pass the communicator of `collectives.init()`, or call "
            f'init_process_group("{NAME}") instead',
            RuntimeWarning,
            stacklevel=3,
        )
        variables = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(variables)
