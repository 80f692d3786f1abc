"""Ranks that an MPI launcher started."""

from mpi4py import MPI

from .interface import Location, Processes


def find_ranks(comm: MPI.Intracomm) -> Processes:
    """Collective. It has no deadline, so all ranks must be known to be there."""
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    first_rank = ranks_in(comm, host)[0]
    host.Free()
    return Processes(ranks_in(MPI.COMM_WORLD, comm), Location(MPI.Get_processor_name(), first_rank))


def ranks_in(whole: MPI.Comm, part: MPI.Comm) -> list[int]:
    """The numbers that the ranks of `part` have in `whole`."""
    part_group, whole_group = part.Get_group(), whole.Get_group()
    ranks = part_group.Translate_ranks(None, whole_group)
    part_group.Free()
    whole_group.Free()
    return ranks
