"""All the communicators of one rank, so that a wait on any of them keeps the others moving."""

import threading
from typing import TYPE_CHECKING, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from collectives.comm._group.communicator import Backend


class Line(Protocol):
    """One communicator's end, which stays here after `close` until its peers have closed too."""

    def progress(self) -> bool: ...
    def close(self, reason: str, exiting: bool = False) -> None: ...


class Station:
    def __init__(self, job_size: int = 0) -> None:
        self.job_size = job_size
        self.has_lifeline = False  # a line to all the job's ranks, which outlasts `close` to tell of exits
        self.lock = threading.RLock()  # guards every line's state
        self.lines: list[Line] = []
        self.communicators: WeakSet[Backend] = WeakSet()
        self.orphans: list[Line] = []  # their communicators were garbage collected, at any moment
        self.exited: set[int] = set()  # the job-wide ids of the ranks that said they are exiting
        self.activity = "a collective"  # the latest long wait, for roll calls
        self.parked_bytes = 0

    def progress(self) -> bool:
        """Take in mail on every line. True while a transfer needs us to keep calling."""
        with self.lock:
            while self.orphans:
                self.orphans.pop().close("dropped the communicator")
            busy = False
            for line in self.lines[:]:
                busy |= line.progress()
            return busy

    def leave(self, reason: str) -> None:
        with self.lock:
            for line in self.lines[:]:
                line.close(reason, exiting=True)


#: That of the rank that is this process. Each rank of `testing.run` has one of its own.
STATION = Station()
