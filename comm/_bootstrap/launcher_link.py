"""A rank's link to the `collectives run` that started it.

The rank reports events in the launcher's journal. Any rank of the job, on any host, may call the launcher
with one question, after the usual handshake. The key is the job's secret, and both ends pose as rank 0.
"""

import json
import os
from enum import StrEnum
from time import monotonic
from typing import Any, NamedTuple

from . import addresses, handshake
from .addresses import Address
from .handshake import read_message, write_message
from .journal import JournalAddress
from .reactor import Task
from .seat import secret

LINK = "COLLECTIVES_LAUNCHER"

_ANSWER_SECONDS = 1.0


class Event(StrEnum):
    """An entry in the launcher's journal has one as its `event`, and the rank's `process` number."""

    MEETING = "meeting"  # it waits for the other ranks to start
    JOINED = "joined"  # all have met, or it is a newcomer and has been admitted. `id` is that of its card
    CONTACTS = "contacts"  # the job takes newcomers, at these `addresses`
    DROPPED = "dropped"  # the job goes on without the ranks that have these `ids`, or they without the job
    LEAVING = "leaving"  # it has been told to stop, and the others go on
    ENDING = "ending"  # it ends by its own doing, so a bad status is a failure of the job and not a loss


class Question(StrEnum):
    """A call is a tuple of one of these, as a plain string, and its arguments."""

    HAS_EXITED = "has exited"  # given a card and the caller's id: see `witness.has_exited`
    CONTACTS = "contacts"  # the latest that it knows of, each as a tuple of a host and a port
    EXPECTS_NEWCOMER = "expects a newcomer"  # whether it has started one that is still on its way


class LauncherLink(NamedTuple):
    journal: JournalAddress
    address: Address
    process: int  # the launcher's number for this one
    is_newcomer: bool  # the job has met without it

    @classmethod
    def of_this_process(cls) -> "LauncherLink | None":
        if not (text := os.environ.get(LINK)):
            return None
        journal, address, process, is_newcomer = json.loads(text)
        return cls(JournalAddress(*journal), Address(*address), process, is_newcomer)

    def as_variable(self) -> dict[str, str]:
        return {LINK: json.dumps(self)}

    def report(self, event: Event, **details: Any) -> None:
        self.journal.append(event=event, process=self.process, **details)


def ask(launcher: Address, question: Question, *arguments: Any) -> Task[Any]:
    """The launcher's answer, or else an OSError."""
    deadline = monotonic() + _ANSWER_SECONDS
    with (yield from addresses.connect(launcher, _ANSWER_SECONDS)) as sock:
        yield from handshake.call(sock, secret(), 0, 0, deadline)
        yield from write_message(sock, (question.value, *arguments))
        return (yield from read_message(sock, deadline))
