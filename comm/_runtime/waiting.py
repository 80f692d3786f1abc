"""The one wait policy: spin, yield, then sleep in slices, with `tick` between them."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic

from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, name_ranks
from collectives.comm._transport.interface import Request, Wire

from .endpoint import NOT_STARTED, Goodbye, Presence

WARN_AFTER = float(os.environ.get("COLLECTIVES_WARN_AFTER", 60))

#: How long to stay awake without progress. MPI moves data only while it is called, so a wait for a
#: transfer that is under way stays awake much longer than a wait for a rank to arrive.
ARRIVAL, TRANSFER = 1e-3, 0.1

_LONGEST_NAP = 2e-3
_NAP_PER_LINE = 2e-4
_PROGRESS_EVERY = 2e-4
_ROLL_CALL_SECONDS = 0.3
_GOODBYE_GRACE = 0.1  # what a peer sent before its goodbye may still be landing
_GOODBYE_POLLS = 16  # seconds alone would run out while this process is off its core


def nap_after(idle: float, lines: int = 1) -> float:
    """How long to sleep after `idle` seconds of nothing: waking late adds a small part to any wait.
    Every waking polls all the rank's `lines`, so many of them mean longer naps."""
    return min(idle / 16, _LONGEST_NAP + lines * _NAP_PER_LINE)


class Wait:
    """One wait that has outlasted its first spins. `peers` is None in a collective; otherwise the wait
    can end as long as one of them is there. With `sent`, the peer has done its part unless it failed."""

    def __init__(
        self,
        presence: Presence,
        what: str,
        timeout: float | None,
        peers: Sequence[int] | None = None,
        awake: float = ARRIVAL,
        sent: bool = False,
    ) -> None:
        self._presence, self._what, self._timeout = presence, what, timeout
        self._peers, self._awake, self._sent = peers, awake, sent
        self._busy = self._warned = False
        self._polls_left = _GOODBYE_POLLS
        self.progressed()
        self._polled = self._since

    def progressed(self) -> None:
        """Deadlines count from the last progress, so a long transfer never runs into one."""
        self._since = monotonic()
        self._asked: float | None = None
        self._lost_at: float | None = None

    def until(self, done: Callable[[], object]) -> None:
        pause = self._presence.wire.pause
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
        presence, now = self._presence, monotonic()
        idle = now - self._since
        if self._busy or now - self._polled >= _PROGRESS_EVERY:
            self._polled = now
            presence.station.activity = self._what
            self._busy = presence.station.progress()
            presence.check(self._what)
            self._look_for_losses(now)
            self._watch_clock(now, idle)
        return 0 if self._busy or idle < self._awake else nap_after(idle, len(presence.station.lines))

    def _look_for_losses(self, now: float) -> None:
        lost = self._lost()
        if not lost:
            self._lost_at = None
        elif self._lost_at is None:
            self._lost_at, self._polls_left = now, _GOODBYE_POLLS
        else:
            self._polls_left -= 1
            if self._polls_left < 0 and now - self._lost_at > _GOODBYE_GRACE:
                raise self._loss_error(lost)

    def _lost(self) -> dict[int, Goodbye]:
        presence = self._presence
        with presence.station.lock:
            goodbyes = dict(presence.goodbyes)
        if presence.station.exited and not presence.steps:  # it may never have had this communicator
            gone = (rank for rank in presence.peers if presence.ids[rank] in presence.station.exited)
            goodbyes = dict.fromkeys(gone, Goodbye(0, "has exited")) | goodbyes
        if self._peers is None:
            return {rank: goodbye for rank, goodbye in goodbyes.items() if goodbye.steps <= presence.steps}
        if all(rank in goodbyes and (goodbyes[rank].failed or not self._sent) for rank in self._peers):
            return {rank: goodbyes[rank] for rank in self._peers}
        return {}

    def _loss_error(self, lost: dict[int, Goodbye]) -> DistributedError:
        presence = self._presence
        causes = {rank: goodbye for rank, goodbye in lost.items() if not goodbye.failed} or lost
        first = causes[min(causes)]
        if self._peers is None and first.missing and presence.wire.rank not in first.missing:
            return self._timeout_error(first.missing, f"before rank {min(causes)}'s deadline")
        alike = [rank for rank, goodbye in causes.items() if goodbye.reason == first.reason]
        verb = (
            first.reason.replace("has ", "have ", 1) if len(alike) > 1 and not first.failed else first.reason
        )
        explained = first.failed or first.reason.startswith(NOT_STARTED)
        advice = "" if explained or self._peers else ". Every rank must make the same collective calls"
        return PeerLostError(f"{self._what}: {name_ranks(alike)} {verb}{advice}")

    def _watch_clock(self, now: float, idle: float) -> None:
        warns = not self._warned and (self._timeout is None or self._timeout > WARN_AFTER)
        limit = WARN_AFTER if warns else self._timeout
        if limit is None or self._lost_at is not None or idle < max(limit - _ROLL_CALL_SECONDS, limit / 2):
            return
        if self._asked is None:
            self._asked = now
            self._presence.call_roll(self._presence.peers if self._peers is None else self._peers)
        missing = self._known_missing()
        if idle < limit or (missing is None and now - self._asked < _ROLL_CALL_SECONDS):
            return
        if missing is None:
            missing = self._missing_by_roll_call()
        elif not missing:  # the last one has just come
            return
        if not warns:
            raise self._timeout_error(missing, f"within {limit:g} s")
        self._warned, self._asked = True, None
        warnings.warn(
            f"{self._what}: rank {self._presence.wire.rank} has waited {limit:g} s for {name_ranks(missing)}."
            + self._whereabouts(missing),
            RuntimeWarning,
            stacklevel=1,
        )

    def _known_missing(self) -> Sequence[int] | None:
        presence = self._presence
        if self._peers is not None:
            return self._peers
        if presence.segment and presence.segment.running and presence.segment.size == presence.wire.size:
            return [rank for rank in presence.peers if not presence.segment.has_posted(rank)]
        return None

    def _missing_by_roll_call(self) -> list[int]:
        presence, steps = self._presence, self._presence.steps
        with presence.station.lock:
            reached = {rank: word.steps for rank, word in (presence.goodbyes | presence.answers).items()}
            inside = {rank for rank, answer in presence.answers.items() if answer.in_collective}
        behind = [rank for rank in presence.peers if reached.get(rank, -1) <= steps]
        return [rank for rank in behind if rank not in inside] or behind or presence.peers

    def _whereabouts(self, missing: Sequence[int]) -> str:
        answers = self._presence.answers
        busy = [rank for rank in missing if rank in answers][:8]
        return "".join(f" Rank {rank} is waiting in {answers[rank].activity}." for rank in busy)

    def _timeout_error(self, missing: Sequence[int], when: str) -> CollectiveTimeoutError:
        self._presence.suspects = set(missing)
        text = f"{self._what}: {name_ranks(missing)} did not arrive {when}.{self._whereabouts(missing)}"
        advice = " If that is only slow, raise `timeout`; otherwise look for a call that was skipped."
        return CollectiveTimeoutError(text + advice, missing)


def spin(requests: Sequence[Request], wire: Wire) -> bool:
    """Whether the requests end within a few polls, as most do."""
    polls = wire.spins
    for request in requests:
        while not request.Test():
            if not polls:
                return False
            polls -= 1
            wire.pause(0)
    return True
