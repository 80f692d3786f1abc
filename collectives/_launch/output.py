"""All that the launcher writes. Threads do it, so a stalled reader holds up only those that print."""

import fcntl
import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from time import monotonic

from .lines import Merger, Source

_LOOK_EVERY = 250  # milliseconds. A process that has escaped its keeper may hold a pipe open for ever


class _Stream:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._merger, self._lock = descriptor, Merger(), threading.Lock()

    def write(self, source: Source, data: bytes) -> None:
        with self._lock:
            rest = memoryview(self._merger.take(source, data))
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])


class Output:
    def __init__(self) -> None:
        self._stderr = _Stream(2)
        self._stdout = self._stderr if os.path.sameopenfile(1, 2) else _Stream(1)
        self._notes: SimpleQueue[str] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_finishing = False
        self._start(self._write_notes)

    def say(self, text: str) -> None:
        self._notes.put(f"collectives run: {text}\n")

    @contextmanager
    def prefixed(self, rank: int) -> Iterator[list[int]]:
        """Descriptors for a rank's standard output and error. They close with the block."""
        with ExitStack() as ends:
            writers = []
            for stream in (self._stdout, self._stderr):
                reader, writer = os.pipe()
                ends.callback(os.close, writer)
                writers.append(writer)
                self._start(self._copy, reader, Source(b"[rank %d] " % rank), stream)
            yield writers

    def finish(self, seconds: float | None) -> None:
        """Wait until all is written. The ranks must have ended."""
        self._is_finishing = True
        self._notes.put("")
        deadline = seconds and monotonic() + seconds
        for thread in self._threads:
            thread.join(deadline and deadline - monotonic())

    def _start(self, target: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _write_notes(self) -> None:
        source = Source(b"")
        for note in iter(self._notes.get, ""):
            with suppress(OSError):
                self._stderr.write(source, os.fsencode(note))

    def _copy(self, reader: int, source: Source, stream: _Stream) -> None:
        """If the stream breaks, so does the pipe, and the rank meets what it would without a prefix."""
        with open(reader, "rb", buffering=0) as pipe, suppress(OSError):
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            is_last = False
            while not is_last:
                is_last = self._is_finishing
                if poller.poll(0 if is_last else _LOOK_EVERY):
                    if not (data := pipe.read(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))):
                        break
                    stream.write(source, data)
            stream.write(source, b"")
