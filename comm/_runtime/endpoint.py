"""Who is still there: goodbyes, roll calls, and the life of one communicator's end.

Every rank counts the collective steps it has completed. A goodbye carries that count, so a waiting rank
can tell a peer that left after doing its part from one that never will.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, UsageError
from collectives.comm._transport.interface import Request, Wire

from .matching import Mailbox
from .progress import Station

if TYPE_CHECKING:
    from collectives.comm._core import Segment

IN_CHILD = (
    "this process is a child of a rank (a DataLoader worker?), and only the rank itself can communicate. "
    "Pass the rank and size to the child as plain numbers"
)
NOT_STARTED = "could not start"
_LONGEST_REASON = 1000  # characters; a notice must fit in one letter

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def could_not_start(error: BaseException) -> str:
    """Completes "rank 1 ..." in the other ranks' errors."""
    return f"{NOT_STARTED}: {type(error).__name__}: {error}".removesuffix(": ")


class Goodbye(NamedTuple):
    steps: int
    reason: str  # completes "rank 1 ..."
    failed: bool = False
    final: bool = True  # nothing follows it; on a failed line or a lifeline, the final one comes at exit
    exiting: bool = False
    missing: Sequence[int] = ()  # the ranks that a collective timed out on


class RollCall(NamedTuple):
    number: int


class Answer(NamedTuple):
    number: int
    steps: int
    in_collective: bool
    activity: str


class Presence:
    def __init__(self, wire: Wire, station: Station, ids: Sequence[int], timeout: float | None) -> None:
        self.wire, self.station, self.timeout = wire, station, timeout
        self.ids = ids  # each rank's number in the whole job
        self.peers = [rank for rank in range(wire.size) if rank != wire.rank]
        self.segment: Segment | None = None
        self.goodbyes: dict[int, Goodbye] = {}  # each peer's first
        self.answers: dict[int, Answer] = {}
        self.failure: DistributedError | None = None
        self.suspects: set[int] = set()  # the ranks that missed a deadline
        self.outlived = False  # since the failure, all its ranks have met on another communicator
        self.closed = False
        self.in_collective = False
        self.steps_in_python = 0
        self.still_open = set(self.peers)
        self._forks = _forks
        self._roll_calls = 0
        self._said_final = False
        self._failures_seen: dict[Presence, int] = {}  # other lines that failed, with our steps back then
        with station.lock:
            self.is_lifeline = len(ids) == station.job_size > 1 and not station.has_lifeline
            station.has_lifeline |= self.is_lifeline
            for line in self._other_lines():
                if line.failure:
                    self._note_failure(line)
            self.mailbox = Mailbox(wire, station, self._hear)
            station.progress()  # frees what earlier communicators have finished with
            station.lines.append(self)

    @property
    def shortcuts_taken(self) -> int:
        return sum(calls for calls, _ in self.segment.tally()) if self.segment else 0

    @property
    def steps(self) -> int:
        return self.steps_in_python + self.shortcuts_taken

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

    def call_roll(self, ranks: Sequence[int], closed_too: bool = False) -> None:
        """Ask ranks where they are. Those that are waiting, on any communicator, answer. On a lifeline,
        so do those that have closed it."""
        with self.station.lock:
            self._roll_calls += 1
            self.answers.clear()
            for rank in ranks:
                listens = rank in self.still_open if closed_too else rank not in self.goodbyes
                if listens and not self._said_final:
                    self.mailbox.notify(rank, RollCall(self._roll_calls))

    def fail(self, error: BaseException) -> None:
        """Give up on the communicator, and tell the peers why."""
        with self.station.lock:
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
            for line in self._other_lines():
                line._note_failure(self)
            missing = sorted(self.suspects)[:_LONGEST_REASON] if timed_out and self.in_collective else ()
            self._tell(
                Goodbye(self.steps, f"gave up after {text}", failed=True, final=False, missing=missing)
            )

    def abandon(self, recvs: Sequence[Request], sends: Sequence[Request], memory: object) -> None:
        """Stop waiting for requests. MPI may still use their memory, so it is kept."""
        with self.station.lock:
            for request in recvs:
                if not request.Test():
                    request.Cancel()
            for request in (*recvs, *sends):
                self.mailbox.see_through(request, memory)

    def close(self, reason: str, exiting: bool = False) -> None:
        with self.station.lock:
            if not self._said_final and (exiting or not (self.failure or self.closed)):
                self._said_final = exiting or not self.is_lifeline
                self._tell(Goodbye(self.steps, reason, final=self._said_final, exiting=exiting))
            while self._failures_seen:
                line, steps_then = self._failures_seen.popitem()
                line.outlived |= self.steps > steps_then and not self.failure
            self.closed = True
            if self.segment:
                self.segment.close()
            if self in self.station.lines:
                self.progress()

    def progress(self) -> bool:
        self.mailbox.collect()
        settled = self.mailbox.settled()
        if not self.closed:
            return self.mailbox.park()
        self.mailbox.drop_messages()
        # MPI reuses the ids of freed communicators, so nothing may be left on the wire.
        if self._said_final and not self.still_open:
            self.wire.discard()
            if settled:
                self.wire.free()
                self.station.lines.remove(self)
        return False

    def _other_lines(self) -> "list[Presence]":
        return [line for line in self.station.lines if isinstance(line, Presence) and line is not self]

    def _note_failure(self, line: "Presence") -> None:
        if not self.closed and set(line.ids) <= set(self.ids):
            self._failures_seen[line] = self.steps

    def _tell(self, goodbye: Goodbye) -> None:
        for rank in self.peers:
            self.mailbox.notify(rank, goodbye._replace(reason=goodbye.reason[:_LONGEST_REASON]))

    def _hear(self, source: int, notice: Goodbye | RollCall | Answer) -> None:
        if isinstance(notice, Goodbye):
            self.goodbyes.setdefault(source, notice)
            if notice.final:
                self.still_open.discard(source)
            if notice.exiting:
                self.station.exited.add(self.ids[source])
        elif isinstance(notice, Answer):
            if notice.number == self._roll_calls:
                self.answers[source] = notice
        elif not self._said_final:
            answer = Answer(notice.number, self.steps, self.in_collective, self.station.activity)
            self.mailbox.notify(source, answer)
