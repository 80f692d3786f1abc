"""The NCCL back end's engines: NCCL's for GPU buffers, and those of any other processes for the rest."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

from collectives import topology as planning
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.device import Device
from collectives.comm._base.future import Future
from collectives.comm._base.gather import all_gather_values
from collectives.comm._engines.engine_set import Context, NativeEngine, SharedMemoryEngineSet
from collectives.comm._engines.interface import Engine
from collectives.comm._engines.planned import PlannedEngine
from collectives.comm.protocol import Transfers

from . import order
from .engine import NCCLEngine, transfer
from .joining import join
from .messages import GpuMessages
from .startup import Links
from .watchdog import Watchdog


class NCCLEngineSet(SharedMemoryEngineSet):
    """Starting NCCL takes time and GPU memory, so a `host` communicator does it only on first use."""

    messages: GpuMessages

    def __init__(
        self, context: Context, parent: Self | None, links: Links, native: NativeEngine | None = None
    ) -> None:
        super().__init__(context, parent, native)
        self._links, self.device = links, self.ranks.me.device
        self._watchdog: Watchdog | None = None
        self._gpu_engines: dict[str | None, Engine] = {}
        self.messages = GpuMessages(self._control.endpoint, self._counters)

    def for_child(self, context: Context) -> Self:
        return type(self)(context, self, self._links)

    def start(self) -> None:
        self._started()

    def _started(self) -> Watchdog:
        """Collective."""
        if not self._watchdog:
            index = Device(self.ranks.me.device).index or 0
            order.await_turn(self._control)
            comm = join(self._control, self.ranks.size, index)
            self._watchdog = self.messages.watchdog = Watchdog(comm, index, self._control)
        return self._watchdog

    @cached_property
    def _detected_topology(self) -> planning.Topology:
        infos, labels = self.ranks.infos, {}
        for ranks in self.ranks.hosts:
            first, ids = infos[ranks[0]], [infos[rank].id for rank in ranks]
            if (first.id, first.id) in self._links:
                labels[first.host] = [[self._links[a, b] for b in ids] for a in ids]
        places = [planning.Place(info.host, info.numa, info.device) for info in infos]
        return planning.Topology.from_places(places, gpu_links=labels)

    def choose(self, algorithm: str | None, buffer: Buffer) -> Engine:
        if type(buffer) is Buffer:
            return super().choose(algorithm, buffer)
        if algorithm not in self._gpu_engines:
            self._gpu_engines[algorithm] = self._make_gpu_engine(algorithm)
        return self._gpu_engines[algorithm]

    def _make_gpu_engine(self, algorithm: str | None) -> Engine:
        watchdog, counters, rank = self._started(), self._counters, self.ranks.rank
        plan = None if algorithm == "native" else algorithm
        planned = PlannedEngine(self.topology, plan, rank, partial(transfer, watchdog), counters, "nccl")
        return NCCLEngine(
            watchdog, rank, self.ranks.size, algorithm, counters, planned, self._make_engine(plan)
        )

    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        on_gpu = any(buffer.device != "cpu" for _, buffer in (*sends, *recvs))
        # A rank with nothing to move cannot tell by itself that NCCL is needed.
        if not self._watchdog and any(all_gather_values(self._control.all_gather, on_gpu)):
            self._started()
        if not on_gpu:
            return super().exchange(sends, recvs)
        self._counters.took("nccl", "all_to_all")
        self._control.step(transfer, self._started(), sends, recvs)

    def submit(self, submit: Callable[..., Future[Any]], work: Callable[[], Any]) -> Future[Any]:
        return order.submit_in_order(self._control, submit, work)

    def sync(self) -> None:
        if self._watchdog:
            self._watchdog.wait("sync")

    def close(self) -> None:
        super().close()
        self._gpu_engines.clear()
        self.messages.close()
