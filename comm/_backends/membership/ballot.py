"""How the members of a job agree on who survives. It does no I/O, and `tests/models/survivors.pml` models it.

Each member keeps a set of survivors, which only shrinks. It tells them that set, again whenever it changes,
and gives up on whoever they have given up on. It never listens or writes to such a member again.

A member decides when all its survivors have last told it the very set that it has, and they are a quorum:
more than half of the members that are not known to be dead. It passes the decision on to them, since one of
them may have missed the last word of a rank that died.

Two members may still decide on different sets. Then one set lies within the other, and the members outside it
can never gather a quorum again. So a decision counts only once all its survivors have met on it.

Survivors that agree on a set and are no quorum are in a stalemate. Only the news that ranks outside the set
are dead can end it. It keeps that set as its members stop waiting, so that they do not blame each other.

The quorum is safe because of what "dead" means: gone for good, without having given up on the member that
first saw it go (`_bootstrap/witness.py`). Such a rank is in no group that leaves out those who count it.
"""

from collections.abc import Callable, Iterable, Set
from typing import Any

_REPORT, _DECISION = range(2)


class Ballot:
    """One member's side. Every decision holds the `value` of each survivor.

    `send(rank, message)` delivers in order, or not at all. `give_up(ranks)` is called for members that must
    stay out of all later ballots too, before anyone is told.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        value: Any,
        send: Callable[[int, Any], None],
        give_up: Callable[[set[int]], None],
    ) -> None:
        self._rank, self._size, self._send, self._give_up = rank, size, send, give_up
        self.survivors, self.dead = set(range(size)), set[int]()
        self._values = {rank: value}
        self._reported: dict[int, set[int]] = {}  # each member's latest set of survivors
        self._dead_when_reported = 0
        self.decision: dict[int, Any] | None = None
        self.stalemate: frozenset[int] | None = None  # the survivors when it began

    def lose(self, lost: Iterable[int], dead: Iterable[int] = ()) -> None:
        self.dead.update(dead)
        if given_up := self.survivors.intersection(lost) - self.dead:
            self._give_up(given_up)
        self.survivors -= given_up | self.dead

    def hear(self, source: int, message: Any) -> None:
        if self.decision is not None or source not in self.survivors:
            return
        if message[0] == _DECISION:
            self._decide(message[1])
            return
        _, survivors, dead, self._values[source] = message
        self._reported[source] = survivors
        self.lose(self.survivors - survivors, dead)
        self._update_stalemate()

    def act(self) -> None:
        """Tell the survivors what is new, and decide if the time has come."""
        if self.decision is not None:
            return
        if self._reported.get(self._rank) != self.survivors or self._dead_when_reported < len(self.dead):
            self._reported[self._rank], self._dead_when_reported = set(self.survivors), len(self.dead)
            self._tell(
                self.survivors, (_REPORT, set(self.survivors), set(self.dead), self._values[self._rank])
            )
        self._update_stalemate()
        if not self.awaited and self.has_quorum:
            self._decide({rank: self._values[rank] for rank in sorted(self.survivors)})

    @property
    def awaited(self) -> list[int]:
        """The survivors that have yet to report this member's set."""
        return [rank for rank in self.survivors if self._reported.get(rank) != self.survivors]

    @property
    def has_quorum(self) -> bool:
        return self._is_quorum(self.survivors)

    def _is_quorum(self, side: Set[int]) -> bool:
        return 2 * len(side) > self._size - len(self.dead - side)

    def _update_stalemate(self) -> None:
        if self.stalemate and self._is_quorum(self.stalemate):
            self.stalemate = None
        if not (self.stalemate or self.awaited or self.has_quorum):
            self.stalemate = frozenset(self.survivors)

    def _decide(self, decision: dict[int, Any]) -> None:
        """Another's decision may hold members whose deaths this one has reported, and others have counted. It
        must not vote with those again, and what it has given up on stays so in later ballots."""
        if dead := self.dead & decision.keys():
            self._give_up(dead)
        self.decision = decision
        self._tell(self.survivors, (_DECISION, decision))

    def _tell(self, ranks: Iterable[int], message: Any) -> None:
        for rank in sorted(ranks):
            if rank != self._rank:
                self._send(rank, message)
