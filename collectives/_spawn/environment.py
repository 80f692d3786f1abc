"""The variables that make new processes the ranks of one job on this host."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from collectives.comm._api.seats import INTERFACE, LOOPBACK, SECRET

#: How the names begin that tell a process of its place in another job. Settings of that job stay.
_OUTER_JOB = (
    *("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_COMM_WORLD_", "JSM_NAMESPACE_", "PALS_"),
    *("ALPS_APP_PE", "FLUX_TASK_", "FLUX_JOB_SIZE", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"),
    *("TORCHELASTIC_", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("COLLECTIVES_SEAT", "COLLECTIVES_RANK_PID", INTERFACE),
)


@contextmanager
def local_job(size: int) -> Iterator[Iterator[dict[str, str]]]:
    """Each rank's environment. Until the block ends, rank 0 can listen on the port, and the system gives it
    to nobody else."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind((LOOPBACK, 0))
        common = {name: value for name, value in os.environ.copy().items() if not name.startswith(_OUTER_JOB)}
        common |= {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(reserved.getsockname()[1]),
            SECRET: secrets.token_hex(),
        }
        yield (common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
