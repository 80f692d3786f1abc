"""How the launchers of a job's hosts find each other.

All are given one address. The one that can listen there is the first host's, and the others call it and say
how many ranks they have. When all have come, it gives each a `Placement`. It goes on listening, for launchers
that bring newcomers.

The connections stay open only to pass on setbacks. Once the ranks have started, losing one means nothing.
"""

import errno
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from collectives.comm._base.errors import LaunchError, UsageError
from collectives.comm._base.version import VERSION

from . import addresses, handshake
from .addresses import INTERFACE, LOOPBACK, Address
from .handshake import read_message, write_message
from .launcher_desk import Desk, Placement, reserved_port
from .reactor import Task, sleep
from .seat import SECRET, Route, Seat

_LAUNCHER = (
    2**32 - 1
)  # its rank in the handshake, so that neither a rank nor a launcher is taken for the other
_RETRY_SECONDS = 0.1
_CALL_SECONDS = 5.0  # for a call to get through, and again for its handshake
_QUIET_SECONDS = 2.0  # a shorter wait is not worth a word
_HOPELESS_AFTER = 30.0  # a name may appear a little after a container has started

_PLACED, _MISFIT, _REFUSED = "placed", "misfit", "refused"  # the first host's answers


class Hosts(NamedTuple):
    number: int
    address: Address
    timeout: float  # for all of them to come


class Setback(NamedTuple):
    """Why the ranks of a job cannot meet."""

    text: str
    is_failure: bool  # if not, a rank is merely gone, which matters only to those that wait for it


