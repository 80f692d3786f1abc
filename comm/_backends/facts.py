"""The libraries underneath, seen directly: what they say of themselves, and MPI's calls with no checks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectives.comm._backends.mpi.process import load_mpi, start_mpi
from collectives.comm._base.errors import BackendUnavailableError, LaunchError
from collectives.comm._group.communicator import Backend, group_of
from collectives.comm._system import launchers


class MPIFacts(NamedTuple):
    vendor: str
    version: str
    standard: str
    thread_level: str


def network_of(comm: Backend) -> str | None:
    """What carries its data between hosts, apart from NCCL: "mpi" or "tcp". It is None within a process."""
    name = group_of(comm).endpoint.transport.network_name
    return name if name in ("mpi", "tcp") else None


def has_mpi_library() -> bool:
    try:
        load_mpi()
    except BackendUnavailableError:
        return False
    return True


def why_not_mpi_world(comm: Backend) -> str | None:
    """None if MPI's world has the ranks of `comm`, in its order. Collective, since it may start MPI."""
    launcher = launchers.detect()
    if launcher and not launcher.starts_mpi:
        return f"{launcher.name} starts no MPI job. Use `mpirun -n {comm.size}` for that"
    try:
        world = start_mpi()
    except (BackendUnavailableError, LaunchError) as error:
        return str(error)
    if (world.rank, world.size) != (comm.rank, comm.size):
        return f"rank {comm.rank} of {comm.size} is rank {world.rank} of {world.size} to MPI"
    return None


def mpi_facts() -> MPIFacts:
    """Starts MPI if need be."""
    start_mpi()
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    names = ("single", "funneled", "serialized", "multiple")
    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in names}
    dotted = (".".join(map(str, numbers)) for numbers in (version, MPI.Get_version()))
    return MPIFacts(vendor, next(dotted), next(dotted), levels[MPI.Query_thread()])


def nccl_version() -> str:
    """The version of the NCCL that CuPy loads."""
    try:
        from cupy.cuda import nccl

        code = nccl.get_version()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise BackendUnavailableError(str(error).strip().partition("\n")[0]) from error
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def raw_call(
    operation: str, x: NDArray[Any], out: NDArray[Any], op: str | None, root: int
) -> Callable[[], object]:
    """One call of mpi4py on the world, with equal shares. All-reduce and broadcast work in place on `x`."""
    world = start_mpi()
    from mpi4py import MPI

    if op is None or x.dtype == bool:
        x, out = x.view(np.uint8), out.view(np.uint8)
    mpi_op = getattr(MPI, (op or "sum").upper())
    dest, source = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, x, mpi_op),
        "broadcast": partial(world.Bcast, x, root),
        "reduce_scatter": partial(world.Reduce_scatter_block, x, out, mpi_op),
        "all_gather": partial(world.Allgather, x, out),
        "all_to_all": partial(world.Alltoall, x, out),
        "reduce": partial(world.Reduce, x, out, mpi_op, root),
        "gather": partial(world.Gather, x, out, root),
        "scatter": partial(world.Scatter, x, out, root),
        "send_recv": partial(world.Sendrecv, x, dest, 0, out, source, 0),
        "barrier": world.Barrier,
    }
    return calls[operation]
