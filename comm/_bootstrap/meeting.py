"""How ranks find each other without MPI.

Each rank opens a listener for its peers' calls and one for their pings, and tells rank 0 where they are at
the meeting point. When all have come, rank 0 closes the meeting point, and gives them all the addresses and a
fresh key.

The meeting point is an address that all ranks were given, or one that rank 0 chooses and puts in a store. A
store may still hold that of an earlier start. Nobody listens there, so a rank reads the store again.
"""

import secrets
import socket
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from collectives.comm._base.clock import WARN_AFTER
from collectives.comm._base.errors import (
    CollectiveTimeoutError,
    DistributedError,
    LaunchError,
    PeerLostError,
    name_ranks,
)
from collectives.comm._base.version import VERSION

from . import addresses, handshake
from .addresses import INTERFACE, Address
from .handshake import read_message, write_message
from .reactor import Reactor, Task, Until, sleep
from .seat import SECRET, Route, Seat, Store, as_launch_error, listen_at, secret
from .witness import Card

_STORE_KEY = "collectives/meeting-point"
_RETRY_SECONDS = 0.05  # the longest pause between two calls to a meeting point that is not open yet
_CALL_SECONDS = 3.0  # for one call to get through
_HOPELESS_AFTER = 30.0  # a name or a route may appear a little after a container has started
_RIVAL_SECONDS = 0.5  # between two of rank 0's looks at the store
_MOST_REFUSALS_SHOWN = 3

_Entry = tuple[str, int, int, Any]  # a rank's host, its ports for calls and for pings, and its card


class Directory(NamedTuple):
    """What a rank takes from the meeting."""

    key: bytes
    addresses: list[Address]  # of all the ranks' listeners
    ping_addresses: list[Address]
    listener: socket.socket  # this rank's
    cards: list[Card]


class _Verdict(NamedTuple):
    """Rank 0's answer: the addresses, or else what went wrong."""

    token: bytes = b""
    entries: tuple[_Entry, ...] = ()
    problem: str = ""
    missing_ranks: tuple[int, ...] = ()
    lost_ranks: tuple[int, ...] = ()

    def error(self) -> DistributedError:
        text = f"init: {self.problem}"
        if self.missing_ranks:
            return CollectiveTimeoutError(text, self.missing_ranks)
        return PeerLostError(text, self.lost_ranks) if self.lost_ranks else LaunchError(text)


def meet(seat: Seat, card: Card, timeout: float | None, answer_pings: Callable[[int], None]) -> Directory:
    """Collective. A rank that does not fit the job gets the error, and the others keep waiting.
    `answer_pings` takes the descriptor of the listener for pings, before any peer knows of that."""
    with closing(Reactor()) as reactor, ExitStack() as unless_met:
        side = (_Guest if seat.rank else _Host)(seat, card, timeout, answer_pings, reactor, unless_met)
        reactor.start(side.run())
        reactor.start(side.warn_when_long())
        while not side.directory:
            reactor.turn()
        unless_met.pop_all()
        return side.directory


def _duplicate(rank: int) -> str:
    return f"two processes claim to be rank {rank}. Give each its own number"


class _Side(ABC):
    def __init__(
        self,
        seat: Seat,
        card: Card,
        timeout: float | None,
        answer_pings: Callable[[int], None],
        reactor: Reactor,
        unless_met: ExitStack,
    ) -> None:
        self._seat, self._card, self._answer_pings = seat, card, answer_pings
        self._reactor, self._unless_met = reactor, unless_met
        self._timeout = inf if timeout is None else timeout
        self._deadline = monotonic() + self._timeout
        self._key = secret()
        self.directory: Directory | None = None

    @abstractmethod
    def run(self) -> Task[None]: ...

    @abstractmethod
    def _describe_wait(self) -> str: ...

    def warn_when_long(self) -> Task[None]:
        yield from sleep(WARN_AFTER)
        text = f"init: rank {self._seat.rank} has waited {WARN_AFTER:g} s, and {self._describe_wait()}"
        warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _listen(self, route: Route, own_ip: str) -> _Entry:
        self._listener, address = self._seat.listen(route, own_ip)
        self._unless_met.enter_context(self._listener)
        pings, ping_address = self._seat.listen(route, own_ip)
        self._answer_pings(pings.detach())
        return address.host, address.port, ping_address.port, (*self._card,)

    def _accept(self, verdict: _Verdict, meeting_ip: str) -> None:
        if verdict.problem:
            raise verdict.error()
        for_calls = [Address(host or meeting_ip, port) for host, port, _, _ in verdict.entries]
        for_pings = [Address(host or meeting_ip, port) for host, _, port, _ in verdict.entries]
        cards = [Card(*card) for *_, card in verdict.entries]
        self.directory = Directory(self._key + verdict.token, for_calls, for_pings, self._listener, cards)