class LauncherMeeting:
    """`say` tells the user what is being waited for."""

    def __init__(self, desk: Desk, hosts: Hosts, local_size: int, say: Callable[[str], None]) -> None:
        self._desk, self._hosts, self._local_size, self._say = desk, hosts, local_size, say
        self._placement: Placement | None = None
        self._peers: dict[
            socket.socket, int
        ] = {}  # the first host's, or on that one all others and their sizes
        self._acceptor: handshake.Acceptor | None = None  # on the first host
        self._cause, self._is_port_busy = "it has not answered", False
        #: Those of other hosts, as they come.
        self.setbacks: deque[Setback] = deque()

    def meet(self) -> Placement:
        """Once it returns, the desk is listening."""
        reactor = self._desk.reactor
        self._chosen_ip(like=LOOPBACK)  # a bad setting is refused before the others count on this host
        reactor.start(self._take_part())
        with reactor.running(self._watch_clock()):
            while not self._placement:
                reactor.turn()
        return self._placement

    def pass_on(self, setback: Setback) -> None:
        """Any thread may call it."""
        self._desk.reactor.submit(self._tell_peers(setback))

    def _take_part(self) -> Task[None]:
        while not self._placement:
            route = yield from self._find_route()
            if listener := self._listen(route):
                yield from self._host(listener)
            try:
                yield from self._visit(route)
            except OSError as error:
                self._cause = addresses.cause_of(error)
            yield from sleep(_RETRY_SECONDS)

    def _find_route(self) -> Task[Route]:
        host, start = self._hosts.address.host, monotonic()
        while True:
            try:
                return Seat(0, 1, self._hosts.address).route_to(host)
            except LaunchError:
                raise _needs_secret(f"{host} is not a loopback address") from None
            except OSError as error:
                self._cause = addresses.cause_of(error)
                if monotonic() > start + _HOPELESS_AFTER:
                    raise UsageError(f"cannot find {host}: {self._cause}. Check --address") from None
            yield from sleep(5 * _RETRY_SECONDS)

    def _listen(self, route: Route) -> socket.socket | None:
        """None if the address is another host's, or is in use."""
        self._is_port_busy = False
        for ip in route.ips:
            try:
                listener = addresses.listen(route.to_bind(ip), self._hosts.address.port)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    self._is_port_busy = True
                    return None
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    cause = addresses.cause_of(error)
                    raise UsageError(f"cannot listen at {self._hosts.address}: {cause}") from None
            else:
                return self._desk.resources.enter_context(listener)
        return None

    def _chosen_ip(self, like: str) -> str | None:
        try:
            chosen = addresses.chosen_ip(like)
        except LaunchError as error:
            raise UsageError(str(error).removeprefix("init: ")) from None
        if chosen and not (self._desk.key or addresses.is_loopback(chosen)):
            raise _needs_secret(f"{INTERFACE} is not the loopback interface")
        return chosen

    def _watch_clock(self) -> Task[None]:
        deadline, said = monotonic() + self._hosts.timeout, ""
        while True:
            yield from sleep(min(_QUIET_SECONDS, deadline - monotonic()))
            if monotonic() >= deadline:
                raise LaunchError(f"waited {self._hosts.timeout:g} s for {self._describe_wait()}")
            if said != (said := self._describe_wait()):
                self._say(f"waiting for {said}")

    def _describe_wait(self) -> str:
        count, address, _ = self._hosts
        if self._acceptor:
            note = f". A launcher was turned away: its {SECRET} differs" * bool(self._acceptor.wrong_keys)
            return f"{count - 1 - len(self._peers)} of the {count} hosts to call this one at {address}{note}"
        if self._peers:
            return f"all {count} hosts to call the first one at {address}. It says how many are missing"
        if self._is_port_busy:
            return f"a launcher to answer at {address}, since that port is in use here ({self._cause})"
        return f"the first host, which is the one that has the address {address} ({self._cause})"

    # On the first host.

    def _host(self, listener: socket.socket) -> Task[None]:
        """It never returns."""
        self._acceptor = handshake.Acceptor(
            self._desk.reactor, self._desk.key, _LAUNCHER, self._hosts.number, self._serve
        )
        yield from self._place_all_if_here()
        yield from self._acceptor.run(listener)

    def _serve(self, sock: socket.socket, caller: int) -> Task[None]:
        if caller != _LAUNCHER:
            return
        version, *request = yield from read_message(sock)
        if problem := self._misfit(version, request):
            self._say(f"a launcher at {addresses.ip_of(sock.getpeername())} was turned away: {problem}")
            yield from write_message(sock, (_MISFIT, problem))
        elif self._placement:
            yield from write_message(sock, self._place_late(sock, request[1], self._placement.master))
        else:
            self._peers[sock] = request[1]
            try:
                yield from self._place_all_if_here()
                yield from self._hear_setbacks(sock)
            finally:
                del self._peers[sock]

    def _misfit(self, version: str, request: list[int]) -> str:
        if version != VERSION:
            return f"it has version {version} of tensor-collectives, and the first host has {VERSION}"
        if request[0] != self._hosts.number:
            return f"it has --hosts {request[0]}, and the first host has --hosts {self._hosts.number}"
        return ""

    def _place_all_if_here(self) -> Task[None]:
        if len(self._peers) + 1 < self._hosts.number:
            return
        # The others' calls show where they reach this host, even if its name resolves to loopback here.
        ips = [addresses.ip_of(sock.getsockname()) for sock in self._peers]
        ip = min(ips, key=addresses.is_loopback, default=LOOPBACK)
        master = self._desk.resources.enter_context(reserved_port(ip))
        self._desk.listen(self._chosen_ip(like=ip) or ip)
        size = self._local_size + sum(self._peers.values())
        self._placement, self._next_rank = Placement(0, size, master), self._local_size
        for sock, local_size in list(self._peers.items()):
            with suppress(OSError):
                yield from write_message(sock, self._place(local_size, size, master, None))

    def _place_late(self, sock: socket.socket, local_size: int, master: Address) -> tuple[Any, ...]:
        records = self._desk.records
        if not (records and records.takes_newcomers()):
            return _REFUSED, (
                "has all its hosts, and takes no newcomers. A job takes them only while cc.Elastic runs in it"
            )
        if addresses.is_loopback(master.host) and addresses.is_from_another_host(sock):
            return _REFUSED, "has started on one machine, and listens only on loopback"
        self._say(f"a launcher at {addresses.ip_of(sock.getpeername())} brings newcomers")
        return self._place(local_size, self._next_rank + local_size, master, records.contacts())

    def _place(self, local_size: int, size: int, master: Address, contacts: object) -> tuple[Any, ...]:
        first_rank, self._next_rank = self._next_rank, self._next_rank + local_size
        return _PLACED, first_rank, size, (*master,), (*self._desk.address,), contacts

    # On the other hosts.

    def _visit(self, route: Route) -> Task[None]:
        """An OSError before the placement means that it may be tried again."""
        with (
            yield from addresses.connect_to_any(route.ips, self._hosts.address.port, _CALL_SECONDS)
        ) as sock:
            yield from self._greet(sock)
            self._peers[sock] = 0
            try:
                yield from write_message(sock, (VERSION, self._hosts.number, self._local_size))
                self._take_answer(sock, *(yield from read_message(sock)))
                yield from self._hear_setbacks(sock)
            finally:
                del self._peers[sock]

    def _greet(self, sock: socket.socket) -> Task[None]:
        address = self._hosts.address
        try:
            yield from handshake.call(sock, self._desk.key, _LAUNCHER, _LAUNCHER, monotonic() + _CALL_SECONDS)
        except handshake.WrongKeyError:
            raise UsageError(
                f"the launcher at {address} has another secret than this one. Set {SECRET} to the same "
                "string on all hosts, or check that no other job uses that address"
            ) from None
        except OSError as error:
            is_silent = isinstance(error, TimeoutError) and self._is_port_busy
            if is_silent or isinstance(error, handshake.HandshakeError):
                raise UsageError(f"another program is listening at {address}. Choose a free port") from None
            raise OSError("a program is listening there, but does not answer") from None
        if not handshake.is_trusted(sock, self._desk.key):
            raise UsageError(f"another user is listening at {address}. To join, both must set {SECRET}")

    def _take_answer(self, sock: socket.socket, kind: str, *details: Any) -> None:
        if kind == _MISFIT:
            raise UsageError(f"this launcher does not fit the job at {self._hosts.address}: {details[0]}")
        if kind == _REFUSED:
            raise LaunchError(f"the job at {self._hosts.address} {details[0]}")
        first_rank, size, master, first_desk, contacts = details
        ip = addresses.ip_of(sock.getsockname())
        if addresses.is_loopback(ip):  # it shares the first host's machine
            ip = master[0]
        self._desk.listen(self._chosen_ip(like=ip) or ip)
        self._placement = Placement(first_rank, size, Address(*master), Address(*first_desk), contacts)

    # On all hosts.

    def _hear_setbacks(self, sock: socket.socket) -> Task[None]:
        while True:
            self.setbacks.append(setback := Setback(*(yield from read_message(sock))))
            yield from self._tell_peers(setback, source=sock)

    def _tell_peers(self, setback: Setback, source: socket.socket | None = None) -> Task[None]:
        for sock in self._peers.keys() - {source}:
            with suppress(OSError):
                yield from write_message(sock, (*setback,))


def _needs_secret(cause: str) -> UsageError:
    return UsageError(
        f"{cause}, and whoever connects to a rank can run code in it. Set {SECRET} to the same random string "
        "on all hosts (`openssl rand -hex 32` makes one)"
    )
