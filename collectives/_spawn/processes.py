"""Starting a job's processes, showing what they print, and ending them. Each has a keeper (keeper.py)."""

import codecs
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Self, TextIO

_KEEPER = os.path.join(os.path.dirname(__file__), "keeper.py")
_PIPE_BYTES = 1 << 16


class Processes:
    """When its `with` block ends, so have all the processes and their descendants.

    They share this process's standard output and error. Where Python's have been replaced, as in a notebook,
    `wait` copies their output to the replacements.
    """

    def __init__(self) -> None:
        #: Of those that have ended, by their numbers. As in `subprocess`, a negative one is a signal.
        self.statuses: dict[int, int] = {}
        self._links: list[socket.socket] = []  # to the keepers that still run
        self._readers: dict[int, Callable[[], None]] = {}
        self._streams = sys.stdout, sys.stderr
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._flush()
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            for link in self._links:
                link.shutdown(socket.SHUT_WR)
            while self._links:
                self.wait()
            self.wait(0)
            self._flush()

    def start(
        self,
        number: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
        outputs: Sequence[int] = (),
    ) -> None:
        """The process inherits `descriptors`, and has no standard input. `outputs`, if given, are the
        descriptors for its standard output and error."""
        stdout, stderr = outputs or (
            None if stream in (None, original) else subprocess.PIPE
            for stream, original in zip(self._streams, (sys.__stdout__, sys.__stderr__), strict=True)
        )
        link, keepers_end = socket.socketpair()
        with keepers_end, _deferring_ctrl_c(), ExitStack() as unless_started:
            unless_started.enter_context(link)
            keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(os.getpid()), str(keepers_end.fileno()), *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[keepers_end.fileno(), *descriptors],
            )
            self._resources.enter_context(keeper)
            self._resources.enter_context(unless_started.pop_all())  # it closes before the keeper is awaited
        self._readers[link.fileno()] = partial(self._hear_keeper, number, link, keeper)
        self._links.append(link)
        for pipe, stream in zip((keeper.stdout, keeper.stderr), self._streams, strict=True):
            if pipe:
                decoder = codecs.getincrementaldecoder(getattr(sys.__stdout__, "encoding", "utf-8"))
                self._readers[pipe.fileno()] = partial(self._copy, pipe, decoder("replace"), stream)

    def send_signal(self, number: int, has_reached_group: bool) -> None:
        """To all that run. If it was sent to this process's group, then only to those that have left that."""
        for link in self._links:
            with suppress(ConnectionError):
                link.send(bytes([number, has_reached_group]), socket.MSG_NOSIGNAL)

    def wait(self, timeout: float | None = None, descriptors: Collection[int] = ()) -> list[int]:
        """Until a process prints or ends, or one of `descriptors` can be read. Returns those that can."""
        with selectors.PollSelector() as selector:
            for descriptor in (*self._readers, *descriptors):
                selector.register(descriptor, selectors.EVENT_READ)
            ready = [key.fd for key, _ in selector.select(timeout)]
        for descriptor in ready:
            if descriptor in self._readers:
                self._readers[descriptor]()
        return [descriptor for descriptor in ready if descriptor in descriptors]

    def _hear_keeper(self, number: int, link: socket.socket, keeper: "subprocess.Popen[bytes]") -> None:
        with suppress(ConnectionResetError):  # it has exited with a signal unread
            if status := link.recv(16):
                self.statuses[number] = int(status)
                return
        self.statuses.setdefault(number, keeper.wait())  # a process dies with its keeper
        self._links.remove(link)
        del self._readers[link.fileno()]
        link.close()

    def _copy(self, pipe: IO[bytes], decoder: codecs.IncrementalDecoder, stream: TextIO) -> None:
        data = os.read(pipe.fileno(), _PIPE_BYTES)
        if not data:
            del self._readers[pipe.fileno()]
        if text := decoder.decode(data, final=not data):
            with suppress(OSError, ValueError):  # a stream that has closed is no reason to end the job
                stream.write(text)

    def _flush(self) -> None:
        for stream in self._streams:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()


def fill_standard_descriptors(resources: ExitStack) -> None:
    """If one of 0, 1 and 2 is closed, as in a daemon, the next file would get its number, and a new process
    would take that file for its input or output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        resources.callback(os.close, descriptor)
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """An interrupt inside `Popen` loses the new process's id, and so leaves a zombie."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses: list[int] = []
    try:
        signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(signal.SIGINT, None)


def describe_status(status: int) -> str:
    """Completes "rank 1 ..."."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(each): each.name for each in signal.Signals}
    hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
    return f"was killed by signal {-status} ({names.get(-status, 'unnamed')}{hint})"