class _Host(_Side):
    """Rank 0's."""

    def run(self) -> Task[None]:
        self._guests: dict[int, socket.socket] = {}
        self._refusals: dict[str, None] = {}
        self._is_over, self._holds_store, self._spans_hosts = False, True, False
        route = self._find_route()
        with self._open_meeting_point(route) as self._meeting_point:
            self._table = {0: self._listen(route, self._ip)}  # any sooner, it could get that very port
            self._acceptor = handshake.Acceptor(self._reactor, self._key, 0, self._seat.size, self._serve)
            self._accepting = self._acceptor.run(self._meeting_point)
            self._reactor.start(self._accepting)
            yield from sleep(self._timeout)
            self._time_out(f"within {self._timeout:g} s")

    def _find_route(self) -> Route:
        seat = self._seat
        with as_launch_error(f"rank 0 cannot find {seat.address.host}"):
            route = seat.route_to(seat.address.host)
            self._ip = addresses.own_ip_towards(route.ips[0]) if seat.store else route.ips[0]
        return route

    def _open_meeting_point(self, route: Route) -> socket.socket:
        seat = self._seat
        if not seat.store:
            return listen_at(Address(route.to_bind(self._ip), seat.address.port))
        meeting_point, (host, port) = seat.listen(route, self._ip)
        token = secrets.token_hex().encode()
        published = token + f" {Address(host or seat.address.host, port)}".encode()
        seat.store.set(_STORE_KEY, published)
        self._reactor.start(self._watch_store(seat.store, published))
        self._key += token
        return meeting_point

    def _watch_store(self, store: Store, published: bytes) -> Task[None]:
        """Of two processes that claim to be rank 0, the later one takes the store, and keeps it."""
        while self._is_over or store.get(_STORE_KEY) == published:
            yield from sleep(_RIVAL_SECONDS)
        self._holds_store = False
        self._end(_Verdict(problem=_duplicate(0)))

    def _serve(self, sock: socket.socket, rank: int) -> Task[None]:
        their_version, size, entry = yield from read_message(sock)
        if problem := self._misfit(rank, size, their_version):
            if len(self._refusals) < _MOST_REFUSALS_SHOWN:
                self._refusals[problem] = None
            yield from write_message(sock, tuple(_Verdict(problem=problem)))
            return
        self._spans_hosts |= addresses.is_from_another_host(sock)
        self._guests[rank], self._table[rank] = sock, entry
        if len(self._table) == size:
            self._end(self._judge_table())
        try:
            yield from read_message(sock)  # it asks who is missing
        except OSError:
            self._end(_Verdict(problem=f"rank {rank} has left before all ranks had met", lost_ranks=(rank,)))
        else:
            self._time_out(f"before rank {rank}'s deadline")
            yield Until(sock)

    def _misfit(self, rank: int, size: int, their_version: str) -> str:
        if their_version != VERSION:
            return (
                f"rank {rank} has version {their_version} of tensor-collectives, and rank 0 has "
                f"{VERSION}. Install the same one for all ranks"
            )
        if size != self._seat.size:
            return (
                f"rank {rank} was told that the job's size is {size}, and rank 0 that it is {self._seat.size}"
            )
        if rank in self._table:
            return _duplicate(rank)
        return ""

    def _judge_table(self) -> _Verdict:
        entries = tuple(self._table[rank] for rank in range(self._seat.size))
        on_loopback = [
            rank for rank, (host, *_) in enumerate(entries) if host and addresses.is_loopback(host)
        ]
        if self._spans_hosts and on_loopback:
            return _Verdict(
                problem=f"{name_ranks(on_loopback)} would listen only on loopback, but the job has several "
                f"hosts. Check {INTERFACE} and the meeting point's address there"
            )
        return _Verdict(secrets.token_bytes(), entries)

    def _missing(self) -> list[int]:
        return [rank for rank in range(self._seat.size) if rank not in self._table]

    def _describe_wait(self, when: str = "yet") -> str:
        refusals = [*self._refusals, *[f"its {SECRET} differs"] * bool(self._acceptor.wrong_keys)]
        notes = "".join(f" A process was turned away: {refusal}." for refusal in refusals)
        return (
            f"{name_ranks(self._missing())} did not call it {when}.{notes}{self._seat.describe_confinement()}"
        )

    def _time_out(self, when: str) -> None:
        self._end(_Verdict(problem=self._describe_wait(when), missing_ranks=tuple(self._missing())))

    def _end(self, verdict: _Verdict) -> None:
        """The meeting point closes first, so that a rank which hurries to its next meeting finds it gone."""
        if not self._is_over:
            self._is_over = True
            self._reactor.cancel(self._accepting)
            self._meeting_point.close()
            self._reactor.start(self._announce(verdict))

    def _announce(self, verdict: _Verdict) -> Task[None]:
        if self._seat.store and self._holds_store:
            self._seat.store.set(_STORE_KEY, b"")
        for sock in list(self._guests.values()):
            with suppress(OSError):
                yield from write_message(sock, tuple(verdict))
        self._accept(verdict, self._ip)


