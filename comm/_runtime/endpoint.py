"""One rank's end of a communicator: its state, and what it knows of its peers.

Every rank counts the collective steps it has completed. A close notice holds that count, so a waiting rank
can tell a peer that left after doing its part from one that never will.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, UsageError
from collectives.comm._transport.interface import Request, Transport

from .matching import Matcher
from .progress import ProgressEngine

if TYPE_CHECKING:
    from collectives.comm._core import Segment

IN_CHILD = (
    "this process is a child of a rank (a DataLoader worker?), and only the rank itself can communicate. "
    "Pass the rank and size to the child as plain numbers"
)
NOT_STARTED = "could not start"
_LONGEST_REASON = 1000  # characters; a control message must fit in one packet

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def could_not_start(error: BaseException) -> str:
    """Completes "rank 1 ..." in the other ranks' errors."""
    return f"{NOT_STARTED}: {type(error).__name__}: {error}".removesuffix(": ")


class CloseNotice(NamedTuple):
    steps: int
    reason: str  # completes "rank 1 ..."
    failed: bool = False
    final: bool = True  # nothing follows it. After a failure, or on the control connection, that is at exit
    exiting: bool = False
    missing: Sequence[int] = ()  # the ranks that a collective timed out on


class StatusProbe(NamedTuple):
    number: int


class StatusReply(NamedTuple):
    number: int
    steps: int
    in_collective: bool
    activity: str


