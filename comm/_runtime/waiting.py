"""The one wait policy: spin, yield, then sleep in slices, with `tick` between them.

A deadline counts only the time in which this rank was running and no rank was seen to make progress.
"""

import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from collectives.comm._base.clock import WARN_AFTER, RunningClock
from collectives.comm._base.errors import (
    CollectiveTimeoutError,
    DistributedError,
    PeerLostError,
    in_call,
    name_ranks,
    say_of_ranks,
)
from collectives.comm._base.gpu_work import Stream
from collectives.comm._transport.interface import Transfer, Transport

from .endpoint import CloseNotice, Endpoint
from .progress import PROGRESS, ProgressEngine

#: How long to stay awake for a rank to arrive, or after any packet. A transfer gets much longer.
AWAKE_FOR_ARRIVAL = 1e-3

_LONGEST_SLEEP = 2e-3
_SLEEP_PER_ENDPOINT = 2e-4
_PROGRESS_EVERY = 2e-4
_SCAN_EVERY = 0.05
_PROBE_SECONDS = 0.3
_WATCH_AFTER = 0.05
_CLOSE_GRACE = 0.1  # what a peer sent before its close notice may still be landing
_DEATH_GRACE = 0.02  # after a death, only the news of others is worth waiting for
_CLOSE_POLLS = 16  # seconds alone would run out while this process is off its core


def sleep_after(idle: float, endpoints: int) -> float:
    """How long to sleep after `idle` seconds of nothing: waking late adds a small part to any wait.
    Every waking polls all the rank's `endpoints`, so many of them mean longer sleeps."""
    return min(idle / 16, _LONGEST_SLEEP + endpoints * _SLEEP_PER_ENDPOINT)


def poll_until(
    progress: ProgressEngine,
    done: Callable[[], object],
    watch: Callable[[float], None] | None = None,
    leisure: float = 1,
) -> None:
    """Wait for something that no peer sends, and keep the rank's communicators moving meanwhile.
    `watch` gets the seconds waited so far, and may raise. `leisure` lengthens the sleeps."""
    clock, seconds = RunningClock(progress.clock), 0.0
    while not done():
        waited, busy = clock.read(seconds), progress.poll()
        if watch:
            watch(waited)
        seconds = (
            0
            if busy or waited < AWAKE_FOR_ARRIVAL
            else leisure * sleep_after(waited, len(progress.endpoints))
        )
        time.sleep(seconds)


def wait_for_stream(stream: Stream) -> None:
    """Unlike CUDA's `synchronize`, this answers Ctrl-C and the other ranks."""
    poll_until(PROGRESS, partial(stream.has_passed, stream.mark()))


