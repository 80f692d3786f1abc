"""One rank's end of a communicator: its state, and what it knows of its peers.

Every rank counts the collective steps it has completed. A close notice holds that count, so a waiting rank
can tell a peer that left after doing its part from one that never will.
"""

import marshal
import os
from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from collectives.comm._base.errors import (
    CollectiveTimeoutError,
    DistributedError,
    PeerLostError,
    UsageError,
    format_error,
    in_call,
)
from collectives.comm._transport.interface import Transfer, Transport

from .point_to_point import PointToPoint
from .progress import ProgressEngine

if TYPE_CHECKING:
    from collectives.comm._core import FastPath, Segment

IN_CHILD = (
    "this process is a child of a rank (a DataLoader worker?), and only the rank itself can communicate. "
    "Pass the rank and size to the child as plain numbers"
)
_LONGEST_REASON = _MOST_MISSING = 1000  # characters and ranks; a control message must fit in one packet

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class CloseNotice(NamedTuple):
    steps: int
    reason: str  # completes "rank 1 ..."
    failed: bool = False
    #: The sender will send nothing more. Over a transport that does not see exits, a failed endpoint and the
    #: control connection say so only at exit.
    final: bool = True
    exiting: bool = False
    missing: Sequence[int] = ()  # the ranks that a collective timed out on
    started: bool = True  # False if its constructor raised
    #: The ranks whose going made it fail. The notice that is made up for a dead rank lists that rank.
    lost: Sequence[int] = ()


class StatusProbe(NamedTuple):
    number: int


class StatusReply(NamedTuple):
    number: int
    steps: int
    in_collective: bool
    activity: str
    still_for: float  # the seconds since it last saw a collective's data move


_CONTROL_MESSAGES: tuple[type[CloseNotice | StatusProbe | StatusReply], ...] = (
    CloseNotice,
    StatusProbe,
    StatusReply,
)


