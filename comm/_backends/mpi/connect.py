"""How the ranks of a new MPI communicator meet, before they have a wire on which to say goodbye."""

import time
from typing import TYPE_CHECKING

from collectives.comm._base.errors import CollectiveTimeoutError, PeerLostError, name_ranks
from collectives.comm._runtime.endpoint import Presence, could_not_start
from collectives.comm._runtime.progress import STATION
from collectives.comm._runtime.waiting import nap_after
from collectives.comm._system.rank_info import Member, numa_node, usable_cores

if TYPE_CHECKING:
    from mpi4py import MPI

_LEAST_TIMEOUT = 10  # processes start at different speeds
_ROLL_CALL_SECONDS = 1.0
_ACTIVITY = "init"


def duplicate(mpi_comm: "MPI.Intracomm", timeout: float | None) -> "MPI.Intracomm":
    """Collective: a communicator of the same ranks. It returns once they are all here."""
    from mpi4py import MPI

    ids, timeout = _world_ranks(mpi_comm), timeout if timeout is None else max(timeout, _LEAST_TIMEOUT)
    comm, request = mpi_comm.Idup()
    _wait(request, ids, timeout)
    # MPI also completes the request of a rank that has since given up, and what follows has no deadline.
    _wait(comm.Ibarrier(), ids, timeout)
    return MPI.Intracomm(comm)


def _wait(request: "MPI.Request", ids: list[int], timeout: float | None) -> None:
    """Wait without burning a core. An earlier communicator, if there is one, can tell who is missing."""
    start, asked = time.monotonic(), None
    lifeline = next(
        (line for line in STATION.lines[:] if isinstance(line, Presence) and line.is_lifeline), None
    )
    STATION.activity = _ACTIVITY
    try:
        while not any(request.Test() for _ in range(16)):
            waited = time.monotonic() - start
            STATION.progress()
            if gone := [rank for rank, id in enumerate(ids) if id in STATION.exited]:
                raise PeerLostError(f"init: {name_ranks(gone)} exited without calling it")
            if timeout is not None and lifeline and asked is None and waited > timeout - _ROLL_CALL_SECONDS:
                asked = waited
                lifeline.call_roll(lifeline.peers, closed_too=True)
            elif timeout is not None and waited > max(timeout, (asked or 0) + _ROLL_CALL_SECONDS):
                missing = _absent(lifeline, ids) if lifeline else []
                who = f"{name_ranks(missing)} did not call" if missing else f"not all {len(ids)} ranks called"
                raise CollectiveTimeoutError(f"init: {who} it within {waited:.0f} s", missing)
            time.sleep(nap_after(waited))
    finally:
        STATION.activity = "a collective"


def _absent(lifeline: Presence, ids: list[int]) -> list[int]:
    """The ranks that have not answered the roll call from inside `init`."""
    here = {peer for peer, answer in lifeline.answers.items() if answer.activity == _ACTIVITY}
    elsewhere = {lifeline.ids[peer] for peer in lifeline.peers if peer not in here}
    return [rank for rank, id in enumerate(ids) if id in elsewhere]


def _world_ranks(comm: "MPI.Intracomm") -> list[int]:
    from mpi4py import MPI

    group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return ranks


def introduce(comm: "MPI.Intracomm", device: str) -> list[Member]:
    """Collective. A host is whatever MPI says can share memory; its name only labels it."""
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    leader = node.bcast(comm.rank)
    node.Free()
    try:
        cores = usable_cores()
        me = Member(MPI.COMM_WORLD.rank, MPI.Get_processor_name(), numa_node(cores), cores, device)
    except BaseException as error:
        comm.allgather((leader, could_not_start(error)))  # the other ranks are waiting for this one's entry
        comm.Free()
        raise
    leaders, members = zip(*comm.allgather((leader, me)), strict=True)
    if reason := next((member for member in members if isinstance(member, str)), None):
        comm.Free()
        raise PeerLostError(f"init: {name_ranks(r for r, m in enumerate(members) if m == reason)} {reason}")
    names = {leader: members[leader].host for leader in leaders}
    if len(set(names.values())) < len(names):
        names = {leader: f"{name}/{number}" for number, (leader, name) in enumerate(names.items())}
    return [member._replace(host=names[leader]) for leader, member in zip(leaders, members, strict=True)]
