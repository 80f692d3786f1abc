"""Checks that torch and the job are fit for the back end, and makes the default process group."""

import os
import re
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist

from collectives._operations.runner import refuse
from collectives.comm._api.base import BackendUnavailableError, UsageError
from collectives.comm._api.group import PROGRESS, Backend

_CALL = "torch_backend.init"
_OLDEST_TORCH = (2, 8)  # as in setup.cfg


def init(comm: Backend) -> None:
    """Collective: start `torch.distributed` on `comm`, in place of `init_process_group`.

    It sets RANK, LOCAL_RANK, WORLD_SIZE and LOCAL_WORLD_SIZE. `destroy_process_group` leaves `comm` open.
    """
    _check_torch()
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
    _start_default_group(comm)
    _set_variables(comm)


def _check_torch() -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if release < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise BackendUnavailableError(
            f"{_CALL}: the back end needs torch {oldest} or later, but this is torch {torch.__version__}. "
            f"Run `pip install 'torch>={oldest}'`"
        )


def _start_default_group(comm: Backend) -> None:
    # These use parts of torch that a version which is too old may lack.
    from ._group import Group
    from ._identity import DEVICES, NAME
    from ._store import open_store

    def create(options: Any, world: object) -> Group | None:
        if isinstance(world, Group):
            return world
        if not isinstance(dist.group.WORLD, Group):
            raise UsageError(f'the "{NAME}" back end is started by collectives.{_CALL}(comm)')
        # Only a torch that does not hand `new_group` to the default group gets here.
        return dist.group.WORLD.new_group(options.global_ranks_in_group, options.timeout, options.group_id)

    store = open_store(comm, _CALL)
    os.environ.pop("TORCH_DIST_INIT_BARRIER", None)  # the ranks have just met, and may share no store
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=DEVICES)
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
    if PROGRESS.job_size <= 1 and told.isdecimal() and int(told) > 1:
        warnings.warn(
            f"collectives: WORLD_SIZE is {told}, but this process has not joined that job, and is rank 0 of "
            f"1 in torch.distributed. Start the job with `mpirun -n {told} python ...`",
            RuntimeWarning,
            stacklevel=3,
        )
        variables = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(variables)
