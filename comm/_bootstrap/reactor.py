"""Runs many conversations over sockets on one thread.

A task is a generator that yields what it waits for. `asyncio` would do, but importing it takes longer than
meeting the other ranks does, and a forked child would share its selector with the parent.
"""

import os
import select
import socket
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from math import inf
from time import monotonic
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Until(NamedTuple):
    """The task goes on when `file` is ready, or gets a TimeoutError. With no file, it just sleeps."""

    file: socket.socket | int | None
    events: int = select.POLLIN
    deadline: float = inf


Task: TypeAlias = Generator[Until, None, T]

_LONGEST_TURN = 1000.0  # seconds; `poll` takes no more than an int of milliseconds


class Reactor:
    """One thread calls `turn` again and again. Others may only `submit` and `stop`."""

    def __init__(self) -> None:
        self._waits: dict[Task[Any], Until] = {}
        self._submitted: deque[Task[Any]] = deque()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.is_stopped = False
        self.start(self._start_submitted())

    def start(self, task: Task[Any]) -> None:
        """It begins in the next turn."""
        self._waits[task] = Until(None, deadline=0)

    def submit(self, task: Task[Any]) -> None:
        self._submitted.append(task)
        with suppress(OSError):  # it has closed, or is full of earlier wakings
            self._waker.send(b"!")

    def stop(self) -> None:
        """The tasks that were submitted before this still get their first turn."""
        self.submit(self._stop())

    def cancel(self, task: Task[Any]) -> None:
        self._waits.pop(task, None)
        task.close()

    @contextmanager
    def running(self, task: Task[Any]) -> Iterator[None]:
        """The task runs beside the block, and no longer."""
        self.start(task)
        try:
            yield
        finally:
            self.cancel(task)

    def turn(self) -> None:
        """Wait until a task can go on, and run those that can. A task's error comes out here."""
        poll = select.poll()
        for file, events, _ in self._waits.values():
            if file is not None:
                poll.register(file, events)
        now = monotonic()  # only a look after a deadline shows that it was missed: the GIL may come late
        seconds = min(wait.deadline for wait in self._waits.values()) - now
        ready = {descriptor for descriptor, _ in poll.poll(1e3 * min(max(seconds, 0), _LONGEST_TURN))}
        for task, (file, _, deadline) in list(self._waits.items()):
            is_ready = (file.fileno() if isinstance(file, socket.socket) else file) in ready
            if task in self._waits and (is_ready or now >= deadline):
                try:
                    has_timed_out = not is_ready and file is not None
                    self._waits[task] = task.throw(TimeoutError("timed out")) if has_timed_out else next(task)
                except StopIteration:
                    del self._waits[task]

    def run_until_stopped(self) -> None:
        while not self.is_stopped:
            self.turn()

    def close(self) -> None:
        for task in list(self._waits):
            self.cancel(task)
        self._woken.close()
        self._waker.close()

    def close_in_child(self) -> None:
        """A forked child's copies of the sockets would keep them open after the parent's death."""
        for file in (self._waker, *(wait.file for wait in self._waits.values())):
            if isinstance(file, socket.socket):
                file.close()

    def _start_submitted(self) -> Task[None]:
        while True:
            yield Until(self._woken)
            self._woken.recv(4096)
            while self._submitted:
                self.start(self._submitted.popleft())

    def _stop(self) -> Task[None]:
        self.is_stopped = True
        yield from ()


def run(task: Task[T]) -> T:
    """Run one task to its end, on this thread."""
    results: list[T] = []

    def keep_result() -> Task[None]:
        results.append((yield from task))

    with closing(Reactor()) as reactor:
        reactor.start(keep_result())
        while not results:
            reactor.turn()
    return results[0]


def sleep(seconds: float) -> Task[None]:
    yield Until(None, deadline=monotonic() + seconds)


def connect(sock: socket.socket, address: Any, seconds: float) -> Task[None]:
    sock.setblocking(False)
    with suppress(BlockingIOError):
        sock.connect(address)
    yield Until(sock, select.POLLOUT, monotonic() + seconds)
    if error := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(error, os.strerror(error))


def read(sock: socket.socket, nbytes: int, deadline: float = inf) -> Task[bytes]:
    """Exactly that many bytes. If the other end hangs up first, it raises ConnectionResetError."""
    data = bytearray()
    while len(data) < nbytes:
        try:
            part = sock.recv(min(nbytes - len(data), 1 << 16))
        except BlockingIOError:
            yield Until(sock, deadline=deadline)
            continue
        if not part:
            raise ConnectionResetError("the connection was closed")
        data += part
    return bytes(data)


def write(sock: socket.socket, data: bytes) -> Task[None]:
    while data:
        try:
            data = data[sock.send(data, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            yield Until(sock, select.POLLOUT)
