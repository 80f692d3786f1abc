"""How a rank's reply reaches the caller: in a file in memory, and then one byte on a socket says what it is.

The rank waits until the caller has read that byte. So a failure is heard of before those that it causes.
"""

import os
import socket
from contextlib import ExitStack, suppress
from typing import IO

from collectives.comm._api.base import core

RESULT, FAILURE, NOTHING = b"r", b"f", b""


def memory_file() -> IO[bytes]:
    return open(core.memfd_create(), "w+b")


class CallersEnd:
    def __init__(self, resources: ExitStack) -> None:
        self.file = resources.enter_context(memory_file())
        self.socket, self.ranks_socket = map(resources.enter_context, socket.socketpair())

    def hear(self) -> bytes:
        """It does not wait. NOTHING means that the rank has gone without a reply."""
        try:
            word = self.socket.recv(1, socket.MSG_DONTWAIT)
        except OSError:
            word = NOTHING
        self.socket.shutdown(socket.SHUT_RDWR)
        return word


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

    def tell(self, word: bytes) -> None:
        with self._socket, suppress(OSError):
            self._socket.sendall(word)
            self._socket.shutdown(socket.SHUT_WR)
            self._socket.recv(1)
        os.close(self._file)
