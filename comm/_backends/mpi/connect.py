"""How the ranks of a new MPI communicator meet, before they have a transport for close notices."""

from mpi4py import MPI

from collectives.comm._base.errors import CollectiveTimeoutError, PeerLostError, name_ranks
from collectives.comm._bootstrap.mpi import ranks_in
from collectives.comm._runtime.endpoint import Endpoint, endpoints_of
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._runtime.waiting import poll_until
from collectives.comm._transport.mpi import has_completed, making_a_communicator

_PROBE_SECONDS = 1.0
_ACTIVITY = "init"


def duplicate(mpi_comm: MPI.Intracomm, timeout: float | None) -> MPI.Intracomm:
    """Collective: a communicator of the same ranks. It returns once they are all here."""
    ids = ranks_in(MPI.COMM_WORLD, mpi_comm)
    with making_a_communicator():
        comm, request = mpi_comm.Idup()
        _wait(request, ids, timeout)
    # MPI also completes the request of a rank that has since given up, and what follows has no deadline.
    _wait(comm.Ibarrier(), ids, timeout)
    return MPI.Intracomm(comm)


def _wait(request: MPI.Request, ids: list[int], timeout: float | None) -> None:
    """Wait without burning a core. An earlier communicator, if there is one, can tell who is missing."""
    connection = next((each for each in endpoints_of(PROGRESS) if each.is_control_connection), None)
    asked: float | None = None

    def watch(waited: float) -> None:
        nonlocal asked
        if gone := [rank for rank, id in enumerate(ids) if id in PROGRESS.exited]:
            raise PeerLostError(f"init: {name_ranks(gone)} exited without calling it", gone)
        if timeout is not None and connection and asked is None and waited > timeout - _PROBE_SECONDS:
            asked = waited
            connection.probe_status(connection.peers, closed_too=True)
        elif timeout is not None and waited > max(timeout, (asked or 0) + _PROBE_SECONDS):
            missing = _absent(connection, ids) if connection else []
            who = f"{name_ranks(missing)} did not call" if missing else f"not all {len(ids)} ranks called"
            raise CollectiveTimeoutError(f"init: {who} it within {waited:.0f} s", missing)

    PROGRESS.activity = _ACTIVITY
    try:
        poll_until(PROGRESS, lambda: has_completed(request), watch)
    finally:
        PROGRESS.activity = "a collective"


def _absent(connection: Endpoint, ids: list[int]) -> list[int]:
    """The ranks that have not replied to the status probe from inside `init`."""
    here = {peer for peer, reply in connection.replies.items() if reply.activity == _ACTIVITY}
    elsewhere = {connection.ids[peer] for peer in connection.peers if peer not in here}
    return [rank for rank, id in enumerate(ids) if id in elsewhere]
