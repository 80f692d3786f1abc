"""How the ranks of a new MPI communicator meet, before they have a transport for close notices."""

import time
from typing import TYPE_CHECKING

from collectives.comm._base.errors import CollectiveTimeoutError, PeerLostError, name_ranks
from collectives.comm._runtime.endpoint import Endpoint, could_not_start
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.waiting import sleep_after
from collectives.comm._system.rank_info import RankInfo, numa_node, usable_cores

if TYPE_CHECKING:
    from mpi4py import MPI

_LEAST_TIMEOUT = 10  # processes start at different speeds
_PROBE_SECONDS = 1.0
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
    connection = next(
        (
            endpoint
            for endpoint in PROGRESS.endpoints[:]
            if isinstance(endpoint, Endpoint) and endpoint.is_control_connection
        ),
        None,
    )
    PROGRESS.activity = _ACTIVITY
    try:
        while not any(request.Test() for _ in range(16)):
            waited = time.monotonic() - start
            PROGRESS.poll()
            if gone := [rank for rank, id in enumerate(ids) if id in PROGRESS.exited]:
                raise PeerLostError(f"init: {name_ranks(gone)} exited without calling it")
            if timeout is not None and connection and asked is None and waited > timeout - _PROBE_SECONDS:
                asked = waited
                connection.probe_status(connection.peers, closed_too=True)
            elif timeout is not None and waited > max(timeout, (asked or 0) + _PROBE_SECONDS):
                missing = _absent(connection, ids) if connection else []
                who = f"{name_ranks(missing)} did not call" if missing else f"not all {len(ids)} ranks called"
                raise CollectiveTimeoutError(f"init: {who} it within {waited:.0f} s", missing)
            time.sleep(sleep_after(waited))
    finally:
        PROGRESS.activity = "a collective"


def _absent(connection: Endpoint, ids: list[int]) -> list[int]:
    """The ranks that have not replied to the status probe from inside `init`."""
    here = {peer for peer, reply in connection.replies.items() if reply.activity == _ACTIVITY}
    elsewhere = {connection.ids[peer] for peer in connection.peers if peer not in here}
    return [rank for rank, id in enumerate(ids) if id in elsewhere]


def _world_ranks(comm: "MPI.Intracomm") -> list[int]:
    from mpi4py import MPI

    group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return ranks


def introduce(comm: "MPI.Intracomm", device: str) -> list[RankInfo]:
    """Collective. A host is whatever MPI says can share memory; its name only labels it."""
    from mpi4py import MPI

    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    leader = node.bcast(comm.rank)
    node.Free()
    try:
        cores = usable_cores()
        me = RankInfo(MPI.COMM_WORLD.rank, MPI.Get_processor_name(), numa_node(cores), cores, device)
    except BaseException as error:
        comm.allgather((leader, could_not_start(error)))  # the other ranks are waiting for this one's entry
        comm.Free()
        raise
    leaders, rank_infos = zip(*comm.allgather((leader, me)), strict=True)
    if reason := next((info for info in rank_infos if isinstance(info, str)), None):
        comm.Free()
        raise PeerLostError(
            f"init: {name_ranks(r for r, m in enumerate(rank_infos) if m == reason)} {reason}"
        )
    names = {leader: rank_infos[leader].host for leader in leaders}
    if len(set(names.values())) < len(names):
        names = {leader: f"{name}/{number}" for number, (leader, name) in enumerate(names.items())}
    return [info._replace(host=names[leader]) for leader, info in zip(leaders, rank_infos, strict=True)]
