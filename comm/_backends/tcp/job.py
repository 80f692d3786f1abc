"""A job whose ranks have met without MPI. All its communicators share its connections."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

from collectives.comm._base.errors import LaunchError, PeerLostError
from collectives.comm._base.extension import core, require_core
from collectives.comm._base.last_words import announce
from collectives.comm._bootstrap import addresses
from collectives.comm._bootstrap.interface import Location
from collectives.comm._bootstrap.launcher_link import Event, LauncherLink
from collectives.comm._bootstrap.meeting import Directory, meet
from collectives.comm._bootstrap.reactor import Task, sleep
from collectives.comm._bootstrap.seat import Seat
from collectives.comm._bootstrap.witness import Witness
from collectives.comm._runtime.endpoint import Endpoint, endpoints_of
from collectives.comm._runtime.packets import EAGER_BYTES
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._transport.interface import AGREEMENT_TAG, PACKET_TAG, PAYLOAD_TAGS
from collectives.comm._transport.routed import RoutedTransport
from collectives.comm._transport.tcp import TCPTransport

from .connector import Connector

#: When a rank ends the job, the others have this long to end by themselves, with errors of their own.
_ABORT_GRACE = 2.0
_HEADER_BYTES = 1 << 10  # more than a packet has besides its data

Meet = Callable[[Callable[[int], None]], Directory]

#: Those of this process that have not closed.
JOBS: "list[Job]" = []


class Job:
    """Making one is collective. `meet(answer_pings)` gives its directory. A rank that starts alone has no
    directory and no `witness`.

    It closes with its last transport, unless it `stays_open`, as a launcher's does.
    """

    def __init__(self, rank: int, size: int, witness: Witness | None, meet: Meet) -> None:
        self.rank, self.size = rank, size
        self.launchers_place: object = None
        self.stays_open = False
        self.ended_by: int | None = None  # the rank that has ended the job
        self.has_failed_here = False  # if so, this rank's exit is no loss that the others may outlive
        self.transports: set[TCPTransport] = set()
        self._contexts = count(1)
        self._is_abandoned = False
        self.connector: Connector | None = None
        self.network = core.Network(
            size,
            packet_tag=PACKET_TAG,
            agreement_tag=AGREEMENT_TAG,
            first_payload_tag=PAYLOAD_TAGS.start,
            short_packet_bytes=EAGER_BYTES + _HEADER_BYTES,
        )
        if not witness:
            return
        with ExitStack() as unless_started:
            unless_started.enter_context(closing(self.network))
            witness.hold()
            unless_started.callback(witness.release)
            self.witness, self.directory = witness, meet(self.network.answer_pings)
            self.own_ip: str = addresses.ip_of(self.directory.listener.getsockname())
            self.connector = Connector(self.network, rank, self.directory, self._hear_abort, self._inquire)
            JOBS.append(self)
            unless_started.pop_all()

    @property
    def lost(self) -> Mapping[int, str]:
        """Once all ranks are to exit, their going is no news."""
        if self._is_abandoned:
            return dict.fromkeys(set(range(self.size)) - {self.rank}, "has left this communicator")
        return self.connector.lost if self.connector and self.connector.exit_status is None else {}

    def open_transport(self) -> TCPTransport:
        """All ranks call it, in the same order."""
        return TCPTransport(self, next(self._contexts), range(self.size), self.rank)

    def carries(self, endpoint: Endpoint) -> bool:
        transport = endpoint.transport
        return isinstance(transport, RoutedTransport) and transport.network in self.transports

    def release(self, transport: TCPTransport) -> None:
        self.transports.discard(transport)
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if not (self.transports or self.stays_open):
            self.close()

    def close(self) -> None:
        if not self.connector:
            self.network.close()
        elif self in JOBS:
            JOBS.remove(self)
            self.connector.stop()
            self.witness.release()

    def close_now(self) -> None:
        """Unlike `close`, it returns only once the peers have been told goodbye."""
        self.close()
        if self.connector:
            self.connector.thread.join()

    def abandon(self) -> None:
        """Close it under its endpoints, which then wait for no peer."""
        self._is_abandoned = True
        self.close_now()

    def _inquire(self, peer: int) -> Task[bool]:
        return self.witness.inquire(self.directory.cards[peer])

    def _hear_abort(self, rank: int, status: int) -> Task[None]:
        self.ended_by = rank
        return self._obey_abort(rank, status)

    def _obey_abort(self, rank: int, status: int) -> Task[None]:
        """A process that has closed all its communicators has left the job, and goes on. With the status 0,
        so does any other, until it needs that rank."""
        yield from sleep(_ABORT_GRACE)
        if status and any(self.carries(each) for each in endpoints_of(PROGRESS) if not each.closed):
            announce(self.rank, f"rank {rank} has ended the job")
            os._exit(status)


def start_job(seat: Seat, timeout: float | None) -> Job:
    """Collective: the job of the ranks that meet from their seats."""
    require_core()
    link = LauncherLink.of_this_process() if seat.from_launcher or seat.store else None
    if link and link.is_newcomer:
        raise LaunchError(
            "init: this process replaces a rank of a running job, which only cc.Elastic can join. Leave "
            "`init` out, and use the Elastic's `comm`"
        )
    while True:
        witness = Witness(locate().host_key, link) if seat.size > 1 else None
        try:
            job = Job(seat.rank, seat.size, witness, partial(_meet_others, seat, witness, timeout))
        except PeerLostError:
            if not link:  # the launcher either replaces the rank that has left, or ends the job
                raise
        else:
            job.launchers_place, job.stays_open = seat.launchers_place, seat.from_launcher and seat.size > 1
            return job


def _meet_others(
    seat: Seat, witness: Witness | None, timeout: float | None, answer_pings: Callable[[int], None]
) -> Directory:
    assert witness
    witness.report(Event.MEETING)
    directory = meet(seat, witness.card, timeout, answer_pings)
    witness.report(Event.JOINED, id=witness.card.id)
    return directory


def job_under(endpoint: Endpoint) -> Job | None:
    """The one that carries it, if that has ever had several ranks."""
    return next((job for job in JOBS if job.carries(endpoint)), None)


def locate() -> Location:
    """Ranks are of one host if they have its name, its kernel and its network in common."""
    name, kernel, network = os.environ.get("COLLECTIVES_HOST_NAME") or socket.gethostname(), "", 0
    with suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = os.stat("/proc/self/ns/net").st_ino
    return Location(name, f"{name} {kernel} {network}")


_inherited: list[Job] = []  # a forked child keeps them, since their destructors are for the parent


def _leave_to_parent() -> None:
    for job in JOBS:
        job.network.close()
        if job.connector:
            job.connector.close_in_child()
    _inherited.extend(JOBS)
    JOBS.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
