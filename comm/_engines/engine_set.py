"""A communicator's engines, and the choice among them for each call."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

import numpy as np

from collectives import topology as planning
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Counters
from collectives.comm._base.extension import core
from collectives.comm._base.future import Future
from collectives.comm._base.gather import all_gather_or_raise
from collectives.comm._base.pool import POOL, Bytes
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.messages import Messages
from collectives.comm._system.rank_info import RankTable
from collectives.comm._transport.interface import Transport
from collectives.comm.protocol import Transfers

from .interface import Engine
from .link_speed import LinkSpeed
from .planned import PlannedEngine
from .shared_memory import (
    SegmentEngine,
    SharingError,
    join_segments,
    map_as_bytes,
    map_blocks,
    warn_of_fallback,
)

if TYPE_CHECKING:
    from collectives.comm._core import Segment
    from collectives.topology import Topology


#: Makes the engine of algorithm="native" for host buffers: the collectives of the library under a transport.
NativeEngine = Callable[[Transport, Counters], Engine]

#: By their ids, where the other ranks of this process find them.
_HOST_BLOCKS: WeakValueDictionary[int, Bytes] = WeakValueDictionary()


class Context(NamedTuple):
    """What a communicator gives its engines."""

    ranks: RankTable
    control: ControlPlane
    counters: Counters
    topology: "Topology | None"  # the one that the user gave


class MakeEngines(Protocol):
    def __call__(self, context: Context, *, native: NativeEngine | None = None) -> "EngineSet": ...


class EngineSet:
    """Runs every bulk collective as a planned schedule over the transport. Subclasses add faster ways.

    Making one is collective. `parent` is the set of the communicator that this one was split from. It has
    no lock: the work queue lets one thread at a time make a collective call.
    """

    device: str | None = None  # whose buffers it takes besides the host's
    segment: "Segment | None" = None  # set if all the ranks share one
    sharing_error: SharingError | None = None
    allows_fast_path = False

    def __init__(
        self, context: Context, parent: Self | None = None, native: NativeEngine | None = None
    ) -> None:
        self.ranks, self._control, self._counters, self.given_topology = context
        self._native: NativeEngine | None = parent._native if parent else native
        self.transport = self._control.endpoint.transport
        self._engines: dict[str | None, Engine] = {}
        self._speed = LinkSpeed(self._control.all_gather) if len(self.ranks.hosts) > 1 else None
        self.messages = Messages(self._control.endpoint)
        self.inline_path = self.transport.name  # what `stats` calls the agreement round's path

    def for_child(self, context: Context) -> Self:
        return type(self)(context, self)

    @property
    def topology(self) -> "Topology":
        return self.given_topology or self._detected_topology

    @cached_property
    def _detected_topology(self) -> "Topology":
        return planning.Topology.from_places(
            planning.Place(info.host, info.numa) for info in self.ranks.infos
        )

    def choose(self, algorithm: str | None, buffer: Buffer) -> Engine:
        if algorithm not in self._engines:
            self._engines[algorithm] = self._make_engine(algorithm)
        return self._engines[algorithm]

    def _make_engine(self, algorithm: str | None) -> Engine:
        if algorithm == "native":
            if self._native:
                return self._native(self.transport, self._counters)
            algorithm = None
        # On one host the default is the direct exchange, which combines in rank order.
        direct = algorithm is None and len(self.ranks.hosts) == 1
        topology = planning.Topology.cluster(1, self.ranks.size) if direct else self.topology
        path = self.inline_path if direct else self.transport.name
        return PlannedEngine(
            topology, algorithm, self.ranks.rank, self._control.transfer, self._counters, path, self._speed
        )

    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        self._counters.took(self.transport.name, "all_to_all")
        self._control.step(self._control.transfer, sends, recvs)

    def shared_bytes(self, nbytes: int) -> Bytes | None:
        """Collective: zeroed memory that all ranks can reduce in place, if there is any."""
        return None

    def host_bytes(self, nbytes: int) -> Bytes:
        """Collective: zeroed memory that is the same for all ranks of a host, or else SharingError on all.

        Here the ranks of a host are in one process.
        """
        leader, block, problem = self.ranks.neighbours[0], None, ""
        if self.ranks.rank == leader:
            try:
                block = np.zeros(nbytes, np.uint8)
                _HOST_BLOCKS[id(block)] = block
            except MemoryError:
                problem = "there is not enough memory"
        ids = all_gather_or_raise(self._control.all_gather, id(block), problem, SharingError)
        block = _HOST_BLOCKS.get(ids[leader])  # gone only if the leader has failed, which the next step tells
        self._control.all_gather(b"")  # the leader keeps it until all have it
        assert block is not None
        return block

    def submit(self, submit: Callable[..., Future[Any]], work: Callable[[], Any]) -> Future[Any]:
        """Hand background work to the communicator's thread, by `submit(work)`."""
        return submit(work)

    def start(self) -> None:
        """Collective: start now what would otherwise start on first use."""

    def sync(self) -> None:
        """Wait for work that outlasts its call, and raise if some was lost."""

    def close(self) -> None:
        self._engines.clear()


class SharedMemoryEngineSet(EngineSet):
    """For ranks that are processes. Those of one host meet in a shared-memory segment, if they can."""

    allows_fast_path = True

    def __init__(
        self, context: Context, parent: Self | None = None, native: NativeEngine | None = None
    ) -> None:
        super().__init__(context, parent, native)
        ranks, segment = self.ranks, None
        self.sharing_error = parent.sharing_error if parent else None
        if len(ranks.hosts) < ranks.size and not self.sharing_error:
            try:
                segment = join_segments(self._control, ranks)
            except SharingError as error:
                self.sharing_error = error.with_traceback(None)
                if ranks.rank == 0:
                    warn_of_fallback(error, self.transport)
        if len(ranks.hosts) == 1 < ranks.size:
            self.segment, self.inline_path = segment, "shared_memory" if segment else "fallback"

    def _make_engine(self, algorithm: str | None) -> Engine:
        if self.segment and algorithm in (None, "all_to_all"):
            return SegmentEngine(self.segment, self._counters)
        return super()._make_engine(algorithm)

    def shared_bytes(self, nbytes: int) -> Bytes | None:
        if not self.segment:
            return None
        try:
            mappings = map_blocks(self._control.all_gather, [nbytes], range(self.ranks.size), core.Mapping)
        except SharingError as error:
            if self.ranks.rank == 0:
                warn_of_fallback(error, self.transport)
            return None
        memory: Bytes = np.frombuffer(self.segment.region(tuple(mappings)), np.uint8)
        POOL.account(memory, nbytes, "shared")
        return memory

    def host_bytes(self, nbytes: int) -> Bytes:
        ranks = self.ranks
        if len(ranks.hosts) == ranks.size:
            return super().host_bytes(nbytes)
        leader = ranks.neighbours[0]
        sizes = [nbytes] if ranks.rank == leader else []
        return map_blocks(self._control.all_gather, sizes, [leader], map_as_bytes)[0]
