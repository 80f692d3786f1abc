"""The roster and the journal that feeds it, shared between the launcher's loop and the desk's thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from collectives.comm._api.launcher import Card, Contacts, Journal, has_exited

from .roster import Roster


class Records:
    def __init__(self, journal: Journal, roster: Roster) -> None:
        self._journal, self._roster, self._lock = journal, roster, threading.Lock()
        self._heard = 0

    @contextmanager
    def roster(self) -> Iterator[Roster]:
        """It has heard all that the ranks have reported. The block must not wait for anything."""
        with self._lock:
            for entry in self._journal.entries()[self._heard :]:
                self._heard += 1
                self._roster.hear(entry)
            yield self._roster

    def has_exited(self, card: Card, asker: str) -> bool:
        with self._lock:
            return has_exited(self._journal, card, asker)

    def contacts(self) -> Contacts:
        with self.roster() as roster:
            return roster.contacts

    def has_member(self) -> bool:
        with self.roster() as roster:
            return roster.has_member

    def expects_newcomer(self) -> bool:
        with self.roster() as roster:
            return roster.expects_newcomer

    def takes_newcomers(self) -> bool:
        with self.roster() as roster:
            return roster.takes_newcomers