class Endpoint:
    """It is open, failed or closed, and never opens again.

    - Open: `check` passes.
    - Failed (`failure` is set): the peers have been told why, and `check` raises it. It may still be closed.
    - Closed: the peers have been told, and messages are dropped. The progress engine keeps polling it until
      every peer's final notice has come, and it then frees its transport.

    The progress engine's lock guards the changes of state, the peer table and the matcher. `check` takes no
    lock, since a state never goes back. The first endpoint of all the job's ranks is the control connection:
    it outlasts `close`, to tell of the ranks' exits.
    """

    def __init__(
        self, transport: Transport, progress: ProgressEngine, ids: Sequence[int], timeout: float | None
    ) -> None:
        self.transport, self.progress, self.timeout = transport, progress, timeout
        self.ids = ids  # each rank's number in the whole job
        self.peers = [rank for rank in range(transport.size) if rank != transport.rank]
        self.segment: Segment | None = None
        self.close_notices: dict[int, CloseNotice] = {}  # each peer's first
        self.replies: dict[int, StatusReply] = {}
        self.failure: DistributedError | None = None
        self.timed_out_ranks: set[int] = set()  # the ranks that missed a deadline
        self.outlived = False  # since the failure, all its ranks have met on another communicator
        self.closed = False
        self.in_collective = False
        self.steps_in_python = 0
        self.still_open = set(self.peers)
        self._forks = _forks
        self._probes_sent = 0
        self._said_final = False
        self._failures_seen: dict[Endpoint, int] = {}  # others that failed, with our steps back then
        with progress.lock:
            self.is_control_connection = (
                len(ids) == progress.job_size > 1 and not progress.has_control_connection
            )
            progress.has_control_connection |= self.is_control_connection
            for endpoint in self._other_endpoints():
                if endpoint.failure:
                    self._note_failure(endpoint)
            self.matcher = Matcher(transport, progress, self._hear)
            progress.poll()  # frees what earlier communicators have finished with
            progress.endpoints.append(self)

    @property
    def fast_path_calls(self) -> int:
        return sum(calls for calls, _ in self.segment.counters()) if self.segment else 0

    @property
    def steps(self) -> int:
        return self.steps_in_python + self.fast_path_calls

    @property
    def in_child(self) -> bool:
        return self._forks != _forks

    def check(self, call: str) -> None:
        """Raise unless the communicator can be used."""
        if self._forks != _forks:
            raise UsageError(f"{call}: {IN_CHILD}")
        if self.failure is not None:
            text = f"{call}: this communicator has failed and cannot be used again. {self.failure}"
            if isinstance(self.failure, CollectiveTimeoutError):
                raise CollectiveTimeoutError(text, self.failure.missing_ranks)
            raise type(self.failure)(text)
        if self.closed:
            raise UsageError(f"{call}: the communicator is closed")

    def probe_status(self, ranks: Sequence[int], closed_too: bool = False) -> None:
        """Ask ranks where they are. Those that are waiting, on any communicator, reply. On the
        control connection, so do those that have closed it."""
        with self.progress.lock:
            self._probes_sent += 1
            self.replies.clear()
            for rank in ranks:
                listens = rank in self.still_open if closed_too else rank not in self.close_notices
                if listens and not self._said_final:
                    self.matcher.send_control(rank, StatusProbe(self._probes_sent))

    def fail(self, error: BaseException) -> None:
        """Give up on the communicator, and tell the peers why."""
        with self.progress.lock:
            if self.failure is not None or self.closed:
                return
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
            timed_out = isinstance(error, CollectiveTimeoutError)
            if isinstance(error, CollectiveTimeoutError):  # a copy, which holds no frames and so no tensors
                self.failure = CollectiveTimeoutError(str(error), error.missing_ranks)
            elif isinstance(error, PeerLostError):
                self.failure = PeerLostError(str(error))
            else:
                self.failure = DistributedError(f"A call was interrupted by {text}")
            if self.segment:
                self.segment.holds += 1
            for endpoint in self._other_endpoints():
                endpoint._note_failure(self)
            missing = (
                sorted(self.timed_out_ranks)[:_LONGEST_REASON] if timed_out and self.in_collective else ()
            )
            self._tell(
                CloseNotice(self.steps, f"gave up after {text}", failed=True, final=False, missing=missing)
            )

    def abandon(self, recvs: Sequence[Request], sends: Sequence[Request], memory: object) -> None:
        """Stop waiting for requests. MPI may still use their memory, so it is kept."""
        with self.progress.lock:
            for request in recvs:
                if not request.Test():
                    request.Cancel()
            for request in (*recvs, *sends):
                self.matcher.detach(request, memory)

    def close(self, reason: str, exiting: bool = False) -> None:
        with self.progress.lock:
            if not self._said_final and (exiting or not (self.failure or self.closed)):
                self._said_final = exiting or not self.is_control_connection
                self._tell(CloseNotice(self.steps, reason, final=self._said_final, exiting=exiting))
            while self._failures_seen:
                endpoint, steps_then = self._failures_seen.popitem()
                endpoint.outlived |= self.steps > steps_then and not self.failure
            self.closed = True
            if self.segment:
                self.segment.close()
            if self in self.progress.endpoints:
                self.poll()

    def poll(self) -> bool:
        self.matcher.collect()
        settled = self.matcher.settled()
        if not self.closed:
            return self.matcher.buffer_unexpected()
        self.matcher.drop_messages()
        # MPI reuses the ids of freed communicators, so nothing may be left in the transport.
        if self._said_final and not self.still_open:
            self.transport.discard()
            if settled:
                self.transport.free()
                self.progress.endpoints.remove(self)
        return False

    def _other_endpoints(self) -> "list[Endpoint]":
        return [
            endpoint
            for endpoint in self.progress.endpoints
            if isinstance(endpoint, Endpoint) and endpoint is not self
        ]

    def _note_failure(self, endpoint: "Endpoint") -> None:
        if not self.closed and set(endpoint.ids) <= set(self.ids):
            self._failures_seen[endpoint] = self.steps

    def _tell(self, notice: CloseNotice) -> None:
        for rank in self.peers:
            self.matcher.send_control(rank, notice._replace(reason=notice.reason[:_LONGEST_REASON]))

    def _hear(self, source: int, message: CloseNotice | StatusProbe | StatusReply) -> None:
        if isinstance(message, CloseNotice):
            self.close_notices.setdefault(source, message)
            if message.final:
                self.still_open.discard(source)
            if message.exiting:
                self.progress.exited.add(self.ids[source])
        elif isinstance(message, StatusReply):
            if message.number == self._probes_sent:
                self.replies[source] = message
        elif not self._said_final:
            reply = StatusReply(message.number, self.steps, self.in_collective, self.progress.activity)
            self.matcher.send_control(source, reply)
