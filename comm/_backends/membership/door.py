"""How a newcomer gets into a running job.

Each member has a door: a listener, whose address the launchers know. A newcomer knocks at any one, with its
place in the next job and a description of its objects. If those do not match the job's, it is refused there
and then, and no other member hears of it. Otherwise it waits, while that member sponsors it in an election.
"""

import os
import socket
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from collectives.comm._base.errors import CollectiveTimeoutError, LaunchError, MismatchError
from collectives.comm._base.threads import start_thread
from collectives.comm._base.version import VERSION
from collectives.comm._bootstrap import addresses, handshake, reactor
from collectives.comm._bootstrap.addresses import Address
from collectives.comm._bootstrap.handshake import read_message, write_message
from collectives.comm._bootstrap.launcher_link import LauncherLink, Question, ask
from collectives.comm._bootstrap.reactor import Reactor, Task, Until
from collectives.comm._bootstrap.seat import SECRET, secret
from collectives.comm._bootstrap.witness import Witness

from .succession import Listeners, Member, View

#: What a newcomer must have in common with the job, by subject. None matches anything.
Description = Mapping[str, str | None]

_CALL_SECONDS = 3.0
_WAIT_SECONDS = 30.0  # at one door, whose member may have frozen since it answered
_HOPELESS_AFTER = 30.0  # seconds in which no door has answered
_RETRY_SECONDS = 0.1
_WAIT, _REFUSED, _MISMATCH = range(3)  # the first reply


class Door:
    """It answers on a thread of its own."""

    def __init__(self, ip: str, description: Description) -> None:
        self._listener, self._description = addresses.listen(ip), description
        self.port: int = self._listener.getsockname()[1]
        #: The newcomers that wait here. It is replaced and never changed, so any thread may read it.
        self.waiting: Mapping[Member, socket.socket] = {}
        self._reactor = Reactor()
        self._reactor.start(
            handshake.Acceptor(self._reactor, secret(), 0, 0, self._serve).run(self._listener)
        )
        _doors.add(self)
        start_thread("door", self._run)

    def welcome(self, view: View, terms: Any) -> None:
        """Give those that are in the view what they need to take part in it."""
        message = [(*member,) for member in view.members], *view[1:], terms
        for member, sock in self.waiting.items():
            if member in view.members:
                self._reactor.submit(self._let_in(member, sock, message))

    def close(self) -> None:
        self._reactor.stop()

    def close_in_child(self) -> None:
        self._reactor.close_in_child()
        self._listener.close()

    def _run(self) -> None:
        with self._listener, closing(self._reactor):
            self._reactor.run_until_stopped()

    def _serve(self, sock: socket.socket, caller: int) -> Task[None]:
        version, request = yield from read_message(sock)
        if version != VERSION:
            text = f"It has version {version} of tensor-collectives, and the job has {VERSION}"
            yield from write_message(sock, (_REFUSED, text))
        elif difference := _difference(request[1], self._description):
            yield from write_message(sock, (_MISMATCH, difference))
        else:
            yield from write_message(sock, (_WAIT, ""))
            member = Member(*request[0])
            self.waiting = {**self.waiting, member: sock}
            yield Until(sock)  # it hangs up once it is in, or has given up
            self._forget(member)

    def _let_in(self, member: Member, sock: socket.socket, message: Any) -> Task[None]:
        self._forget(member)
        with suppress(OSError):
            yield from write_message(sock, message)

    def _forget(self, member: Member) -> None:
        self.waiting = {each: sock for each, sock in self.waiting.items() if each != member}


_doors: weakref.WeakSet[Door] = weakref.WeakSet()


def _leave_to_parent() -> None:
    for door in _doors:
        door.close_in_child()


os.register_at_fork(after_in_child=_leave_to_parent)


def _difference(theirs: Description, ours: Description) -> str:
    for subject in {**ours, **theirs}:
        here, there = theirs.get(subject, "missing"), ours.get(subject, "missing")
        if here != there and ("missing" in (here, there) or None not in (here, there)):
            return f"{subject}: {here} here, and {there} in the job"
    return ""


class Admission(NamedTuple):
    """What a newcomer has once it is in a view. It holds `witness`."""

    view: View
    terms: Any
    witness: Witness
    listeners: Listeners


def knock(link: LauncherLink, host_key: object, description: Description, timeout: float | None) -> Admission:
    """Try the doors until one lets this process in."""
    start = answered_at = time.monotonic()
    while True:
        doors, have_all_closed = _contacts(link), True
        for door in doors:
            try:
                return reactor.run(_knock_at(door, link, host_key, description))
            except _NotYetError:
                answered_at, have_all_closed = time.monotonic(), False
            except OSError as error:
                have_all_closed &= isinstance(error, ConnectionRefusedError | handshake.HandshakeError)
        now = time.monotonic()
        if have_all_closed and doors == _contacts(link):
            raise LaunchError("the job has ended before this process could join it")
        if now > answered_at + _HOPELESS_AFTER:
            raise LaunchError(f"no rank of the job answers, at {', '.join(map(str, doors))}")
        if timeout is not None and now > start + timeout:
            raise CollectiveTimeoutError(f"the job did not admit this process within {timeout:g} s")
        time.sleep(_RETRY_SECONDS)


class _NotYetError(Exception):
    """A member has answered, and has then died or been slow."""


def _contacts(link: LauncherLink) -> list[Address]:
    try:
        return [Address(*each) for each in reactor.run(ask(link.address, Question.CONTACTS))]
    except handshake.WrongKeyError:
        raise LaunchError(
            f"this process has another secret than the job. Leave {SECRET} as the launcher has set it"
        ) from None
    except OSError as error:
        raise LaunchError(
            f"the launcher does not answer at {link.address}: {addresses.cause_of(error)}"
        ) from None


def _knock_at(
    door: Address, link: LauncherLink, host_key: object, description: Description
) -> Task[Admission]:
    """Each try has a card of its own. If a view has it after all, the others then see that member as dead."""
    with ExitStack() as unless_admitted, (yield from addresses.connect(door, _CALL_SECONDS)) as sock:
        deadline = time.monotonic() + _CALL_SECONDS
        yield from handshake.call(sock, secret(), 0, 0, deadline)
        witness = Witness(host_key, link)
        witness.hold()
        unless_admitted.callback(witness.release)
        listeners = unless_admitted.enter_context(closing(Listeners(link.address.host)))
        me = (*witness.card,), link.address.host, listeners.ports
        yield from write_message(sock, (VERSION, (me, dict(description))))
        reply, text = yield from read_message(sock, deadline)
        if reply != _WAIT:
            raise (MismatchError if reply == _MISMATCH else LaunchError)(
                f"this process cannot join the job. {text}"
            )
        try:
            members, newcomers, token, terms = yield from read_message(sock, time.monotonic() + _WAIT_SECONDS)
        except OSError:
            raise _NotYetError from None
        unless_admitted.pop_all()
    return Admission(View([Member(*each) for each in members], newcomers, token), terms, witness, listeners)
