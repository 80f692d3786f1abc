"""One rank's membership of a job that changes its ranks. It owns all the communicators of that job."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from collectives.comm._backends import choice
from collectives.comm._backends.nccl.communicator import NCCLCommunicator, open_nccl_group
from collectives.comm._backends.tcp.communicator import TCPCommunicator, heartbeat_seconds, open_tcp_group
from collectives.comm._backends.tcp.job import Job, job_under, locate
from collectives.comm._backends.tcp.shutdown import watch_exit
from collectives.comm._base.clock import RunningClock
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import BackendUnavailableError, LaunchError, PeerLostError, format_error
from collectives.comm._bootstrap import reactor
from collectives.comm._bootstrap.addresses import Address
from collectives.comm._bootstrap.launcher_link import Event, LauncherLink, Question, ask
from collectives.comm._group.communicator import Backend, communicator_for, follow, group_of
from collectives.comm._group.group import RankGroup, part_of
from collectives.comm._runtime.endpoint import endpoints_of
from collectives.comm._runtime.progress import PROGRESS, ProgressEngine
from collectives.comm._system.inventory import make_current, require
from collectives.comm._transport.tcp import TCPTransport

from .door import Description, Door, knock
from .shrink import network_of
from .succession import Member, Outcome, Succession, View

if TYPE_CHECKING:
    from collectives.topology import Topology

_GOODBYE_SECONDS = 1.0
_ADMISSIONS = 3  # each that fails may hold the job up for a heartbeat timeout
_NOBODY_LOST = (
    "a call has failed, though the job has all its present ranks. If its communicator is older than the last "
    "change of ranks, use `job.comm` or a new split in its place. The call's error was: "
)


class Terms(NamedTuple):
    """What all members have in common, from the job's start."""

    has_nccl: bool
    has_gpus: bool
    first_size: int


class Change(NamedTuple):
    position: Any  # the furthest that any survivor had come
    lost: list[int]  # by their old ranks
    losses: str  # says how they were lost
    newcomers: int


