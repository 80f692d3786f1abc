"""`comm.shrink()`, for ranks that have met over TCP."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from collectives.comm._backends.tcp.job import Job, job_under
from collectives.comm._base.errors import DistributedError, PeerLostError, UsageError, in_call, name_ranks
from collectives.comm._group.communicator import Backend, communicator_for, group_of
from collectives.comm._group.group import RankGroup
from collectives.comm._transport.routed import RoutedTransport
from collectives.comm._transport.tcp import TCPTransport

from .succession import Succession

B = TypeVar("B", bound=Backend)

_CALL = "shrink"


def shrink(comm: B) -> B:
    group = group_of(comm)
    group.endpoint.check_process(_CALL)
    group.endpoint.progress.check_entry(_CALL)
    if group.endpoint.closed:
        raise in_call(_CALL, UsageError("the communicator is closed"))
    if not (job := job_under(group.endpoint)):
        return Backend.shrink(comm)
    try:
        return communicator_for(type(comm), _group_of_survivors(group, job))
    except DistributedError as error:
        in_call(_CALL, error)
        raise


def network_of(group: RankGroup) -> TCPTransport:
    transport = group.endpoint.transport
    assert isinstance(transport, RoutedTransport) and isinstance(transport.network, TCPTransport)
    return transport.network


def _group_of_survivors(group: RankGroup, job: Job) -> RankGroup:
    """If a group forms on some ranks only, those find it failed and shrink it, and so meet the rest here."""
    among, members = network_of(group), list(range(group.ranks.size))
    find_departed: Callable[[], Iterable[int]] = partial(_watch, group, job)
    with Succession(job, group.endpoint.progress, group.timeout) as succession:
        while True:
            outcome = succession.advance(among, find_departed=find_departed)
            members, find_departed = [members[rank] for rank in outcome.values], tuple
            among = succession.jobs[-1].open_transport()
            with suppress(PeerLostError):
                survivors = group.child(RoutedTransport(among), members, group.timeout, _CALL)
                succession.report_dropped()
                return survivors


def _watch(group: RankGroup, job: Job) -> list[int]:
    """The ranks that have closed the communicator. Once any is gone, it ends all waits for this one."""
    endpoint, cards = group.endpoint, [job.directory.cards[id] for id in network_of(group).ids]
    with endpoint.progress.lock:
        closed = set(endpoint.peers) - endpoint.still_open - endpoint.lost_ranks
        departed = [
            rank
            for rank in closed
            if endpoint.close_notices[rank].started and endpoint.ids[rank] not in endpoint.exited
        ]
        gone = closed | endpoint.lost_ranks
    if gone:
        group.fail(PeerLostError(f"{_CALL}: {name_ranks(gone)} will not come back", gone))
    return [rank for rank in departed if not job.witness.is_given_up_by(cards[rank])]
