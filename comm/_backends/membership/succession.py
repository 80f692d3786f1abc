"""From the survivors of one job to the next job.

The next job has connections of its own, so nothing that the loss has left half done can reach it. Each rank
opens its listeners before the election, and the decision tells all where those are. If a rank is lost while
the next job's group forms, another election is held in that job.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from collectives.comm._backends.tcp.job import Job
from collectives.comm._base.errors import PeerLostError
from collectives.comm._bootstrap import addresses
from collectives.comm._bootstrap.addresses import Address
from collectives.comm._bootstrap.launcher_link import Event
from collectives.comm._bootstrap.meeting import Directory
from collectives.comm._bootstrap.seat import secret
from collectives.comm._bootstrap.witness import Card, Witness
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._transport.tcp import TCPTransport

from .election import Election, NoQuorumError


class Member(NamedTuple):
    """A rank of the next job. It holds only plain values."""

    card: tuple[Any, ...]
    host: str
    ports: tuple[int, int]  # for calls and for pings


class View(NamedTuple):
    """The next job's ranks: the survivors in their old order, and then the newcomers."""

    members: list[Member]
    newcomers: int
    token: bytes  # its key, with the secret


class Listeners:
    """This rank's, for the next job."""

    def __init__(self, ip: str) -> None:
        self._calls, self._pings = addresses.listen(ip), addresses.listen(ip)
        self.ports = self._calls.getsockname()[1], self._pings.getsockname()[1]

    def start_job(self, view: View, witness: Witness, heartbeat_timeout: float | None) -> Job:
        """It takes the listeners, and stays open until it is told otherwise."""
        cards = [Card(*member.card) for member in view.members]

        def meet(answer_pings: Callable[[int], None]) -> Directory:
            answer_pings(self._pings.detach())
            calls, pings = ([Address(each.host, each.ports[i]) for each in view.members] for i in range(2))
            return Directory(secret() + view.token, calls, pings, self._calls.dup(), cards)

        job = Job(cards.index(witness.card), len(cards), witness, meet)
        assert job.connector
        job.stays_open, job.connector.heartbeat_timeout = True, heartbeat_timeout
        self.close()
        return job

    def close(self) -> None:
        self._calls.close()
        self._pings.close()


class Outcome(NamedTuple):
    values: dict[int, Any]  # by each survivor's old rank
    lost: list[int]
    losses: str  # says how they were lost
    view: View


class Succession:
    """One rank's way through elections, until a group has formed. `jobs` lists those that it has been in.

    Its `with` block keeps them all open.
    """

    def __init__(self, job: Job, progress: ProgressEngine, timeout: float | None) -> None:
        self.jobs, self._progress, self._timeout = [job], progress, timeout
        self._given_up: dict[str, str] = {}  # for good
        self._resources = ExitStack()

    def __enter__(self) -> "Succession":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        for job in self.jobs[1:]:
            job.stays_open = bool(job.launchers_place)
            job.close_if_unused()

    def advance(
        self,
        among: TCPTransport,
        value: Any = None,
        newcomers: Sequence[Member] = (),
        find_departed: Callable[[], Iterable[int]] = tuple,
    ) -> Outcome:
        """Collective among the survivors of a transport of the latest job: start the next one."""
        job, everyone = self.jobs[-1], range(among.size)
        election = Election(job, among.subgroup(everyone, "election"), self._progress)
        self._resources.callback(election.close)
        self._resources.callback((listeners := Listeners(job.own_ip)).close)
        mine = listeners.ports, value, [(*each,) for each in newcomers]
        try:
            decision = election.hold(mine, self._timeout, find_departed)
        except NoQuorumError as error:
            self._withdraw(among.ids, list(election.given_up) if error.is_tie else [])
            raise PeerLostError(str(error), error.lost_ranks) from None

        key, known, _, _, cards = job.directory
        members = [
            Member((*cards[among.ids[rank]],), known[among.ids[rank]].host, ports)
            for rank, (ports, _, _) in decision.items()
        ]
        members += [Member(*each) for _, _, sponsored in decision.values() for each in sponsored]
        view = View(
            members, len(members) - len(decision), hashlib.sha256(key + repr(decision).encode()).digest()
        )
        self._given_up |= election.given_up
        self._enter(view, listeners)
        lost = [rank for rank in everyone if rank not in decision]
        values = {rank: value for rank, (_, value, _) in decision.items()}
        return Outcome(values, lost, election.describe_losses(lost), view)

    def _enter(self, view: View, listeners: Listeners) -> None:
        old = self.jobs[-1]
        assert old.connector
        self.jobs.append(job := listeners.start_job(view, old.witness, old.connector.heartbeat_timeout))
        assert job.connector
        cards = enumerate(job.directory.cards)
        job.connector.give_up({rank: why for rank, card in cards if (why := self._given_up.get(card.id))})

    def _withdraw(self, ranks: Iterable[int], also_out: list[str]) -> None:
        """Cut this rank off from those of the latest job, so that its error cannot end ranks that go on.
        `also_out` are the ids of others for which the launcher need not wait."""
        job = self.jobs[-1]
        assert job.connector
        job.connector.give_up({rank: "is out of this rank's reach" for rank in ranks if rank != job.rank})
        job.witness.report(Event.DROPPED, ids=[job.witness.card.id, *also_out])

    def report_dropped(self) -> None:
        """Once the group has formed: the launcher need not wait for those that it has given up on."""
        if dropped := self._given_up.keys() - {card.id for card in self.jobs[-1].directory.cards}:
            self.jobs[-1].witness.report(Event.DROPPED, ids=sorted(dropped))
