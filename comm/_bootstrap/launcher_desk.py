"""The launcher's end of launcher_link.py: it answers the ranks' questions, on a thread of its own."""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import NamedTuple, Protocol, TypeAlias

from . import addresses
from .addresses import Address
from .handshake import Acceptor, read_message, write_message
from .launcher_link import Question, ask
from .reactor import Reactor, Task, sleep
from .witness import Card

Contacts: TypeAlias = list[tuple[str, int]]

_MOST_CALLERS = 256  # at once. All the ranks that have lost one may ask about it
_RELAY_SECONDS = 0.4  # for the first host's answer, well within the time for which the caller waits


class Placement(NamedTuple):
    """A launcher's share of a job."""

    first_rank: int
    size: int  # of the job
    master: Address  # where the ranks meet
    first_desk: Address | None = None  # that of the first host, if this is another
    contacts: Contacts | None = None  # if the job is running already


class Records(Protocol):
    """What the launcher knows, as of the call. No call may block."""

    def has_exited(self, card: Card, asker: str) -> bool: ...
    def contacts(self) -> Contacts: ...
    def has_member(self) -> bool: ...
    def expects_newcomer(self) -> bool: ...
    def takes_newcomers(self) -> bool: ...


class Desk:
    """Its sockets close with `resources`. Without a key, it answers only this user."""

    address: Address

    def __init__(self, key: bytes, resources: ExitStack) -> None:
        self.key, self.resources, self.reactor = key, resources, Reactor()
        self.records: Records | None = None
        resources.callback(self.reactor.close)

    def listen(self, ip: str) -> None:
        self._listener = self.resources.enter_context(addresses.listen(ip))
        self.address = Address(ip, self._listener.getsockname()[1])

    @contextmanager
    def answering(self, records: Records, first_desk: Address | None) -> Iterator[None]:
        """Within the block, the reactor belongs to the thread."""
        self.records, self._first_desk = records, first_desk
        acceptor = Acceptor(
            self.reactor, self.key, 0, _MOST_CALLERS, lambda sock, _: self._serve(sock, records)
        )
        self.reactor.start(acceptor.run(self._listener))
        thread = threading.Thread(target=self.reactor.run_until_stopped, name="collectives-desk", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.reactor.stop()
            thread.join()

    def _serve(self, sock: socket.socket, records: Records) -> Task[None]:
        match (yield from read_message(sock)):
            case (Question.HAS_EXITED, (_, _, (int(), int(), int()), _) as card, str(asker)):
                yield from write_message(sock, records.has_exited(Card(*card), asker))
            case (Question.CONTACTS,):
                others = [] if records.has_member() else (yield from self._contacts_of_first_host())
                yield from write_message(sock, list(dict.fromkeys(others + records.contacts())))
            case (Question.EXPECTS_NEWCOMER,):
                yield from write_message(sock, records.expects_newcomer())

    def _contacts_of_first_host(self) -> Task[Contacts]:
        answers: list[Contacts] = []

        def call(desk: Address) -> Task[None]:
            contacts = []
            with suppress(OSError):
                contacts = yield from ask(desk, Question.CONTACTS)
            answers.append(contacts)

        if self._first_desk:
            deadline = monotonic() + _RELAY_SECONDS
            with self.reactor.running(call(self._first_desk)):
                while not answers and monotonic() < deadline:
                    yield from sleep(0.005)
        return answers[0] if answers else []


@contextmanager
def reserved_port(ip: str) -> Iterator[Address]:
    """Until the block ends, a rank can listen there, and the system gives the port to nobody else."""
    family, *_, address = socket.getaddrinfo(ip, 0, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[0]
    with socket.socket(family) as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind(address)
        yield Address(ip, reserved.getsockname()[1])
