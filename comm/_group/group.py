"""The one concrete communicator. Every built-in back end is this class, built from different parts."""

import marshal
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from collectives import topology as planning
from collectives.comm._base.arguments import checked_int, checked_timeout, initial_timeout, timeout_to_meet
from collectives.comm._base.counters import Counters
from collectives.comm._base.errors import UsageError, could_not_start
from collectives.comm._base.extension import HAVE_CORE, core
from collectives.comm._base.gather import all_gather_values
from collectives.comm._bootstrap.interface import Bootstrap, KnownRanks
from collectives.comm._engines.engine_set import Context, EngineSet
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.endpoint import CloseNotice, Endpoint, endpoints_of
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._system.rank_info import RankInfo, RankTable, numa_node, usable_cores
from collectives.comm._transport.interface import Transport
from collectives.topology._quoting import quote

from .agreement import Signature, agree_at_start
from .guard import Attempt
from .subgroup import meet
from .work_queue import WorkItem, WorkQueue

if TYPE_CHECKING:
    from collectives.comm._core import FastPath
    from collectives.topology import Topology

TopologySource: TypeAlias = "Topology | str | os.PathLike[str] | None"

_CLOSED = "has closed the communicator"


class RankGroup:
    """One rank's view of a communicator. Making one is collective, and takes three parts:

    - `bootstrap` says who the ranks are.
    - `transport` carries bytes between them. The group owns it from here on.
    - `make_engines` gives the engines for its bulk collectives.

    It is open, failed or closed, as its `endpoint` is. It has no lock of its own: the progress engine's
    guards messages and that state, and the queue's guard lets one thread at a time make a collective call.

    `find_absent` gives the close notices of members that broke off before they could begin to make it.

    Nothing that it owns refers back to it, so it is closed as soon as the user drops it.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        transport: Transport,
        make_engines: Callable[[Context], EngineSet],
        progress: ProgressEngine,
        *,
        device: str,
        topology: TopologySource,
        timeout: float | None,
        made_by: str = "init",
        parent: "RankGroup | None" = None,
        is_host: bool = False,
        find_absent: Callable[[], dict[int, CloseNotice]] = dict,
    ) -> None:
        self.endpoint = Endpoint(transport, progress, bootstrap.ids, initial_timeout(timeout))
        self.host: RankGroup | None = None  # the group of this host's ranks; that one has none
        self._made_by = made_by
        with self.starting():
            self.control, counters = ControlPlane(self.endpoint), Counters()
            self.control.timeout = timeout_to_meet(timeout)  # the ranks wait for each other to call `init`
            self.endpoint.find_absent = find_absent
            infos = bootstrap.introduce(transport.rank, device, self.control.all_gather)
            self.control.timeout = ...
            if parent:
                counters.descend_from(parent.queue.counters)
            ranks = RankTable(transport.rank, infos, parent.ranks.core_share if parent else None)
            given = self._given_topology(topology, timeout, agreed=parent is not None)
            self.engines = make_engines(Context(ranks, self.control, counters, given))
            self.queue: WorkQueue = WorkQueue(self.control, counters, self.engines)
            self._start_fast_path()
            if not is_host:
                self.engines.start()
                # A split cannot be interrupted. This round also shows that no rank has failed.
                self.control.agree_on_pieces()
                self.host = self._split_off(ranks.neighbours, made_by, is_host=True)
        self.endpoint.find_absent = dict
        progress.communicators.add(self)
        weakref.finalize(self, progress.deferred.append, partial(_close_orphan, self.endpoint)).atexit = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Guards a part of the set-up. If it fails here, the other ranks are told why and stop waiting."""
        self.endpoint.starting_in = self._made_by
        try:
            yield
        except BaseException as error:
            for group in self._family():
                group.endpoint.close(could_not_start(error), started=False)
            raise
        self.endpoint.starting_in = None

    def _given_topology(self, source: TopologySource, timeout: object, agreed: bool) -> "Topology | None":
        topology = source if isinstance(source, planning.Topology) else None

        def check_arguments() -> Signature:
            nonlocal topology
            checked_timeout(timeout)
            topology = _load(source, self.endpoint.transport.size)
            return {"the topology": topology.fingerprint[:12] if topology else "detected"}

        if not agreed:
            agree_at_start(self.control, check_arguments)
        if topology:
            self.control.fit_pieces(topology)
        return topology

    def _family(self) -> "list[RankGroup]":
        return [self, self.host] if self.host else [self]

    # What it is

    @property
    def ranks(self) -> RankTable:
        return self.engines.ranks

    @property
    def is_open(self) -> bool:
        return not (self.endpoint.closed or self.endpoint.failure)

    @property
    def timeout(self) -> float | None:
        return self.endpoint.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self.queue.messages.post_deferred()  # they keep the deadline of the time when they were called
        self.endpoint.timeout = seconds

    @property
    def fast_path(self) -> "FastPath | None":
        return self.endpoint.fast_path

    def _start_fast_path(self) -> None:
        is_on = HAVE_CORE and self.engines.allows_fast_path and os.environ.get("COLLECTIVES_FAST_PATH") != "0"
        if is_on and self.ranks.size <= core.MOST_INPUTS:
            from .fast_path import make_fast_path  # it needs the C core

            self.endpoint.fast_path = make_fast_path(self.control, self.engines, self.queue)
            self.queue.share_with(self.endpoint.fast_path)

    def fast_paths_of_rank(self) -> "list[FastPath]":
        """Those of all this rank's communicators."""
        return [each.fast_path for each in endpoints_of(self.endpoint.progress) if each.fast_path]

    def share_core(self, shares: bool) -> None:
        """Say whether another thread is computing on this rank's core, so that waits leave it more time."""
        self.endpoint.transport.shares_core = shares

    def note_new_cores(self) -> None:
        """Collective, at start-up: the ranks have moved to other cores."""
        cores = usable_cores()
        me = self.ranks.me._replace(cores=cores, numa=numa_node(cores))
        infos = [RankInfo(*fields) for fields in all_gather_values(self.control.all_gather, tuple(me))]
        ranks = self.engines.ranks = RankTable(self.ranks.rank, infos)
        if self.host:
            neighbours = [infos[rank] for rank in ranks.neighbours]
            self.host.engines.ranks = RankTable(self.host.ranks.rank, neighbours, ranks.core_share)

    # Making others

    def split(self, color: Any, key: Any) -> "RankGroup | None":
        def prepare() -> WorkItem:
            is_flag = isinstance(color, bool | np.bool_)
            mine = None if color is None else checked_int("color", int(color) if is_flag else color)

            def run(piggybacks: list[bytes]) -> RankGroup | None:
                choices = [(*marshal.loads(piggyback), rank) for rank, piggyback in enumerate(piggybacks)]
                chosen = sorted(choice for choice in choices if mine is not None and choice[0] == mine)
                return self._split_off([rank for _, _, rank in chosen], "split")

            return WorkItem({}, run, marshal.dumps((mine, checked_int("key", key))))

        child: RankGroup | None = self.queue.run("split", prepare)
        return child

    def subgroup(self, members: Sequence[int], timeout: float | None) -> "RankGroup":
        """The group of `members`, in that order. They all call this, and the other ranks need not."""

        def make(attempt: Attempt) -> RankGroup:
            self.queue.drain()
            meet(self.engines.messages, list(members))
            return self.child(self.endpoint.transport.subgroup(members), members, timeout, "new_group")

        return self.queue.guard.run("new_group", True, make)

    def _split_off(self, members: Sequence[int], made_by: str, is_host: bool = False) -> "RankGroup | None":
        """Collective: the group of `members`, or None for no members."""
        transport = self.control.step(self.endpoint.transport.split, members)
        absent = partial(self.endpoint.missed_last_step, members)
        return self.child(transport, members, self.timeout, made_by, is_host, absent) if transport else None

    def child(
        self,
        transport: Transport,
        members: Sequence[int],
        timeout: float | None,
        made_by: str,
        is_host: bool = False,
        find_absent: Callable[[], dict[int, CloseNotice]] = dict,
    ) -> "RankGroup":
        """Collective among `members`: their group, on a transport that they have made for it."""
        return RankGroup(
            KnownRanks([self.ranks.infos[rank] for rank in members]),
            transport,
            self.engines.for_child,
            self.endpoint.progress,
            device=self.ranks.me.device,
            topology=part_of(self.engines.given_topology, members),
            timeout=timeout,
            made_by=made_by,
            parent=self,
            is_host=is_host,
            find_absent=find_absent,
        )

    # Ending

    def check(self, call: str) -> None:
        """Raise unless it can be used."""
        self.endpoint.check(call)

    def fail(self, error: BaseException) -> None:
        self.endpoint.fail(error)

    def sync(self) -> None:
        """Wait for all background calls, and raise the oldest error that nobody has taken."""

        def wait(attempt: Attempt) -> None:
            attempt.has_effect = False
            self.queue.worker.drain()
            self.queue.messages.wait_for_all()
            self._finish_gpu_work()
            self.queue.errors.raise_oldest()

        if not self.endpoint.in_child:
            self.queue.guard.run("sync", True, wait)

    def finish_background_calls(self) -> None:
        """As `sync`, but it does not wait for receives whose messages have not come."""
        for group in self._family():
            group.queue.worker.drain()
            group.queue.messages.wait_for_begun()
        for group in self._family():
            group._finish_gpu_work()
            group.queue.errors.raise_oldest()

    def _finish_gpu_work(self) -> None:
        self.engines.sync()
        if not self.endpoint.failure:  # otherwise it may never end
            self.queue.wait_for_gpu_work()
            self.queue.join_gpu_work()

    def drop_background_calls(self, error: BaseException) -> None:
        """End the calls that are still running, which may wait for ever, by failing the communicator.
        `error` is the cause, so theirs are of no interest."""
        for group in self._family():
            group.queue.errors.ignore()
            if group._has_background_calls():
                group.fail(error)

    def close(self) -> None:
        if self._may_close_now():
            try:
                self.finish_background_calls()
            except BaseException as error:
                self.close_after(error)
                raise
            self._leave(_CLOSED)

    def close_after(self, error: BaseException) -> None:
        """Close without waiting for anything."""
        if self._may_close_now():
            self.drop_background_calls(error)
            self._leave(f"{_CLOSED} after {type(error).__name__}: {error}")

    def _may_close_now(self) -> bool:
        """If a signal handler or a destructor has interrupted a call, closing is deferred until that ends."""
        if self.endpoint.in_child:
            return False
        if not any(group.queue.guard.is_reentered for group in self._family()):
            return True
        self.endpoint.progress.deferred.append(self._close_if_quiet)
        for group in self._family():
            if group.fast_path:
                group.fast_path.holds += 1  # the next call then passes the guard, which closes
        return False

    def _has_background_calls(self) -> bool:
        return not self.queue.worker.idle or self.endpoint.point_to_point.is_moving

    def _close_if_quiet(self) -> bool:
        for group in self._family():
            is_running = group.fast_path and group.fast_path.running
            if group.queue.guard.attempts or group._has_background_calls() or is_running:
                return False
        self._leave(_CLOSED)
        return True

    def _leave(self, reason: str) -> None:
        for group in self._family():
            group.queue.worker.stop()
            group.endpoint.close(reason)
            group.queue.messages.forget_all()
            group.engines.close()


def part_of(topology: "Topology | None", members: Sequence[int]) -> "Topology | None":
    with suppress(UsageError):  # they are linked only through other ranks; the network will route
        return topology.subset(members) if topology else None
    return None


def _close_orphan(endpoint: Endpoint) -> bool:
    if endpoint.point_to_point.is_moving:
        return False
    endpoint.close("dropped the communicator")
    return True


def _load(source: TopologySource, size: int) -> "Topology | None":
    if source is None:
        return None
    if not isinstance(source, planning.Topology | str | os.PathLike):
        raise UsageError(f"topology must be a Topology or the path of a file, not {quote(source)}")
    topology = source if isinstance(source, planning.Topology) else planning.Topology.load(source)
    topology.require_size(size)
    return topology
