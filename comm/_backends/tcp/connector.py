"""A rank's connections to its peers: making them when they are wanted, and noticing when they end.

A rank is connected to only some peers, so whoever loses one tells all the others. A rank with a connection of
its own to the lost one goes by that, since data may still be arriving on it.
"""

import os
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from enum import IntEnum
from math import inf
from typing import Any

from collectives.comm._base.extension import core
from collectives.comm._base.last_words import OUTPUT_DELAY, flush_output
from collectives.comm._base.threads import catch_up, start_thread
from collectives.comm._bootstrap import addresses, handshake
from collectives.comm._bootstrap.handshake import read_message, write_message
from collectives.comm._bootstrap.meeting import Directory
from collectives.comm._bootstrap.reactor import Reactor, Task, Until, sleep

_RETRY_SECONDS, _NO_ROUTE_SECONDS, _PING_SECONDS = 0.02, 0.1, 0.1
#: The ranks of a host fall silent within two heartbeats of each other. This is the time to hear of them all.
_SILENCE_SETTLES = 0.25
_LEAST_HEARTBEAT_TIMEOUT = 0.5

_KILLED = "was killed or cut off"
_GONE = "has exited or died"
_HAS_DISMISSED_US = "has given this rank up for lost"
_CONNECT, _REPORT_LOSS, _ABORT, _EXIT = range(4)  # what a caller may want
_ACCEPTED, _DECLINED, _GIVEN_UP = range(3)  # the replies


class _State(IntEnum):
    """As in csrc/tcp/network.h."""

    UNUSED = 0
    WANTED = 1
    CONNECTED = 2
    LEFT = 3
    BROKEN = 4
    DISMISSED = 5


