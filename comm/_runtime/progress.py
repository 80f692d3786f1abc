"""All the communicators of one rank, so that a wait on any of them keeps the others moving."""

import threading
from typing import TYPE_CHECKING, Protocol
from weakref import WeakSet

if TYPE_CHECKING:
    from collectives.comm._group.communicator import Backend


class Polled(Protocol):
    """One communicator's end, which stays here after `close` until its peers have closed too."""

    def poll(self) -> bool: ...
    def close(self, reason: str, exiting: bool = False) -> None: ...


class ProgressEngine:
    """Polls a rank's endpoints. It has no thread: whoever waits calls `poll`.

    Its one reentrant lock guards every endpoint, and is never held across a wait for another rank.
    """

    def __init__(self, job_size: int = 0) -> None:
        self.job_size = job_size
        self.has_control_connection = False
        self.lock = threading.RLock()
        self.endpoints: list[Polled] = []
        self.communicators: WeakSet[Backend] = WeakSet()
        self.orphans: list[Polled] = []  # their communicators were garbage collected, at any moment
        self.exited: set[int] = set()  # the job-wide ids of the ranks that said they are exiting
        self.activity = "a collective"  # the latest long wait, for status replies
        self.buffered_bytes = 0

    def poll(self) -> bool:
        """Take in packets on every endpoint. True while a transfer needs us to keep calling."""
        with self.lock:
            while self.orphans:
                self.orphans.pop().close("dropped the communicator")
            busy = False
            for endpoint in self.endpoints[:]:
                busy |= endpoint.poll()
            return busy

    def leave(self, reason: str) -> None:
        with self.lock:
            for endpoint in self.endpoints[:]:
                endpoint.close(reason, exiting=True)


#: That of the rank that is this process. Each rank of `testing.run` has one of its own.
PROGRESS = ProgressEngine()
