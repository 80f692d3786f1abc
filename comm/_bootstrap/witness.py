"""Telling a rank's death from its silence.

Only a process of the same host can see that a rank has exited: another rank, or its launcher. Even then, the
rank may first have helped to form a group without the one who asks. So before a rank gives up on another, it
says so in the journals of those who could witness its exit, and for that other its exit then proves nothing.
"""

import os
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from .addresses import Address
from .journal import Journal, JournalAddress
from .launcher_link import Event, LauncherLink, Question, ask
from .reactor import Task, sleep

#: For this long after a loss, a rank looks for proof that it was a death.
INQUIRY_SECONDS = 3.0
_FIRST_PAUSE = 0.002


class Card(NamedTuple):
    """Who a rank is, and who can see its exit. It holds only plain values, so that it can be sent."""

    id: str
    neighbourhood: str  # equal for the ranks that can reach each other's journals
    journal: tuple[int, int, int]
    launcher: tuple[str, int] | None


def has_exited(journal: Journal, card: Card, asker: str) -> bool:
    """Whether that rank is gone for good, and had not given up on the one whose id is `asker`."""
    return JournalAddress(*card.journal).is_gone() and not _has_given_up(journal, card, asker)


def _has_given_up(journal: Journal, card: Card, asker: str) -> bool:
    return any(entry.get("gave_up") == [card.id, asker] for entry in journal.entries())


class Witness:
    """This rank's side. `host_key` is equal for the ranks of one host.

    Each job of the rank holds it. Once the last has let go, the rank is gone for good in the others' eyes.
    """

    def __init__(self, host_key: object, link: LauncherLink | None) -> None:
        self.link, self._journal, self._lock = link, Journal(), threading.Lock()
        self._holders = 0
        id, address = secrets.token_hex(8), self._journal.address
        neighbourhood = id  # unless /proc shows this process
        with suppress(OSError):
            if not address.is_gone():
                neighbourhood = f"{host_key} {os.stat('/proc/self/ns/pid').st_ino} {os.geteuid()}"
        launcher = (*link.address,) if link and not link.journal.is_gone() else None
        self.card = Card(id, neighbourhood, (*address,), launcher)

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            with self._lock:
                self._journal.close()

    def report(self, event: Event, **details: object) -> None:
        """Tell the launcher, if this rank has one that listens."""
        if self.link:
            self.link.report(event, **details)

    def note_giving_up(self, cards: Sequence[Card]) -> None:
        for card in cards:
            if card.neighbourhood == self.card.neighbourhood:
                JournalAddress(*card.journal).append(gave_up=[self.card.id, card.id])
            if self.link:
                self.link.journal.append(gave_up=[self.card.id, card.id])

    def is_given_up_by(self, card: Card) -> bool:
        """It knows that only of a neighbour."""
        with self._lock:
            return _has_given_up(self._journal, card, self.card.id)

    def inquire(self, card: Card) -> Task[bool]:
        """Whether a rank that this one has lost turns out to be dead."""
        deadline, pause = monotonic() + INQUIRY_SECONDS, _FIRST_PAUSE
        while not (yield from self._is_dead(card)):
            if monotonic() > deadline:
                return False
            yield from sleep(pause)
            pause = min(2 * pause, INQUIRY_SECONDS / 10)
        return True

    def _is_dead(self, card: Card) -> Task[bool]:
        if card.neighbourhood == self.card.neighbourhood:
            with self._lock:
                return bool(self._holders) and has_exited(self._journal, card, self.card.id)
        if card.launcher:
            with suppress(OSError):
                return bool(
                    (yield from ask(Address(*card.launcher), Question.HAS_EXITED, (*card,), self.card.id))
                )
        return False