class Endpoint:
    """It is open, failed or closed, and never opens again.

    - Open: `check` passes.
    - Failed (`failure` is set): the peers have been told why, and `check` raises it. It may still be closed.
    - Closed: the peers have been told. The progress engine keeps polling it until every peer's final notice
      has come, and it then frees its transport.

    Only an open one receives messages.

    The progress engine's lock guards the changes of state, the peer table and the messages. `check` takes no
    lock, since a state never goes back. Over a transport that does not see exits, the first endpoint of all
    the job's ranks is the control connection: it outlasts `close`, to tell of them.
    """

    def __init__(
        self, transport: Transport, progress: ProgressEngine, ids: Sequence[int], timeout: float | None
    ) -> None:
        self.transport, self.progress, self.timeout = transport, progress, timeout
        self.ids = ids  # each rank's number in the whole job
        self.peers = [rank for rank in range(transport.size) if rank != transport.rank]
        self.segment: Segment | None = None
        self.fast_path: FastPath | None = None
        self.close_notices: dict[int, CloseNotice] = {}  # each peer's first
        self.replies: dict[int, StatusReply] = {}
        self.failure: DistributedError | None = None
        self.timed_out_ranks: set[int] = set()  # the ranks that missed a deadline
        self.outlived = False  # since the failure, all its ranks have met on another communicator
        self.closed = False
        #: Set by a thread that has found a fault but may not call the transport. `check` calls it.
        self.report_fault: Callable[[], None] | None = None
        self.in_collective = False
        self.starting_in: str | None = None  # the call that is making the communicator, until that ends
        #: While it is split off: the members that have left its parent before that step, and will never come.
        self.find_absent: Callable[[], dict[int, CloseNotice]] = dict
        self.steps_in_python = 0
        self.moved_at = -inf  # when a wait last saw a collective's data move
        self.still_open = set(self.peers)
        self.lost_ranks: set[int] = set()  # nothing more will come from them
        self.dead_ranks: set[int] = set()  # those of them that had sent no close notice
        #: The ids of the job's ranks that have said that they are exiting, if the transport cannot tell.
        self.exited = set() if transport.sees_exits else progress.exited
        self._forks = _forks
        self._probes_sent = 0
        self._said_final = self._said_failed = False
        self._failures_seen: dict[Endpoint, int] = {}  # others that failed, with our steps back then
        with progress.lock:
            is_needed = not (transport.sees_exits or progress.control_transport)
            self.is_control_connection = is_needed and len(ids) == progress.job_size > 1
            if self.is_control_connection:
                progress.control_transport = transport
            for endpoint in self._other_endpoints():
                if endpoint.failure:
                    self._note_failure(endpoint)
            self.point_to_point = PointToPoint(transport, progress, self._hear, self.fail)
            progress.poll()  # frees what earlier communicators have finished with
            progress.endpoints.append(self)

    @property
    def fast_path_calls(self) -> int:
        return self.fast_path.collectives if self.fast_path else 0

    @property
    def steps(self) -> int:
        return self.steps_in_python + (self.fast_path.steps if self.fast_path else 0)

    @property
    def in_child(self) -> bool:
        return self._forks != _forks

    @property
    def has_open_requests(self) -> bool:
        return not self.closed and (self.point_to_point.is_moving or self.point_to_point.matcher.has_receives)

    def check_process(self, call: str) -> None:
        if self._forks != _forks:
            raise in_call(call, UsageError(IN_CHILD))

    def check(self, call: str) -> None:
        """Raise unless the communicator can be used."""
        self.check_process(call)
        self.progress.check_entry(call)
        if self.report_fault:
            self.report_fault()
        if self.failure is not None:
            text = f"this communicator has failed and cannot be used again. {self.failure}"
            raise in_call(call, _like(self.failure, text))
        if self.closed:
            raise in_call(call, UsageError("the communicator is closed"))

    def missed_last_step(self, members: Sequence[int]) -> dict[int, CloseNotice]:
        """The notices of the members that left before the latest step, as a split of `members` would have
        them."""
        return {
            rank: notice._replace(steps=0, missing=(), lost=())
            for rank, member in enumerate(members)
            if (notice := self.close_notices.get(member)) and notice.steps < self.steps
        }

    def probe_status(self, ranks: Sequence[int], closed_too: bool = False) -> None:
        """Ask ranks where they are. Those that are waiting, on any communicator, reply. On the
        control connection, so do those that have closed it."""
        with self.progress.lock:
            self._probes_sent += 1
            self.replies.clear()
            for rank in ranks:
                listens = rank in self.still_open if closed_too else rank not in self.close_notices
                if listens and not self._said_final:
                    self._send(rank, StatusProbe(self._probes_sent))

    def fail(self, error: BaseException) -> None:
        """Give up on the communicator, and tell the peers why. If that is interrupted, call it again."""
        with self.progress.lock:
            if self._said_failed or self.closed:
                return
            self.failure = self.failure or _as_failure(error)
            if isinstance(error, CollectiveTimeoutError):
                self.timed_out_ranks = set(error.missing_ranks)
            if self.fast_path:
                self.fast_path.holds += 1
            self.point_to_point.stop(abandon_moving=True)
            for endpoint in self._other_endpoints():
                endpoint._note_failure(self)
            missing = sorted(self.timed_out_ranks)[:_MOST_MISSING] if self.in_collective else []
            reason = f"gave up after {format_error(error)}"
            lost = error.lost_ranks[:_MOST_MISSING] if isinstance(error, PeerLostError) else []
            self._tell(CloseNotice(self.steps, reason, failed=True, final=False, missing=missing, lost=lost))
            self._said_failed = True

    def abandon(self, recvs: list[Transfer], sends: list[Transfer], memory: object) -> None:
        """Stop waiting for a collective's transfers. The transport may still use their memory."""
        with self.progress.lock:
            self.point_to_point.detach(recvs + sends, memory)
            self.point_to_point.cancel_transfers(recvs)

    def close(self, reason: str, exiting: bool = False, started: bool = True) -> None:
        """Tell the peers, with a `reason` that completes "rank 1 ...". Messages that an exiting rank has
        started to send can still be received."""
        with self.progress.lock:
            if self.fast_path:
                self.fast_path.close()
            self.point_to_point.stop(abandon_moving=not exiting)
            is_last_word = exiting or self.transport.sees_exits
            if not self._said_final and (is_last_word or not (self.failure or self.closed)):
                final = exiting or not self.is_control_connection
                self._tell(CloseNotice(self.steps, reason, final=final, exiting=exiting, started=started))
                self._said_final = final
            while self._failures_seen:
                endpoint, steps_then = self._failures_seen.popitem()
                endpoint.outlived |= self.steps > steps_then and not self.failure
            self.closed = True
            if self.segment:
                self.segment.close()
            if self in self.progress.endpoints:
                self.poll()

    def poll(self) -> bool:
        lost = self.transport.lost_peers()  # first, so that their notices are then taken in
        busy = self.point_to_point.poll()
        for rank in lost.keys() - self.lost_ranks if lost else ():
            self.point_to_point.collect()  # its notice may be behind more packets than one poll takes
            if rank not in self.close_notices:
                self.dead_ranks.add(rank)
                self.close_notices[rank] = CloseNotice(0, lost[rank], failed=True, lost=[rank])
            self.still_open.discard(rank)
            self.lost_ranks.add(rank)
        # MPI reuses the ids of freed communicators, so nothing may be left in the transport.
        if self.closed and self._said_final and not self.still_open:
            self.transport.discard()
            if self.point_to_point.is_settled:
                self.progress.endpoints.remove(self)
                if not self.is_control_connection:  # its transport serves the exit to the last
                    self.transport.free()
        return busy

    def _other_endpoints(self) -> "list[Endpoint]":
        return [endpoint for endpoint in endpoints_of(self.progress) if endpoint is not self]

    def _note_failure(self, endpoint: "Endpoint") -> None:
        if not self.closed and set(endpoint.ids) <= set(self.ids):
            self._failures_seen[endpoint] = self.steps

    def _tell(self, notice: CloseNotice) -> None:
        for rank in self.peers:
            self._send(rank, notice._replace(reason=notice.reason[:_LONGEST_REASON]))

    def _send(self, rank: int, message: CloseNotice | StatusProbe | StatusReply) -> None:
        self.point_to_point.send_control(
            rank, marshal.dumps((_CONTROL_MESSAGES.index(type(message)), *message))
        )

    def _hear(self, source: int, encoded: bytes) -> None:
        kind, *fields = marshal.loads(encoded)
        message = _CONTROL_MESSAGES[kind](*fields)
        if isinstance(message, CloseNotice):
            self.close_notices.setdefault(source, message)
            if message.final:
                self.still_open.discard(source)
            if message.exiting:
                self.exited.add(self.ids[source])
        elif isinstance(message, StatusReply):
            if message.number == self._probes_sent:
                self.replies[source] = message
        elif not self._said_final:
            activity, still_for = self.progress.activity, self.progress.clock() - self.moved_at
            self._send(
                source, StatusReply(message.number, self.steps, self.in_collective, activity, still_for)
            )


def _as_failure(error: BaseException) -> DistributedError:
    """A copy, which holds no frames and so no tensors."""
    if isinstance(error, CollectiveTimeoutError | PeerLostError):
        return _like(error, str(error))
    return DistributedError(f"A call was interrupted by {format_error(error)}")


def _like(failure: DistributedError, text: str) -> DistributedError:
    if isinstance(failure, CollectiveTimeoutError):
        return CollectiveTimeoutError(text, failure.missing_ranks)
    if isinstance(failure, PeerLostError):
        return PeerLostError(text, failure.lost_ranks)
    return type(failure)(text)


def endpoints_of(progress: ProgressEngine) -> list[Endpoint]:
    """It takes no lock. In Python 3.11, a slice of a list that another thread shortens can crash."""
    return [each for each in list(progress.endpoints) if isinstance(each, Endpoint)]