class _Guest(_Side):
    """That of every other rank."""

    _cause = "rank 0 has not opened the meeting point"
    _has_reached_rank_0 = False

    def _describe_wait(self) -> str:
        if self._has_reached_rank_0:
            return f"{self._cause}."
        hint = "If the job has met without this process, it has a duplicate rank or a differing size."
        return f"{self._cause}.{self._seat.describe_confinement()} {hint}"

    def run(self) -> Task[None]:
        route, sock = yield from self._reach_rank_0()
        self._cause, self._has_reached_rank_0 = "not all ranks have come. Rank 0 says which are missing", True
        with sock:
            meeting_ip = addresses.ip_of(sock.getpeername())
            entry = self._listen(route, addresses.ip_of(sock.getsockname()))
            try:
                verdict = yield from self._ask(sock, entry)
            except OSError as error:
                what = "gone silent" if isinstance(error, TimeoutError) else "left"
                text = f"init: rank 0 has {what} before all ranks had met ({addresses.cause_of(error)})"
                raise PeerLostError(text, [0]) from None
        self._accept(verdict, meeting_ip)

    def _ask(self, sock: socket.socket, entry: _Entry) -> Task[_Verdict]:
        yield from write_message(sock, (VERSION, self._seat.size, entry))
        try:
            yield Until(sock, deadline=self._deadline)
        except TimeoutError:
            yield from write_message(sock, None)
        return _Verdict(*(yield from read_message(sock, max(self._deadline, monotonic()) + _CALL_SECONDS)))

    def _reach_rank_0(self) -> Task[tuple[Route, socket.socket]]:
        """It may start long after this rank. But if its host cannot be found at all, waiting is no use."""
        start = hopeful_at = monotonic()
        while True:
            is_hopeful = True
            if address := self._find_meeting_point():
                try:
                    return (yield from self._call(address))
                except OSError as error:
                    self._cause = f"rank 0 cannot be reached at {address}: {addresses.cause_of(error)}"
                    is_hopeful = isinstance(error, ConnectionRefusedError) or bool(self._seat.store)
            now = monotonic()
            if is_hopeful:
                hopeful_at = now
            elif now > min(self._deadline, hopeful_at + _HOPELESS_AFTER):
                raise LaunchError(f"init: {self._cause}. Check the address, and any firewall on the way")
            if now > self._deadline:
                text = f"init: rank 0 did not call it within {self._timeout:g} s: {self._describe_wait()}"
                raise CollectiveTimeoutError(text, [0])
            yield from sleep(min(max((now - start) / 8, 0.002), _RETRY_SECONDS))

    def _find_meeting_point(self) -> Address | None:
        if not self._seat.store:
            return self._seat.address
        if not (published := self._seat.store.get(_STORE_KEY)):
            return None
        token, _, address = published.partition(b" ")
        self._key = secret() + token
        return Address.parse(address.decode(), "the meeting point in the store")

    def _call(self, address: Address) -> Task[tuple[Route, socket.socket]]:
        """An OSError means that it may be tried again."""
        seat = self._seat._replace(is_on_one_host=False) if self._seat.store else self._seat
        route = seat.route_to(address.host)
        sock = yield from addresses.connect_to_any(route.ips, address.port, _CALL_SECONDS)
        with ExitStack() as unless_trusted:
            unless_trusted.enter_context(sock)
            try:
                yield from handshake.call(sock, self._key, seat.rank, 0, monotonic() + _CALL_SECONDS)
            except handshake.WrongKeyError:
                raise LaunchError(
                    f"init: rank 0 at {address} has another secret than rank {seat.rank}. Set {SECRET} to "
                    "the same string for all ranks, or check that no other job uses that address"
                ) from None
            except TimeoutError:
                raise OSError("a program is listening there, but does not answer") from None
            if not handshake.is_trusted(sock, self._key):
                raise LaunchError(
                    f"init: another user is listening at {address}. To join, both must set {SECRET}"
                )
            unless_trusted.pop_all()
        return route, sock
