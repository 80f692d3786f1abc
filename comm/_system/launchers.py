"""Which launcher started this process, going by its environment."""

import os
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

HYDRA, OPEN_MPI, SRUN = "Hydra's mpirun", "Open MPI's mpirun", "srun"
TORCHRUN, LIGHTNING, TORCH_STYLE = "torchrun", "Lightning", "a launcher that sets WORLD_SIZE"


class Launcher(NamedTuple):
    name: str
    rank: int
    size: int | None  # None if the launcher does not say
    local_rank: int = 0

    @property
    def started_several(self) -> bool:
        return self.rank > 0 or (self.size or 1) > 1

    @property
    def starts_mpi(self) -> bool:
        return self.name not in (TORCHRUN, LIGHTNING, TORCH_STYLE)

    @property
    def networks(self) -> list[str]:
        """The back ends over which its ranks can meet, in order of preference."""
        return ["mpi", *["tcp"] * has_meeting_point()] if self.starts_mpi else ["tcp"]

    def describe(self) -> str:
        if self.size is None:
            return f"{self.name} started this process as rank {self.rank}"
        return f"{self.name} started {self.size} processes"


# Each row has a name, then the variables for the rank, the size and the local rank. The first row with the
# most of them set counts. An mpirun inherits the variables of the scheduler that it runs under, so
# schedulers come later. Only a Slurm step, not a bare sbatch script, has a task count.
_WITH_SIZE = (
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    (HYDRA, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("MVAPICH's launcher", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    ("PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"),
    (SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("a PMI launcher", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK"),
)
# These rows have the number of ranks on this host, a lower bound, in place of the size. Only the rank's
# variable need be set.
_WITHOUT_SIZE = (
    (HYDRA, "PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # with -pmi-port
    ("PALS", "PALS_RANKID", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"),
    ("aprun", "ALPS_APP_PE", "", ""),
    ("a PMIx launcher", "PMIX_RANK", "", ""),
)
_TORCH = (
    (TORCHRUN, "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    (TORCH_STYLE, "RANK", "WORLD_SIZE"),
    (LIGHTNING, "LOCAL_RANK", "WORLD_SIZE", "LOCAL_RANK"),
    (TORCH_STYLE, "NODE_RANK", "WORLD_SIZE"),
)


def detect() -> Launcher | None:
    """The launcher and this process's place in its job, or None for a process started alone."""
    mpi = _mpi_launcher()
    torch = next((found for row in _TORCH if (found := _read(*row)) and (found.size or 0) > 1), None)
    # Programs set torch's variables under mpirun too. So they count only if torchrun has signed them,
    # or if no MPI launcher can have started several processes.
    if torch and ("TORCHELASTIC_RUN_ID" in os.environ or mpi is None or mpi.size == 1):
        return torch
    return mpi


def _mpi_launcher() -> Launcher | None:
    rows = (*_WITH_SIZE, *(row[:3] for row in _WITH_SIZE))
    sized = next(filter(None, (_read(*row) for row in rows)), None)
    if sized and (sized.name != SRUN or sized.started_several):
        return sized
    # A step of one task is often a shell, in which another launcher runs.
    unsized = list(_unsized_launchers())
    return next((found for found in unsized if found.started_several), sized or next(iter(unsized), None))


def _unsized_launchers() -> Iterator[Launcher]:
    for name, rank_variable, local_size, local_rank in _WITHOUT_SIZE:
        if (rank := number(rank_variable)) is not None:
            size = number(local_size) or 1
            yield Launcher(name, rank, size if size > max(rank, 1) else None, number(local_rank) or 0)
    for name, rank_variable, _, local_rank in reversed(_WITH_SIZE):  # the general names come last there
        rank = number(rank_variable)
        if rank or (rank == 0 and name != SRUN):  # a bare sbatch script is task 0 too
            yield Launcher(name, rank, None, number(local_rank) or 0)


def _read(name: str, *variables: str) -> Launcher | None:
    numbers = [found for variable in variables if (found := number(variable)) is not None]
    return Launcher(name, *numbers) if len(numbers) == len(variables) else None


def number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def has_meeting_point() -> bool:
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


def in_multiprocessing_child() -> bool:
    """It is true as early as the child's import of the main module."""
    module = sys.modules.get("multiprocessing")
    return bool(
        module and (module.parent_process() or getattr(module.current_process(), "_inheriting", False))
    )


def sign_of_a_job() -> str | None:
    """Why this process may be one of several, where `detect` cannot say that it is."""
    launcher = detect()
    if launcher and launcher.size is None:
        return f"{launcher.describe()} without saying of how many"
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return f"torch.distributed has {dist.get_world_size()} ranks"
    if in_multiprocessing_child():
        return "multiprocessing (or torch's mp.spawn) started it, and that tells it of no job"
    if (size := number("HOROVOD_SIZE") or 0) > 1:
        return f"horovodrun started {size} processes"
    unreadable = [name for name in ("RANK", "WORLD_SIZE") if name in os.environ and number(name) is None]
    if unreadable and has_meeting_point() and number("WORLD_SIZE") != 1:
        name = unreadable[0]
        return f"MASTER_ADDR is set. {name} is {os.environ[name]!r}, not a whole number from 0 up"
    # RANK and WORLD_SIZE are common words, which mean little without torch's meeting point.
    for variable, alone in (("LOCAL_RANK", 0), ("RANK", 0), ("WORLD_SIZE", 1)):
        if (number(variable) or 0) > alone and (variable == "LOCAL_RANK" or "MASTER_ADDR" in os.environ):
            return f"{variable} is {os.environ[variable]}"
    return None


def warn_if_not_alone() -> None:
    """For a process that is about to be rank 0 of 1 without having asked for that."""
    if sign := sign_of_a_job():
        warnings.warn(
            f"collectives: this process is rank 0 of 1 and has joined no job, though {sign}. To join one, "
            "use `torchrun`, `collectives.spawn`, or the `mpirun` of the MPI that mpi4py loads. "
            'If it is meant to be alone, call init("noop")',
            RuntimeWarning,
            stacklevel=1,
        )
