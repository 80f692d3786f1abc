"""The one wait policy: spin, yield, then sleep in slices, with `tick` between them."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic

from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, name_ranks
from collectives.comm._transport.interface import Request, Transport

from .endpoint import NOT_STARTED, CloseNotice, Endpoint

WARN_AFTER = float(os.environ.get("COLLECTIVES_WARN_AFTER", 60))

#: How long to stay awake without progress. MPI moves data only while it is called, so a wait for a
#: transfer that is under way stays awake much longer than a wait for a rank to arrive.
ARRIVAL, TRANSFER = 1e-3, 0.1

_LONGEST_SLEEP = 2e-3
_SLEEP_PER_ENDPOINT = 2e-4
_PROGRESS_EVERY = 2e-4
_PROBE_SECONDS = 0.3
_CLOSE_GRACE = 0.1  # what a peer sent before its close notice may still be landing
_CLOSE_POLLS = 16  # seconds alone would run out while this process is off its core


def sleep_after(idle: float, endpoints: int = 1) -> float:
    """How long to sleep after `idle` seconds of nothing: waking late adds a small part to any wait.
    Every waking polls all the rank's `endpoints`, so many of them mean longer sleeps."""
    return min(idle / 16, _LONGEST_SLEEP + endpoints * _SLEEP_PER_ENDPOINT)


