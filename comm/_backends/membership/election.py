"""Holds a ballot among some of a job's ranks, on a transport of its own."""

import marshal
from collections.abc import Callable, Iterable
from typing import Any

from collectives.comm._backends.tcp.job import Job
from collectives.comm._base.clock import RunningClock
from collectives.comm._base.errors import CollectiveTimeoutError, PeerLostError, name_ranks, say_of_ranks
from collectives.comm._base.pool import sparse_memory
from collectives.comm._bootstrap.witness import INQUIRY_SECONDS
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._transport.interface import PACKET_BYTES, PACKET_TAG, Transfer
from collectives.comm._transport.tcp import TCPTransport

from .ballot import Ballot

_LOOK_EVERY = 0.002  # seconds; a packet ends the pause sooner
_LEFT_OUT = "has lost touch with other ranks"


class NoQuorumError(PeerLostError):
    """The others may be going on without this rank."""

    is_tie = False  # if so, they cannot


class Election:
    """It must stay open until all survivors have the decision. Ranks are numbered as on `transport`."""

    def __init__(self, job: Job, transport: TCPTransport, progress: ProgressEngine) -> None:
        assert job.connector
        self._job, self._connector, self._transport, self._progress = job, job.connector, transport, progress
        self._sends: list[Transfer] = []
        self.given_up: dict[str, str] = {}  # why, by the id on each rank's card

    def hold(
        self,
        value: Any,
        timeout: float | None,
        find_departed: Callable[[], Iterable[int]],
    ) -> dict[int, Any]:
        """Each survivor's value. `find_departed` may name ranks that have said that they will not come."""
        transport, packet = self._transport, sparse_memory(PACKET_BYTES)
        ballot = Ballot(transport.rank, transport.size, value, self._send, self._give_up)
        clock = RunningClock(self._progress.clock)
        hopeful_at = 0.0
        while True:
            # What a rank has sent comes before its loss, so look for losses first and act on them last.
            lost, dead = transport.lost_peers(), [*self._dead(), *find_departed()]
            while transport.poll(packet):
                ballot.hear(*marshal.loads(packet))
            if self._job.ended_by is not None:
                raise PeerLostError(f"rank {self._job.ended_by} has ended the job", [self._job.ended_by])
            if ballot.decision is None:
                ballot.lose(lost, dead)
                ballot.act()
            if ballot.decision is not None:
                return ballot.decision
            now = clock.read(_LOOK_EVERY)
            if not ballot.stalemate:
                hopeful_at = now
                if timeout is not None and now > timeout:
                    text = f"{name_ranks(ballot.awaited)} did not come to recover within {timeout:g} s"
                    raise CollectiveTimeoutError(text, ballot.awaited)
            elif now > hopeful_at + INQUIRY_SECONDS:
                raise self._no_quorum(ballot.stalemate, ballot.dead)
            self._progress.poll()
            transport.pause(_LOOK_EVERY)

    def close(self) -> None:
        self._sends.clear()
        self._transport.free()

    def describe_losses(self, ranks: Iterable[int]) -> str:
        lost, by_reason = self._transport.lost_peers(), dict[str, list[int]]()
        for rank in sorted(ranks):
            by_reason.setdefault(lost.get(rank, "is gone"), []).append(rank)
        return "; ".join(say_of_ranks(some, reason) for reason, some in by_reason.items())

    def _dead(self) -> list[int]:
        dead = self._connector.dead
        return [rank for rank, id in enumerate(self._transport.ids) if id in dead]

    def _send(self, rank: int, message: Any) -> None:
        packet = marshal.dumps((self._transport.rank, message))
        self._sends.append(self._transport.isend(packet, rank, PACKET_TAG))

    def _give_up(self, ranks: set[int]) -> None:
        ids, cards = [self._transport.ids[rank] for rank in ranks], self._job.directory.cards
        self._job.witness.note_giving_up([cards[id] for id in ids])
        self._connector.give_up(dict.fromkeys(ids, _LEFT_OUT))
        self.given_up |= {cards[id].id: self._connector.lost[id] for id in ids}

    def _no_quorum(self, side: frozenset[int], dead: set[int]) -> NoQuorumError:
        lost = set(range(self._transport.size)) - side
        silent = lost - dead
        cause = (
            f"{self.describe_losses(silent)}. Nobody has seen that side exit, so it may be going on without "
            f"this one, which has only {len(side)} of {len(side | silent)} ranks and needs more than half"
        )
        error = NoQuorumError(f"rank {self._transport.rank} cannot go on: {cause}", lost)
        error.is_tie = len(side) == len(silent)
        return error