class Membership:
    """`comm` is the communicator of the present members, and `following_comm` is always that of the latest.

    A *position* is any plain value that grows as the job goes on.
    """

    comm: Backend
    following_comm: Backend

    def __init__(
        self, job: Job, progress: ProgressEngine, terms: Terms, device: str, timeout: float | None
    ) -> None:
        self._job, self._progress, self.terms = job, progress, terms
        self._device, self.timeout = device, timeout
        self._topology: Topology | None = None  # the user's, as long as it describes all members
        self._door: Door | None = None
        self._contacts: Sequence[tuple[str, int]] = ()
        self._launchers: set[tuple[str, int]] = set()  # of all that have ever been members

    @classmethod
    def found(cls, comm: Backend, description: Description) -> Self | None:
        """That of a rank that was there at the start, or None if its job cannot change."""
        group = group_of(comm)
        if not (job := job_under(group.endpoint)):
            return None
        terms = Terms(comm.backend == "nccl", comm.device != "cpu", comm.size)
        membership = cls(job, group.endpoint.progress, terms, comm.device, group.timeout)
        membership._topology = group.engines.given_topology
        membership._take(group)
        membership._open_door(description)
        return membership

    @classmethod
    def join(
        cls,
        link: LauncherLink,
        description: Description,
        device: str | Device | None,
        timeout: float | None,
        heartbeat_timeout: float | None,
    ) -> tuple[Self, Any]:
        """That of a newcomer, with the job's position.

        If the group does not form, the newcomer leaves and knocks again. It must not vote then: the survivors
        may have decided on another view, and never having heard of it, they have not given up on it either.
        """
        chosen, heartbeat_timeout = device and require(device), heartbeat_seconds(heartbeat_timeout)
        for _ in range(_ADMISSIONS):
            admission = knock(link, locate().host_key, description, timeout)
            view, (*fields, position), witness, listeners = admission
            job, terms = listeners.start_job(view, witness, heartbeat_timeout), Terms(*fields)
            witness.release()
            chosen = chosen or (terms.has_gpus and choice.usable_gpu()) or CPU
            membership = cls(job, PROGRESS, terms, str(chosen), timeout)
            with ExitStack() as unless_formed:
                unless_formed.callback(membership.leave)
                make_current(chosen)
                if membership._form([job], view, job.open_transport()):
                    unless_formed.pop_all()
                    watch_exit(os.getpid()).rank = int(os.environ["RANK"])
                    membership._open_door(description)
                    return membership, position
        raise LaunchError(
            f"this process was admitted {_ADMISSIONS} times, and could not reach all the job's ranks"
        )

    # Changes

    def recover(self, position: Any, error: BaseException) -> Change:
        """Collective among the survivors, after a call has failed."""
        for group in self.groups():
            group.queue.errors.ignore()
            group.fail(error)  # the others may be waiting for this rank on any of them
        return self._change(position, format_error(error), [])

    def regroup(self, position: Any, admits: bool) -> Change:
        """Collective, when ranks have left or want to join."""
        return self._change(position, "", list(self._door.waiting) if admits and self._door else [])

    def _change(self, position: Any, error: str, newcomers: Sequence[Member]) -> Change:
        """Hold elections until a group forms."""
        group, outcomes = group_of(self.comm), list[Outcome]()
        self.timeout, among = group.timeout, network_of(group)
        with Succession(self._job, self._progress, self.timeout) as succession:
            while True:
                outcomes.append(outcome := succession.advance(among, (position, error), newcomers))
                positions, errors = zip(*outcome.values.values(), strict=True)
                if any(errors) and not outcome.lost:
                    raise PeerLostError(_NOBODY_LOST + max(errors))
                position, view = max(positions), outcome.view
                if self._door:
                    self._door.welcome(view, (*self.terms, position))
                self._topology = None if view.newcomers else part_of(self._topology, list(outcome.values))
                among, error, newcomers = succession.jobs[-1].open_transport(), "", ()
                if self._form(succession.jobs, view, among):
                    succession.report_dropped()
                    losses = "; then ".join(filter(None, (each.losses for each in outcomes)))
                    return Change(position, outcomes[0].lost, losses, view.newcomers)

    def _form(self, jobs: Sequence[Job], view: View, transport: TCPTransport) -> bool:
        """Whether the last job's group has formed. If so, all its ranks are done with the earlier jobs."""
        *earlier, job = jobs
        try:
            group = self._open_group(transport)
        except PeerLostError:
            return False
        except BackendUnavailableError:  # as when a newcomer has no GPU of its own
            if not view.newcomers or job.rank >= job.size - view.newcomers:
                raise
            return False
        for each in earlier:
            self._close_groups(each, "has gone on to another group")
            each.abandon()
        self._job = job
        self.take_launchers_place(jobs[0].launchers_place)
        self._take(group)
        return True

    def _open_group(self, transport: TCPTransport) -> RankGroup:
        open_group = partial(open_tcp_group, lambda: transport)
        if self.terms.has_nccl:
            return open_nccl_group(open_group, self._device, self._topology, self.timeout)
        return open_group(self._device, self._topology, self.timeout)

    def _take(self, group: RankGroup) -> None:
        kind = NCCLCommunicator if self.terms.has_nccl else TCPCommunicator
        self.comm = communicator_for(kind, group)
        if not hasattr(self, "following_comm"):
            self.following_comm = communicator_for(kind, group)
        follow(self.following_comm, group)
        self._launchers |= {card.launcher for card in self._job.directory.cards if card.launcher}

    def take_launchers_place(self, place: object) -> None:
        """From now on, `init` opens communicators of the present job."""
        self._job.launchers_place = place

    def groups(self, job: Job | None = None) -> list[RankGroup]:
        """All those of a job, by default the present one."""
        groups = [each for each in list(self._progress.communicators) if isinstance(each, RankGroup)]
        return [each for each in groups if (job or self._job).carries(each.endpoint)]

    def _close_groups(self, job: Job, reason: str) -> None:
        """Their background calls end first, so that none writes to a tensor later."""
        groups = self.groups(job)
        error = PeerLostError(f"the job's ranks have changed, and this rank {reason}")
        for group in groups:
            group.drop_background_calls(error)
        for group in groups:
            group.queue.worker.drain()
            group.close_after(error)

    # Newcomers

    def _open_door(self, description: Description) -> None:
        if self._job.witness.card.launcher:
            self._door = Door(self._job.own_ip, description)

    @property
    def contact(self) -> tuple[str, int] | None:
        """Where a newcomer may knock."""
        host = self._job.directory.addresses[self._job.rank].host
        return (host, self._door.port) if self._door else None

    @property
    def has_applicants(self) -> bool:
        return self._door is not None and bool(self._door.waiting)

    def report_joined(self) -> None:
        self._job.witness.report(Event.JOINED, id=self._job.witness.card.id)

    def report_contacts(self, contacts: Sequence[tuple[str, int]]) -> None:
        """Of the ranks that have one launcher, the first tells it."""
        launchers = [card.launcher for card in self._job.directory.cards]
        if launchers.index(launchers[self._job.rank]) == self._job.rank and contacts != self._contacts:
            self._contacts = contacts
            self._job.witness.report(Event.CONTACTS, addresses=contacts)

    def expects_newcomer(self) -> bool:
        for launcher in sorted(self._launchers):
            with suppress(OSError):
                if reactor.run(ask(Address(*launcher), Question.EXPECTS_NEWCOMER)):
                    return True
        return False

    # Ending

    def close_door(self) -> None:
        if self._door:
            self._door.close()

    def note_failure(self, has_failed: bool) -> None:
        """If this rank exits after a failure, the others must not go on, even if its exception was caught."""
        self._job.has_failed_here = has_failed

    def report_leaving(self) -> None:
        self._job.witness.report(Event.LEAVING)

    def leave(self) -> None:
        """Go for good, in such a way that the others know it at once, and do not take it for silence."""
        self.close_door()
        self._close_groups(self._job, "has left the job")
        job, clock = self._job, RunningClock(self._progress.clock)

        def is_heard() -> bool:
            with self._progress.lock:
                ours = [each for each in endpoints_of(self._progress) if job.carries(each)]
                return not any(each.point_to_point.owes(each.still_open) for each in ours)

        while not (is_heard() and job.network.is_drained()) and clock.read() < _GOODBYE_SECONDS:
            self._progress.poll()
            job.network.sleep(0.002)
        job.abandon()