class Wait:
    """One wait that has outlasted its first spins. `peers` is None in a collective; otherwise the wait
    can end as long as one of them is there. With `sent`, the peer has done its part unless it failed."""

    def __init__(
        self,
        endpoint: Endpoint,
        what: str,
        timeout: float | None,
        peers: Sequence[int] | None = None,
        awake: float = ARRIVAL,
        sent: bool = False,
    ) -> None:
        self._endpoint, self._what, self._timeout = endpoint, what, timeout
        self._peers, self._awake, self._sent = peers, awake, sent
        self._busy = self._warned = False
        self._polls_left = _CLOSE_POLLS
        self.progressed()
        self._polled = self._since

    def progressed(self) -> None:
        """Deadlines count from the last progress, so a long transfer never runs into one."""
        self._since = monotonic()
        self._asked: float | None = None
        self._lost_at: float | None = None

    def until(self, done: Callable[[], object]) -> None:
        pause = self._endpoint.transport.pause
        while not done():
            pause(self.tick())

    def for_requests(self, requests: Sequence[Request]) -> None:
        pending = deque(requests)

        def done() -> bool:
            while pending and pending[0].Test():
                pending.popleft()
                self.progressed()
            return not pending

        self.until(done)

    def tick(self) -> float:
        """Serve the other ranks and watch the clock. Returns the seconds to sleep, or raises."""
        endpoint, now = self._endpoint, monotonic()
        idle = now - self._since
        if self._busy or now - self._polled >= _PROGRESS_EVERY:
            self._polled = now
            endpoint.progress.activity = self._what
            self._busy = endpoint.progress.poll()
            endpoint.check(self._what)
            self._look_for_losses(now)
            self._watch_clock(now, idle)
        return 0 if self._busy or idle < self._awake else sleep_after(idle, len(endpoint.progress.endpoints))

    def _look_for_losses(self, now: float) -> None:
        lost = self._lost()
        if not lost:
            self._lost_at = None
        elif self._lost_at is None:
            self._lost_at, self._polls_left = now, _CLOSE_POLLS
        else:
            self._polls_left -= 1
            if self._polls_left < 0 and now - self._lost_at > _CLOSE_GRACE:
                raise self._loss_error(lost)

    def _lost(self) -> dict[int, CloseNotice]:
        endpoint = self._endpoint
        with endpoint.progress.lock:
            close_notices = dict(endpoint.close_notices)
        if endpoint.progress.exited and not endpoint.steps:  # it may never have had this communicator
            gone = (rank for rank in endpoint.peers if endpoint.ids[rank] in endpoint.progress.exited)
            close_notices = dict.fromkeys(gone, CloseNotice(0, "has exited")) | close_notices
        if self._peers is None:
            return {rank: notice for rank, notice in close_notices.items() if notice.steps <= endpoint.steps}
        if all(
            rank in close_notices and (close_notices[rank].failed or not self._sent) for rank in self._peers
        ):
            return {rank: close_notices[rank] for rank in self._peers}
        return {}

    def _loss_error(self, lost: dict[int, CloseNotice]) -> DistributedError:
        endpoint = self._endpoint
        causes = {rank: notice for rank, notice in lost.items() if not notice.failed} or lost
        first = causes[min(causes)]
        if self._peers is None and first.missing and endpoint.transport.rank not in first.missing:
            return self._timeout_error(first.missing, f"before rank {min(causes)}'s deadline")
        alike = [rank for rank, notice in causes.items() if notice.reason == first.reason]
        verb = (
            first.reason.replace("has ", "have ", 1) if len(alike) > 1 and not first.failed else first.reason
        )
        explained = first.failed or first.reason.startswith(NOT_STARTED)
        advice = "" if explained or self._peers else ". Every rank must make the same collective calls"
        return PeerLostError(f"{self._what}: {name_ranks(alike)} {verb}{advice}")

    def _watch_clock(self, now: float, idle: float) -> None:
        warns = not self._warned and (self._timeout is None or self._timeout > WARN_AFTER)
        limit = WARN_AFTER if warns else self._timeout
        if limit is None or self._lost_at is not None or idle < max(limit - _PROBE_SECONDS, limit / 2):
            return
        if self._asked is None:
            self._asked = now
            self._endpoint.probe_status(self._endpoint.peers if self._peers is None else self._peers)
        missing = self._known_missing()
        if idle < limit or (missing is None and now - self._asked < _PROBE_SECONDS):
            return
        if missing is None:
            missing = self._missing_by_probe()
        elif not missing:  # the last one has just come
            return
        if not warns:
            raise self._timeout_error(missing, f"within {limit:g} s")
        self._warned, self._asked = True, None
        warnings.warn(
            f"{self._what}: rank {self._endpoint.transport.rank} has waited {limit:g} s "
            f"for {name_ranks(missing)}." + self._whereabouts(missing),
            RuntimeWarning,
            stacklevel=1,
        )

    def _known_missing(self) -> Sequence[int] | None:
        endpoint = self._endpoint
        if self._peers is not None:
            return self._peers
        if endpoint.segment and endpoint.segment.running and endpoint.segment.size == endpoint.transport.size:
            return [rank for rank in endpoint.peers if not endpoint.segment.has_posted(rank)]
        return None

    def _missing_by_probe(self) -> list[int]:
        endpoint, steps = self._endpoint, self._endpoint.steps
        with endpoint.progress.lock:
            reached = {
                rank: heard.steps for rank, heard in (endpoint.close_notices | endpoint.replies).items()
            }
            inside = {rank for rank, reply in endpoint.replies.items() if reply.in_collective}
        behind = [rank for rank in endpoint.peers if reached.get(rank, -1) <= steps]
        return [rank for rank in behind if rank not in inside] or behind or endpoint.peers

    def _whereabouts(self, missing: Sequence[int]) -> str:
        replies = self._endpoint.replies
        busy = [rank for rank in missing if rank in replies][:8]
        return "".join(f" Rank {rank} is waiting in {replies[rank].activity}." for rank in busy)

    def _timeout_error(self, missing: Sequence[int], when: str) -> CollectiveTimeoutError:
        self._endpoint.timed_out_ranks = set(missing)
        text = f"{self._what}: {name_ranks(missing)} did not arrive {when}.{self._whereabouts(missing)}"
        advice = " If that is only slow, raise `timeout`; otherwise look for a call that was skipped."
        return CollectiveTimeoutError(text + advice, missing)


def spin(requests: Sequence[Request], transport: Transport) -> bool:
    """Whether the requests end within a few polls, as most do."""
    polls = transport.spins
    for request in requests:
        while not request.Test():
            if not polls:
                return False
            polls -= 1
            transport.pause(0)
    return True
