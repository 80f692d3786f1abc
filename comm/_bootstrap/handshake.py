"""How a connection begins: both ends prove that they know the job's key.

1. The caller sends its greeting: a mark, a fresh nonce and its rank.
2. The listener sends its own.
3. The caller sends its proof: an HMAC of its role and both greetings.
4. The listener sends its own proof, or zeros if the caller's was wrong.

Until then each end reads a fixed number of bytes. After that they exchange messages of plain values.
"""

import hmac
import marshal
import secrets
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from . import addresses
from .reactor import Reactor, Task, Until, read, sleep, write

_MARK = b"cc-tcp-1"
_NONCE_BYTES = _PROOF_BYTES = 32
_GREETING = struct.Struct(f"<{len(_MARK)}s{_NONCE_BYTES}sI")
_LENGTH = struct.Struct("<I")
_LONGEST_MESSAGE = 1 << 24

#: How many connections may be open at once without having proved anything, besides one for each rank.
_MOST_STRANGERS = 32


class HandshakeError(OSError):
    """The other end is no rank of this job."""


class WrongKeyError(HandshakeError):
    """It is a rank, but its key differs."""


def _proof(key: bytes, role: bytes, callers: bytes, listeners: bytes) -> bytes:
    return hmac.digest(key, role + callers + listeners, "sha256")


def _new_greeting(rank: int) -> bytes:
    return _GREETING.pack(_MARK, secrets.token_bytes(_NONCE_BYTES), rank)


def _read_greeting(sock: socket.socket, deadline: float) -> Task[tuple[bytes, int]]:
    if (yield from read(sock, len(_MARK), deadline)) != _MARK:
        raise HandshakeError("another kind of program is listening there")
    greeting = _MARK + (yield from read(sock, _GREETING.size - len(_MARK), deadline))
    return greeting, _GREETING.unpack(greeting)[2]


def call(sock: socket.socket, key: bytes, rank: int, peer: int, deadline: float = inf) -> Task[None]:
    """The caller's side. It raises an OSError unless the listener proves to be `peer`."""
    mine = _new_greeting(rank)
    yield from write(sock, mine)
    theirs, listener = yield from _read_greeting(sock, deadline)
    yield from write(sock, _proof(key, b"caller", mine, theirs))
    proof = yield from read(sock, _PROOF_BYTES, deadline)
    if not hmac.compare_digest(proof, _proof(key, b"listener", mine, theirs)):
        raise WrongKeyError("a rank of another job is listening there")
    if listener != peer:
        raise HandshakeError(f"rank {listener} is listening there")


def answer(sock: socket.socket, key: bytes, rank: int) -> Task[int]:
    """The listener's side. It returns the caller's rank, or raises an OSError."""
    theirs, caller = yield from _read_greeting(sock, inf)
    mine = _new_greeting(rank)
    yield from write(sock, mine)
    proof = yield from read(sock, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(key, b"caller", theirs, mine)):
        yield from write(sock, bytes(_PROOF_BYTES))
        raise WrongKeyError
    yield from write(sock, _proof(key, b"listener", theirs, mine))
    return caller


def is_trusted(sock: socket.socket, key: bytes) -> bool:
    """After the handshake. An empty key proves nothing, so the other end must then be this user's."""
    return bool(key) or addresses.is_same_user(sock)


def write_message(sock: socket.socket, value: Any) -> Task[None]:
    encoded = marshal.dumps(value)
    yield from write(sock, _LENGTH.pack(len(encoded)) + encoded)


def read_message(sock: socket.socket, deadline: float = inf) -> Task[Any]:
    (nbytes,) = _LENGTH.unpack((yield from read(sock, _LENGTH.size, deadline)))
    if nbytes <= _LONGEST_MESSAGE:
        encoded = yield from read(sock, nbytes, deadline)
        with suppress(EOFError, TypeError, ValueError):
            return marshal.loads(encoded)
    raise HandshakeError("it sent a message that cannot be read")


class Acceptor:
    """Takes a listener's connections, and gives those that are trusted to `serve(sock, caller)`.

    An OSError ends just that connection. The oldest stranger makes room for the newest, so a silent one keeps
    no rank out. A rank that is turned out calls again.
    """

    def __init__(
        self,
        reactor: Reactor,
        key: bytes,
        rank: int,
        size: int,
        serve: Callable[[socket.socket, int], Task[None]],
    ) -> None:
        self._reactor, self._key, self._rank, self._serve = reactor, key, rank, serve
        self._most_strangers = _MOST_STRANGERS + size
        self._strangers: dict[socket.socket, Task[None]] = {}
        self.wrong_keys = 0

    def run(self, listener: socket.socket) -> Task[None]:
        while True:
            yield Until(listener)
            try:
                sock, _ = listener.accept()
            except OSError:  # out of descriptors, say
                self._turn_out_oldest()
                yield from sleep(0.01)
                continue
            if len(self._strangers) >= self._most_strangers:
                self._turn_out_oldest()
            task = self._strangers[sock] = self._greet(sock)
            self._reactor.start(task)

    def _turn_out_oldest(self) -> None:
        if sock := next(iter(self._strangers), None):
            self._reactor.cancel(self._strangers.pop(sock))
            sock.close()

    def _greet(self, sock: socket.socket) -> Task[None]:
        with sock, suppress(OSError):
            try:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                caller = yield from answer(sock, self._key, self._rank)
            except WrongKeyError:
                self.wrong_keys += 1
                raise
            finally:
                self._strangers.pop(sock, None)
            if is_trusted(sock, self._key):
                yield from self._serve(sock, caller)
