"""The variables that make new processes the ranks of one job."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from collectives.comm._api.launcher import LINK, reserved_port
from collectives.comm._api.seats import INTERFACE, LOOPBACK, SECRET, Address

#: How the names begin that tell a process of its place in another job. Settings of that job stay.
_OUTER_JOB = (
    *("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_COMM_WORLD_", "JSM_NAMESPACE_", "PALS_"),
    *("ALPS_APP_PE", "FLUX_TASK_", "FLUX_JOB_SIZE", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"),
    *("TORCHELASTIC_", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("COLLECTIVES_SEAT", "COLLECTIVES_RANK_PID", LINK),
)


def leave_outer_job() -> None:
    """For a launcher that another launcher has started. It is no rank of that one's job."""
    for name in list(os.environ):
        if name.startswith(_OUTER_JOB) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]


def job_variables(size: int, local_size: int, master: Address) -> dict[str, str]:
    """The environment that a job's ranks on this host have in common."""
    dropped = (*_OUTER_JOB, INTERFACE) if size == local_size else _OUTER_JOB
    return {name: value for name, value in os.environ.copy().items() if not name.startswith(dropped)} | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": master.host,
        "MASTER_PORT": str(master.port),
    }


def rank_variables(rank: int, local_rank: int) -> dict[str, str]:
    return {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}


@contextmanager
def local_job(size: int) -> Iterator[Iterator[dict[str, str]]]:
    """Each rank's environment, for a job on this host. Its port is reserved until the block ends."""
    with reserved_port(LOOPBACK) as master:
        common = job_variables(size, size, master) | {SECRET: secrets.token_hex()}
        yield (common | rank_variables(rank, rank) for rank in range(size))
