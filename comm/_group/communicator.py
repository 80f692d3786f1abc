"""Everything that the built-in communicators have in common. A back end adds a transport to it."""

import marshal
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from collectives import topology as planning
from collectives.comm._base.arguments import checked_int, checked_timeout
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import ReduceOp
from collectives.comm._base.errors import UsageError
from collectives.comm._base.pool import Bytes
from collectives.comm._engines.interface import Engine
from collectives.comm._engines.planned import PlannedEngine
from collectives.comm._runtime import messages
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.endpoint import Endpoint, could_not_start
from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm._system.rank_info import RankInfo, by_host
from collectives.comm._transport.interface import Transport
from collectives.comm.protocol import Accept, Envelope, Meanwhile, Timeout, Transfers
from collectives.topology._quoting import quote

from .misuse import buffers_only
from .work_queue import WorkItem, WorkQueue

if TYPE_CHECKING:
    from collectives.comm._core import Segment
    from collectives.topology import Topology

    TopologySource = Topology | str | os.PathLike[str] | None

DEFAULT_TIMEOUT = 1800.0
_INLINE_BYTES = 1 << 15  # in all ranks' piggybacks together


class Backend:
    """A `Communicator`, with the attributes that users read."""

    backend: str
    _transport_path: str
    _fast_path: "Segment | Callable[[bytes, bytes], object] | None" = None  # the C core looks here
    _threads_allowed = True

    def _open(
        self,
        transport: Transport,
        progress: ProgressEngine,
        rank_infos: Sequence[RankInfo],
        timeout: float | None,
    ) -> None:
        self.rank, self.size = transport.rank, transport.size
        self._rank_infos = rank_infos
        self._hosts = by_host(rank_infos)
        self._neighbours = next(ranks for ranks in self._hosts if self.rank in ranks)
        self.local_rank, self.local_size = self._neighbours.index(self.rank), len(self._neighbours)
        self.device = rank_infos[self.rank].device
        self._engines: dict[str | None, Engine] = {}
        self._topology: Topology | None = None  # one that the user gave
        self._host: Any = None
        self._endpoint = Endpoint(transport, progress, [info.id for info in rank_infos], timeout)
        with self._starting():
            self._control = ControlPlane(self._endpoint)
            self._queue = WorkQueue(self._control, self._threads_allowed)
        self._queue.inline_bytes = _INLINE_BYTES // self.size
        self._queue.inline_path = self._queue.message_path = self._transport_path
        progress.communicators.add(self)
        weakref.finalize(self, progress.orphans.append, self._endpoint).atexit = False

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Guards a part of the set-up. If it fails here, the other ranks are told why and stop waiting."""
        try:
            yield
        except BaseException as error:
            for comm in (self, self.host):
                comm._endpoint.close(could_not_start(error))
            raise

    def _connect(self, parent: Self | None) -> None:
        """Collective: set up whatever else the back end needs, once all ranks are known to be here."""

    def _settle(self, topology: "TopologySource", timeout: object) -> None:
        """The end of a constructor: agree on its arguments, and connect."""

        def prepare() -> WorkItem:
            checked_timeout(timeout)
            if given := _load(topology, self.size):
                self._use_topology(given)
            digest = self._topology.fingerprint[:12] if self._topology else "detected"
            return WorkItem({"the topology": digest}, lambda piggybacks: None)

        with self._starting():
            self._queue.run("init", prepare)
            self._connect(None)
        self._open_host()
        self._control.calls_made = 0
        self._queue.counters.calls.clear()
        self._queue.counters.bytes.clear()

    def _use_topology(self, topology: "Topology") -> None:
        self._topology = topology
        self._control.fit_pieces(topology)

    def _open_host(self) -> None:
        with self._starting():
            self._control.all_gather(b"")  # a split cannot be interrupted, so learn that no rank has failed
            self._host = self._spawn(self._neighbours)

    def _spawn(self, ranks: Sequence[int]) -> Self | None:
        """Collective: the communicator of `ranks`, or None for no ranks."""
        transport = self._control.step(self._endpoint.transport.split, ranks)
        return None if transport is None else self._adopt(transport, ranks, self._endpoint.timeout)

    def _adopt(self, transport: Transport, ranks: Sequence[int], timeout: float | None) -> Self:
        """Collective among `ranks`: their communicator, on a transport of their own."""
        child = type(self).__new__(type(self))
        child._threads_allowed = self._threads_allowed
        child._open(transport, self._endpoint.progress, [self._rank_infos[rank] for rank in ranks], timeout)
        with child._starting():
            child._queue.counters.descend_from(self._queue.counters)
            if self._topology:
                with suppress(UsageError):  # they are linked only through other ranks; the network will route
                    child._use_topology(self._topology.subset(ranks))
            child._connect(self)
        return child

    @property
    def host(self) -> Self:
        """The communicator of this host's ranks. It closes with this one."""
        host: Self = self._host or self
        return host

    @property
    def topology(self) -> "Topology":
        return self._topology or self._detected

    @cached_property
    def _detected(self) -> "Topology":
        return self._detect_topology()

    def _detect_topology(self) -> "Topology":
        return planning.Topology.from_places(planning.Place(m.host, m.numa) for m in self._rank_infos)

    def _engine(self, algorithm: str | None, buffer: Buffer) -> Engine:
        if algorithm not in self._engines:
            self._engines[algorithm] = self._make_engine(algorithm)
        return self._engines[algorithm]

    def _make_engine(self, algorithm: str | None) -> Engine:
        if algorithm == "native":
            algorithm = None
        # On one host the default is the direct exchange, which combines in rank order.
        direct = algorithm is None and len(self._hosts) == 1
        topology = planning.Topology.cluster(1, self.size) if direct else self.topology
        path = self._queue.inline_path if direct else self._transport_path
        return PlannedEngine(
            topology, algorithm, self.rank, self._control.transfer, self._queue.counters, path
        )

    def _shared_bytes(self, nbytes: int) -> Bytes | None:
        """Collective: zeroed memory that all ranks can reduce in place, if the back end has any."""
        return None

    @buffers_only
    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp, algorithm: str | None = None) -> None:
        self._control.step(self._engine(algorithm, source).all_reduce, source, target, op)

    @buffers_only
    def broadcast(self, buffer: Buffer, root: int, algorithm: str | None = None) -> None:
        self._control.step(self._engine(algorithm, buffer).broadcast, buffer, root)

    @buffers_only
    def reduce_scatter(
        self,
        source: Buffer,
        target: Buffer,
        counts: Sequence[int],
        op: ReduceOp,
        algorithm: str | None = None,
    ) -> None:
        self._control.step(self._engine(algorithm, source).reduce_scatter, source, target, counts, op)

    @buffers_only
    def all_gather(
        self, source: Buffer, target: Buffer, counts: Sequence[int], algorithm: str | None = None
    ) -> None:
        self._control.step(self._engine(algorithm, source).all_gather, source, target, counts)

    @buffers_only
    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        self._queue.counters.took(self._transport_path, "all_to_all")
        self._control.step(self._control.transfer, sends, recvs)

    @buffers_only
    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile = None) -> None:
        messages.send(self._endpoint, header, data, dest, tag, meanwhile)

    @buffers_only
    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: Timeout = ...) -> Envelope:
        endpoint = self._endpoint
        return messages.recv(endpoint, source, tag, accept, endpoint.timeout if timeout is ... else timeout)

    def barrier(self, timeout: Timeout = ...) -> None:
        control, usual = self._control, self._control.timeout
        control.timeout = usual if timeout is ... else timeout
        try:
            control.all_gather(b"")
        finally:
            control.timeout = usual

    def sync(self) -> None:
        """Wait for this rank's background collectives."""
        self._queue.drain()

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Collective: a communicator for each color, ordered by key and then by rank. None opts out."""

        def prepare() -> WorkItem:
            is_flag = isinstance(color, bool | np.bool_)
            mine = None if color is None else checked_int("color", int(color) if is_flag else color)

            def run(piggybacks: list[bytes]) -> Self | None:
                choices = [(*marshal.loads(piggyback), rank) for rank, piggyback in enumerate(piggybacks)]
                chosen = sorted(choice for choice in choices if mine is not None and choice[0] == mine)
                child = self._spawn([rank for _, _, rank in chosen])
                if child:
                    child._open_host()
                return child

            return WorkItem({}, run, marshal.dumps((mine, checked_int("key", key))))

        child: Self | None = self._queue.run("split", prepare)
        return child

    def stats(self, *, gather: bool = False) -> dict[str, Any]:
        """This rank's calls, bytes, failures and paths on this communicator, and the process's pool.

        With `gather` it is collective, and "ranks" lists the same for every rank, with memory and load.
        """
        from .stats import stats

        return stats(self, gather)

    def close(self) -> None:
        """Finish background work and leave. It waits for no peer, and MPI stays as it is."""
        if not self._endpoint.in_child:
            self._queue.drain()
            self._leave("has closed the communicator")

    def _leave(self, reason: str) -> None:
        self._queue.stop()
        self._endpoint.close(reason)
        self._engines.clear()
        if self._host:
            self._host._queue.drain()
            self._host._leave(reason)

    def _drop_background_calls(self, error: BaseException) -> None:
        """End the calls that are still queued, which may wait for ever, by failing the communicator."""
        if not self._queue.idle:
            self._endpoint.fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif not self._endpoint.in_child:
            for comm in (self, self.host):
                comm._drop_background_calls(error)
            self._leave(f"has closed the communicator after {type(error).__name__}: {error}")

    def __reduce__(self) -> Any:
        raise UsageError(
            "a communicator cannot be pickled or copied: it belongs to one rank. "
            "Give a worker process or a checkpoint `comm.rank` and `comm.size` instead"
        )

    def __repr__(self) -> str:
        state = " (failed)" if self._endpoint.failure else " (closed)" if self._endpoint.closed else ""
        return f"<{type(self).__name__}: rank {self.rank} of {self.size} on {self.device}{state}>"


def initial_timeout(timeout: object) -> float | None:
    """The deadline to start with. A bad one is refused later, in a way that reaches the other ranks."""
    try:
        return checked_timeout(timeout)
    except UsageError:
        return DEFAULT_TIMEOUT


def _load(source: "TopologySource", size: int) -> "Topology | None":
    if source is None:
        return None
    if not isinstance(source, planning.Topology | str | os.PathLike):
        raise UsageError(f"topology must be a Topology or the path of a file, not {quote(source)}")
    topology = source if isinstance(source, planning.Topology) else planning.Topology.load(source)
    topology.require_size(size)
    return topology
