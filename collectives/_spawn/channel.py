"""How a rank's reply reaches the caller: in a file in memory, and then one byte on a socket says what it is.
The ranks that it has given up for dead follow that byte.

The rank waits until the caller has read that byte. So a failure is heard of before those that it causes.
"""

import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import IO

from collectives.comm._api.base import core

RESULT, FAILURE, NOTHING = b"r", b"f", b""
_LONGEST_WORD = 1 << 15  # bytes. Up to here, one read gets all that one write has sent


def memory_file() -> IO[bytes]:
    return open(core.memfd_create(), "w+b")


class CallersEnd:
    def __init__(self, resources: ExitStack) -> None:
        self.file = resources.enter_context(memory_file())
        self.socket, self.ranks_socket = map(resources.enter_context, socket.socketpair())

    def hear(self) -> tuple[bytes, set[int]]:
        """It does not wait. NOTHING means that the rank has gone without a reply."""
        try:
            said = self.socket.recv(_LONGEST_WORD, socket.MSG_DONTWAIT)
        except OSError:
            said = NOTHING
        self.socket.shutdown(socket.SHUT_RDWR)
        return said[:1], set(map(int, said[1:].split()))


class RanksEnd:
    def __init__(self, file: int, sock: int) -> None:
        self._file, self._socket = file, socket.socket(fileno=sock)
        self._socket.setblocking(True)
        for descriptor in (file, sock):
            os.set_inheritable(descriptor, False)

    def empty_file(self) -> IO[bytes]:
        os.ftruncate(self._file, 0)
        os.lseek(self._file, 0, os.SEEK_SET)
        return open(self._file, "wb", closefd=False)

    def tell(self, word: bytes, dead_ranks: Iterable[int] = ()) -> None:
        with self._socket, suppress(OSError):
            self._socket.sendall(word + " ".join(map(str, dead_ranks)).encode())
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)
        os.close(self._file)
