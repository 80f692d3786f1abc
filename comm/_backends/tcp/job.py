"""A job whose ranks have met without MPI. All its communicators share its connections."""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

from collectives.comm._base.errors import BackendUnavailableError
from collectives.comm._base.extension import HAVE_CORE, core
from collectives.comm._base.last_words import announce
from collectives.comm._bootstrap.interface import Location
from collectives.comm._bootstrap.meeting import meet
from collectives.comm._bootstrap.reactor import Task, sleep
from collectives.comm._bootstrap.seat import Seat
from collectives.comm._runtime.endpoint import endpoints_of
from collectives.comm._runtime.packets import EAGER_BYTES
from collectives.comm._runtime.progress import PROGRESS
from collectives.comm._transport.interface import AGREEMENT_TAG, PACKET_TAG, PAYLOAD_TAGS
from collectives.comm._transport.routed import RoutedTransport
from collectives.comm._transport.tcp import TCPTransport

from .connector import Connector

#: When a rank ends the job, the others have this long to end by themselves, with errors of their own.
_ABORT_GRACE = 2.0
_HEADER_BYTES = 1 << 10  # more than a packet has besides its data

#: Those of this process that have not closed.
JOBS: "list[Job]" = []


class Job:
    """Making one is collective. A launcher's lasts as long as the process, and any other closes with its
    last communicator."""

    def __init__(self, seat: Seat, timeout: float | None) -> None:
        if not HAVE_CORE:
            raise BackendUnavailableError(
                "the C core is not built, and carries TCP's data. It needs Linux and a C compiler: install "
                "one, then reinstall the package"
            )
        self.rank, self.size, self.launchers_place = seat.rank, seat.size, seat.launchers_place
        self.transports: set[TCPTransport] = set()
        self._contexts = count(1)
        self.connector: Connector | None = None
        with ExitStack() as unless_started:
            self.network = core.Network(
                seat.size,
                packet_tag=PACKET_TAG,
                agreement_tag=AGREEMENT_TAG,
                first_payload_tag=PAYLOAD_TAGS.start,
                short_packet_bytes=EAGER_BYTES + _HEADER_BYTES,
            )
            unless_started.enter_context(closing(self.network))
            if seat.size > 1:
                directory = meet(seat, timeout, self.network.answer_pings)
                self.connector = Connector(self.network, seat.rank, directory, self._obey_abort)
                JOBS.append(self)
            unless_started.pop_all()

    @property
    def lost(self) -> Mapping[int, str]:
        """Once all ranks are to exit, their going is no news."""
        return self.connector.lost if self.connector and self.connector.exit_status is None else {}

    def open_transport(self) -> TCPTransport:
        """All ranks call it, in the same order."""
        return TCPTransport(self, next(self._contexts), range(self.size), self.rank)

    def locate(self) -> Location:
        """Ranks are of one host if they have its name, its kernel and its network in common."""
        name, kernel, network = os.environ.get("COLLECTIVES_HOST_NAME") or socket.gethostname(), "", 0
        with suppress(OSError):
            kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
            network = os.stat("/proc/self/ns/net").st_ino
        return Location(name, f"{name} {kernel} {network}")

    def release(self, transport: TCPTransport) -> None:
        self.transports.discard(transport)
        if not self.transports and not (self.launchers_place and self.connector):
            self.close()

    def close(self) -> None:
        if self in JOBS:
            JOBS.remove(self)
        if self.connector:
            self.connector.stop()
        else:
            self.network.close()

    def _is_in_use(self) -> bool:
        transports = (each.transport for each in endpoints_of(PROGRESS) if not each.closed)
        return any(
            isinstance(each, RoutedTransport) and each.network in self.transports for each in transports
        )

    def _obey_abort(self, rank: int, status: int) -> Task[None]:
        """A process that has closed all its communicators has left the job, and goes on."""
        yield from sleep(_ABORT_GRACE)
        if self._is_in_use():
            announce(self.rank, f"rank {rank} has ended the job")
            os._exit(status)


_inherited: list[Job] = []  # a forked child keeps them, since their destructors are for the parent


def _leave_to_parent() -> None:
    for job in JOBS:
        job.network.close()
        if job.connector:
            job.connector.close_in_child()
    _inherited.extend(JOBS)
    JOBS.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
