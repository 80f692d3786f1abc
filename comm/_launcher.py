"""Which launcher started this process, going by its environment."""

import os
from typing import NamedTuple


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int
    local_rank: int = 0


HYDRA, OPEN_MPI, SRUN, TORCHRUN = "Hydra's mpirun", "Open MPI's mpirun", "srun", "torchrun"

# Name, then the variables for rank, size and local rank. An mpirun inside a Slurm job inherits Slurm's
# variables, so Slurm comes after them; only a step, not a bare sbatch script, has a task count.
_LAUNCHERS = (
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    (HYDRA, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    (SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
# The same for those that tell less. Hydra's `-pmi-port` gives only the local size, which is a lower bound.
_SPARING_LAUNCHERS = (
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("a PMI launcher", "PMI_RANK", "PMI_SIZE"),
    (SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    (HYDRA, "PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
)
_TORCHRUN = (TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK")


def _read(name: str, *variables: str) -> Launcher | None:
    values = [os.environ.get(variable, "") for variable in variables]
    return Launcher(name, *map(int, values)) if all(value.isdecimal() for value in values) else None


def detect() -> Launcher | None:
    """The launcher and this process's place in its job, or None for a process started alone."""
    torchrun = _read(*_TORCHRUN)
    if torchrun and torchrun.size == 1:
        torchrun = None
    if torchrun and "TORCHELASTIC_RUN_ID" in os.environ:
        return torchrun
    found = next(filter(None, (_read(*row) for row in (*_LAUNCHERS, *_SPARING_LAUNCHERS))), None)
    # Without its own marker, torchrun's variables count only when no MPI launcher is in sight:
    # programs set them for torch.distributed under mpirun too.
    return found or torchrun