class Connector:
    """It runs on a thread of its own, and closes the network when it ends.

    `on_abort(rank, status)` gives the task to run when another rank has ended the job. `inquire(peer)` gives
    one that finds out whether a lost peer is dead.
    """

    def __init__(
        self,
        network: "core.Network",
        rank: int,
        directory: Directory,
        on_abort: Callable[[int, int], Task[None]],
        inquire: Callable[[int], Task[bool]],
    ) -> None:
        self._network, self._rank, self._on_abort, self._inquire = network, rank, on_abort, inquire
        self._key, self._addresses, self._ping_addresses, self._listener, _ = directory
        self._peers = [peer for peer in range(len(self._addresses)) if peer != rank]
        self.heartbeat_timeout: float | None = None
        #: Why each lost peer is lost. It is replaced and never changed, so any thread may read it.
        self.lost: Mapping[int, str] = {}
        self.dead = frozenset[int]()  # those of them that are known to be gone for good
        self._losing = threading.Lock()
        self._silent: dict[int, str] = {}  # those that are about to be lost
        self._dialling: set[int] = set()
        #: The peer of each call that tells of a loss or an abort. Two threads could miscount in a number.
        self.calls_open: list[int] = []
        #: Set once some rank has ordered all to exit. This thread then ends the process when it stops.
        self.exit_status: int | None = None
        self._reactor = Reactor()
        acceptor = handshake.Acceptor(self._reactor, self._key, rank, len(self._addresses), self._serve)
        for task in (acceptor.run(self._listener), self._watch_states(), self._watch_silence()):
            self._reactor.start(task)
        self.thread = start_thread("connector", self._run)

    # For other threads

    def abort(self, status: int) -> None:
        self._tell_all(_ABORT, status)

    def order_exit(self, status: int) -> None:
        """Unlike `abort`, it leaves the peers no time to end in their own way."""
        self.exit_status = status
        self._tell_all(_EXIT, status)

    def give_up(self, reasons: Mapping[int, str]) -> None:
        """Nothing more is said to those peers, or taken from them."""
        with self._losing:
            for peer in reasons.keys() - self.lost.keys():
                self._network.dismiss(peer)
                self._reactor.submit(self._look_into_loss(peer))
            self.lost = {**reasons, **self.lost}

    def stop(self) -> None:
        self._reactor.stop()

    def close_in_child(self) -> None:
        self._reactor.close_in_child()
        self._listener.close()

    # Its own thread

    def _run(self) -> None:
        with closing(self._network), self._listener, closing(self._reactor):
            while not self._reactor.is_stopped:
                self._reactor.turn()
                catch_up()  # it starts before the rank has chosen its GPU
            if self.exit_status is not None:
                flush_output()
                os._exit(self.exit_status)

    def _state(self, peer: int) -> _State:
        return _State(self._network.state(peer)[0])

    def _is_given_up(self, peer: int) -> bool:
        return peer in self.lost or peer in self._silent

    @property
    def _patience(self) -> float:
        timeout = self.heartbeat_timeout
        return inf if timeout is None else max(timeout, _LEAST_HEARTBEAT_TIMEOUT)

    @property
    def _silent_too_long(self) -> str:
        return f"has been silent for {self._patience:g} s (init's heartbeat_timeout)"

    def _watch_states(self) -> Task[None]:
        while True:
            yield Until(self._network.changes)
            os.read(self._network.changes, 8)
            for peer in self._peers:
                if not (self._is_given_up(peer) or peer in self._dialling):
                    self._act_on_state(peer)

    def _act_on_state(self, peer: int) -> None:
        state = self._state(peer)
        if state == _State.WANTED:
            self._dialling.add(peer)
            self._reactor.start(self._dial(peer))
        elif state == _State.LEFT:
            self.dead |= {peer}
            self.give_up({peer: "has exited"})
        elif state == _State.DISMISSED:
            self.give_up({peer: _HAS_DISMISSED_US})
        elif state == _State.BROKEN:
            self.give_up({peer: _KILLED})
            self._tell_all(_REPORT_LOSS, (peer, self.lost[peer], False))

    def _watch_silence(self) -> Task[None]:
        while True:
            longest = 0.0
            for peer in self._peers:
                state, silence = self._network.state(peer)
                if state == _State.CONNECTED and silence >= self._patience:
                    self._note_silence(peer, self._silent_too_long)
                    self._tell_all(_REPORT_LOSS, (peer, self._silent_too_long, True))
                elif state == _State.CONNECTED:
                    longest = max(longest, silence)
            yield from sleep(min(max(self._patience - longest, _RETRY_SECONDS), _LEAST_HEARTBEAT_TIMEOUT))

    def _look_into_loss(self, peer: int) -> Task[None]:
        if peer not in self.dead and (yield from self._inquire(peer)):
            self.dead |= {peer}

    def _note_silence(self, peer: int, reason: str) -> None:
        def lose_together() -> Task[None]:
            yield from sleep(_SILENCE_SETTLES)
            self.give_up(self._silent)
            self._silent = {}

        if not self._silent:
            self._reactor.start(lose_together())
        self._silent.setdefault(peer, reason)
        self._network.dismiss(peer)

    def _lose_unless_connected(self, peer: int, reason: str, is_silent: bool = False) -> None:
        if peer == self._rank or self._state(peer) >= _State.CONNECTED:
            return
        if is_silent:
            self._note_silence(peer, reason)
        else:
            self.give_up({peer: reason})

    # Calling

    def _call(self, peer: int, purpose: int, detail: Any = None) -> Task[tuple[socket.socket, Any] | None]:
        """The connection and the peer's reply, or None if the peer is lost."""
        while sock := (yield from self._reach(peer)):
            with ExitStack() as unless_answered, self._reactor.running(self._watch_call(peer, sock)):
                unless_answered.enter_context(sock)
                try:
                    yield from handshake.call(sock, self._key, self._rank, peer)
                    yield from write_message(sock, (purpose, detail))
                    reply = yield from read_message(sock)
                except handshake.HandshakeError:  # another program has its port now
                    self._lose_unless_connected(peer, _GONE)
                    break
                except OSError:  # it has turned us out, or is just ending
                    yield from sleep(_RETRY_SECONDS)
                else:
                    unless_answered.pop_all()
                    return sock, reply
        return None

    def _watch_call(self, peer: int, sock: socket.socket) -> Task[None]:
        """A peer that computes with the GIL held cannot answer the call, but still answers pings. If it does
        neither, the call is broken off. As in `_reach`, the time is added up and not read from the clock."""
        silence = 0.0

        def ping() -> Task[None]:
            nonlocal silence
            while True:
                yield from sleep(_PING_SECONDS)
                with (
                    suppress(OSError),
                    (yield from addresses.connect(self._ping_addresses[peer], self._patience)) as call,
                ):
                    yield Until(call)
                    silence = 0

        with self._reactor.running(ping()):
            while silence < self._patience and not self._is_given_up(peer):
                yield from sleep(_PING_SECONDS)
                silence += _PING_SECONDS
        self._lose_unless_connected(peer, self._silent_too_long, is_silent=True)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def _reach(self, peer: int) -> Task[socket.socket | None]:
        """It adds up its tries and does not read the clock, since this thread may wait long for the GIL."""
        address, patience = self._addresses[peer], self._patience
        while not self._is_given_up(peer):
            try:
                return (yield from addresses.connect(address, patience))
            except (ConnectionRefusedError, ConnectionResetError):
                self._lose_unless_connected(peer, _GONE)
                break
            except OSError as error:
                patience = 0 if isinstance(error, TimeoutError) else patience - _NO_ROUTE_SECONDS
                cause = f"{addresses.cause_of(error)}; check {addresses.INTERFACE} and any firewall"
            if patience < _NO_ROUTE_SECONDS:
                self._lose_unless_connected(peer, f"cannot be reached at {address} ({cause})", is_silent=True)
                break
            yield from sleep(_NO_ROUTE_SECONDS)
        return None

    def _dial(self, peer: int) -> Task[None]:
        while self._state(peer) == _State.WANTED and (answer := (yield from self._call(peer, _CONNECT))):
            sock, reply = answer
            with sock:
                if reply == _ACCEPTED:
                    self._adopt(peer, sock)
                elif reply == _GIVEN_UP:
                    self.give_up({peer: _HAS_DISMISSED_US})
                else:
                    yield from sleep(_RETRY_SECONDS)
        self._dialling.remove(peer)
        if not self._is_given_up(peer):
            self._act_on_state(peer)

    def _tell_all(self, purpose: int, detail: Any) -> None:
        """Any thread may call it."""
        self.calls_open.extend(self._peers)
        for peer in self._peers:
            self._reactor.submit(self._tell(peer, purpose, detail))

    def _tell(self, peer: int, purpose: int, detail: Any) -> Task[None]:
        if answer := (yield from self._call(peer, purpose, detail)):
            answer[0].close()
        self.calls_open.remove(peer)

    # Being called

    def _serve(self, sock: socket.socket, caller: int) -> Task[None]:
        purpose, detail = yield from read_message(sock)
        if self._is_given_up(caller):  # it has woken up too late
            yield from write_message(sock, _GIVEN_UP)
        elif purpose == _CONNECT:
            # If two ranks call each other, the call of the higher one stands.
            is_accepted = self._state(caller) < _State.CONNECTED and (
                caller > self._rank or caller not in self._dialling
            )
            yield from write_message(sock, _ACCEPTED if is_accepted else _DECLINED)
            if is_accepted:
                self._adopt(caller, sock)
        else:
            if purpose == _ABORT:
                self._reactor.start(self._on_abort(caller, detail))
            elif purpose == _EXIT:
                self.exit_status = detail
                self._reactor.start(self._stop_soon())
            else:
                self._lose_unless_connected(*detail)
            yield from write_message(sock, _ACCEPTED)

    def _stop_soon(self) -> Task[None]:
        """By then the other peers have the order too, and do not take this rank's exit for a death."""
        yield from sleep(OUTPUT_DELAY)
        self.stop()

    def _adopt(self, peer: int, sock: socket.socket) -> None:
        addresses.avoid_pacing(sock)
        with suppress(OSError):  # the peer has been lost meanwhile
            self._network.connect(peer, sock.fileno())
            sock.detach()