class Wait:
    """One thread's wait for other ranks, once it has outlasted its first spins. It holds no lock.

    `peers` is None in a collective; otherwise the wait can end as long as one of them is there. `sent` says
    that the peer has sent its message, so that only its failure or loss ends the wait, not its closing. The
    wait stays `awake` that many seconds after any progress.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        what: str,
        timeout: float | None,
        peers: Sequence[int] | None = None,
        awake: float = AWAKE_FOR_ARRIVAL,
        sent: bool = False,
    ) -> None:
        self._endpoint, self._what, self._timeout = endpoint, what, timeout
        self._peers, self._awake, self._sent = peers, awake, sent
        self._clock = RunningClock(endpoint.progress.clock)  # all the times below are its readings
        self._now = self._since = self._polled = self._slept = 0.0
        self._asked: float | None = None  # when the status probe went out
        self._lost_at: float | None = None
        self._moved_at: float | None = None  # when a collective's data last moved
        self._packets, self._packet_at = endpoint.progress.packets, -inf
        self._unwatched = peers  # a collective needs every rank, so it ends in any case if one has left
        self._busy = self._warned = False
        self._polls_left = _CLOSE_POLLS

    def progressed(self) -> None:
        """Deadlines count from the last progress, so a long transfer never runs into one."""
        self._since = self._clock.read()
        self._asked = self._lost_at = None
        if self._peers is None:
            self._moved_at = self._since
            self._endpoint.moved_at = self._endpoint.progress.clock()

    def until(self, done: Callable[[], object]) -> None:
        pause = self._endpoint.transport.pause
        while not done():
            pause(self.tick())

    def for_transfers(self, transfers: Sequence[Transfer]) -> None:
        pending, scanned = deque(transfers), 0.0

        def done() -> bool:
            nonlocal pending, scanned
            before = len(pending)
            while pending and pending[0].Test():
                pending.popleft()
            if self._now - max(scanned, self._since) > _SCAN_EVERY:  # another peer's may be moving
                pending, scanned = deque(each for each in pending if not each.Test()), self._now
            if len(pending) < before:
                self.progressed()
            return not pending

        self.until(done)

    def tick(self) -> float:
        """Serve the other ranks and watch the clock. Returns the seconds to sleep, or raises."""
        progress = self._endpoint.progress
        now = self._now = self._clock.read(self._slept)
        if self._busy or now - self._polled >= _PROGRESS_EVERY:
            self._polled = now
            progress.activity = self._what
            if self._moved_at is not None:  # status replies must leave out the time that we were stopped for
                self._endpoint.moved_at = progress.clock() - (now - self._moved_at)
            moving = progress.poll()
            if progress.packets != self._packets:  # their sender may be waiting for room to send more
                self._packets, self._packet_at = progress.packets, now
            self._busy = moving or now - self._packet_at < AWAKE_FOR_ARRIVAL
            self._endpoint.check(self._what)
            self._look_for_losses(now)
            self._watch_clock(now)
        awake = self._busy or now - self._since < self._awake
        self._slept = (
            0 if awake else sleep_after(now - max(self._since, self._packet_at), len(progress.endpoints))
        )
        return self._slept

    def _look_for_losses(self, now: float) -> None:
        if self._unwatched and now > _WATCH_AFTER:
            self._endpoint.transport.watch(self._unwatched)
            self._unwatched = None
        lost = self._lost()
        if not lost:
            self._lost_at = None
        elif self._lost_at is None:
            self._lost_at, self._polls_left = now, _CLOSE_POLLS
        else:
            self._polls_left -= 1
            grace = _DEATH_GRACE if self._endpoint.dead_ranks else _CLOSE_GRACE
            if self._polls_left < 0 and now - self._lost_at > grace:
                raise self._loss_error(lost)

    def _lost(self) -> dict[int, CloseNotice]:
        endpoint = self._endpoint
        with endpoint.progress.lock:
            close_notices = endpoint.find_absent() | endpoint.close_notices
        if endpoint.exited and not endpoint.steps:  # it may never have had this communicator
            gone = (rank for rank in endpoint.peers if endpoint.ids[rank] in endpoint.exited)
            close_notices = dict.fromkeys(gone, CloseNotice(0, "has exited")) | close_notices
        if self._peers is None:
            return {rank: notice for rank, notice in close_notices.items() if notice.steps <= endpoint.steps}
        if endpoint.dead_ranks.intersection(self._peers):  # a wait for any rank may have been for that one
            return {rank: close_notices[rank] for rank in self._peers if rank in close_notices}
        over = {
            rank: notice
            for rank in self._peers
            if (notice := close_notices.get(rank))
            and (notice.failed or not self._sent or rank in endpoint.lost_ranks)
        }
        return over if len(over) == len(self._peers) else {}

    def _loss_error(self, lost: dict[int, CloseNotice]) -> DistributedError:
        endpoint = self._endpoint
        with endpoint.progress.lock:
            dead = {rank: endpoint.close_notices[rank] for rank in endpoint.dead_ranks}
        is_from_death = any(rank in dead for notice in lost.values() for rank in notice.lost)
        causes = (
            dead if is_from_death else {rank: each for rank, each in lost.items() if not each.failed} or lost
        )
        first = causes[min(causes)]
        if self._peers is None and first.missing and endpoint.transport.rank not in first.missing:
            return self._timeout_error(first.missing, f"before rank {min(causes)}'s deadline")
        alike = [rank for rank, notice in causes.items() if notice.reason == first.reason]
        explained = first.failed or not first.started
        advice = "" if explained or self._peers else ". Every rank must make the same collective calls"
        lost_ranks = {each for rank, notice in causes.items() for each in notice.lost or [rank]}
        return in_call(self._what, PeerLostError(say_of_ranks(alike, first.reason) + advice, lost_ranks))

    def _watch_clock(self, now: float) -> None:
        idle = now - self._since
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
        if (moved_at := self._asked - self._peers_still_for()) > self._since + limit / 10:
            self._since, self._asked = moved_at, None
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

    def _peers_still_for(self) -> float:
        """The ranks that we wait for may be busy with each other, as the root of a long gather is."""
        with self._endpoint.progress.lock:
            return min((reply.still_for for reply in self._endpoint.replies.values()), default=inf)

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
        in_earlier_step = [rank for rank in behind if reached.get(rank, -1) < steps]
        return [rank for rank in behind if rank not in inside] or in_earlier_step or behind or endpoint.peers

    def _whereabouts(self, missing: Sequence[int]) -> str:
        replies = self._endpoint.replies
        busy = [rank for rank in missing if rank in replies][:8]
        return "".join(f" Rank {rank} is waiting in {replies[rank].activity}." for rank in busy)

    def _timeout_error(self, missing: Sequence[int], when: str) -> CollectiveTimeoutError:
        text = f"{name_ranks(missing)} did not arrive {when}.{self._whereabouts(missing)}"
        advice = " If that is only slow, raise `timeout`; otherwise look for a call that was skipped."
        return in_call(self._what, CollectiveTimeoutError(text + advice, missing))


def spin(transfers: Sequence[Transfer], transport: Transport) -> bool:
    """Whether the transfers end within a few polls, as most do."""
    polls = transport.spins
    for transfer in transfers:
        while not transfer.Test():
            if not polls:
                return False
            polls -= 1
            transport.pause(0)
    return True
