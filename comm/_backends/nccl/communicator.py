"""The NCCL back end: GPU buffers go through NCCL, and everything else as on the MPI back end."""

import pickle
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from collectives import topology as planning
from collectives.comm._backends.mpi.communicator import MPICommunicator
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.device import Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError, name_ranks
from collectives.comm._engines.interface import Engine
from collectives.comm._engines.planned import PlannedEngine
from collectives.comm._group.communicator import DEFAULT_TIMEOUT
from collectives.comm._group.misuse import buffers_only
from collectives.comm._system import nvml
from collectives.comm._system.inventory import require
from collectives.comm.protocol import Accept, Envelope, Meanwhile, Timeout, Transfers

from . import order, startup

if TYPE_CHECKING:
    from mpi4py import MPI

    from collectives.comm._group.communicator import TopologySource

    from .watchdog import Watchdog


class NCCLCommunicator(MPICommunicator):
    """The ranks of an mpi4py communicator, each on a GPU of its own: by default, its local rank's."""

    backend = "nccl"
    _watchdog: "Watchdog | None" = None

    def __init__(
        self,
        mpi_comm: "MPI.Intracomm | None" = None,
        *,
        device: str | Device | None = None,
        topology: "TopologySource" = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        try:
            self._report = startup.examine(None if device is None else require(device))
        except (UsageError, BackendUnavailableError) as error:  # the other ranks must hear of it
            self._report = startup.Report(False, str(error).rstrip("."))
        startup.make_current(Device(self._report.device))
        self._start(mpi_comm, topology, timeout, self._report.device)

    def _connect(self, parent: Self | None) -> None:
        super()._connect(parent)
        self._links: dict[tuple[int, int], str] = parent._links if parent else self._survey()

        from .messages import GpuMessages

        calls = self._queue
        calls.device = self.device
        calls.submit = partial(order.submit_in_order, self._control, calls.submit)  # type: ignore[method-assign]
        self._gpu_messages = GpuMessages(self._endpoint, calls.counters)
        self._gpu_engines: dict[str | None, Engine] = {}

    def _survey(self) -> dict[tuple[int, int], str]:
        """Collective: check every rank's GPU, and learn the links between them, by the ranks' ids."""
        reports = self._share(self._report)
        if reason := startup.judge(reports, self._rank_infos):
            raise BackendUnavailableError(reason)
        links = {}
        if self.local_rank == 0:
            ids = [self._rank_infos[rank].id for rank in self._neighbours]
            with suppress(BackendUnavailableError, UsageError):  # without NVML, links count as PCIe
                rows = nvml.links([reports[rank].pci_id for rank in self._neighbours])
                links = {(a, b): rows[i][j].label for i, a in enumerate(ids) for j, b in enumerate(ids)}
        return {pair: label for found in self._share(links) for pair, label in found.items()}

    def _share(self, value: object) -> list[Any]:
        return [pickle.loads(blob) for blob in self._control.all_gather(pickle.dumps(value))]

    def _open_host(self) -> None:
        """Starting NCCL takes time and GPU memory, so `host` does it only when it first needs it."""
        self._start_nccl()
        super()._open_host()

    def _start_nccl(self) -> "Watchdog":
        """Collective. It cannot be interrupted, so it comes only after an agreement round."""
        if self._watchdog:
            return self._watchdog
        import cupy
        from cupy.cuda import nccl

        from collectives.comm._cuda.streams import selected

        from .watchdog import NCCL_ERRORS, Watchdog, describe_status

        def together(action: Any) -> tuple[Any, list[Any]]:
            result, problem = None, ""
            try:
                result = action()
            except (*NCCL_ERRORS, cupy.cuda.runtime.CUDARuntimeError) as error:
                problem = describe_status(error)
            shared = self._share((problem, result if isinstance(result, bytes) else None))
            if failed := [rank for rank, (text, _) in enumerate(shared) if text]:
                if isinstance(result, nccl.NcclCommunicator):
                    result.abort()
                error_text = f"NCCL did not start on {name_ranks(failed)}: {shared[failed[0]][0]}"
                raise BackendUnavailableError(error_text)
            return result, [value for _, value in shared]

        def join() -> Any:
            with selected(index):
                return nccl.NcclCommunicator(self.size, unique_id, self.rank)

        index = Device(self.device).index or 0
        order.await_turn(self._control)
        unique_id = together(lambda: None if self.rank else nccl.get_unique_id())[1][0]
        watchdog = Watchdog(together(join)[0], index, self._control, self._threads_allowed)
        self._watchdog = self._gpu_messages.watchdog = watchdog
        return watchdog

    def _detect_topology(self) -> "planning.Topology":
        labels = {}
        for ranks in self._hosts:
            first, ids = self._rank_infos[ranks[0]], [self._rank_infos[rank].id for rank in ranks]
            if (first.id, first.id) in self._links:
                labels[first.host] = [[self._links[a, b] for b in ids] for a in ids]
        places = [planning.Place(info.host, info.numa, info.device) for info in self._rank_infos]
        return planning.Topology.from_places(places, gpu_links=labels)

    def _engine(self, algorithm: str | None, buffer: Buffer) -> Engine:
        if type(buffer) is Buffer:
            return super()._engine(algorithm, buffer)
        if algorithm not in self._gpu_engines:
            self._gpu_engines[algorithm] = self._make_gpu_engine(algorithm)
        return self._gpu_engines[algorithm]

    def _make_gpu_engine(self, algorithm: str | None) -> Engine:
        from .engine import NCCLEngine, transfer

        watchdog, counters = self._start_nccl(), self._queue.counters
        plan = None if algorithm == "native" else algorithm
        planned = PlannedEngine(self.topology, plan, self.rank, partial(transfer, watchdog), counters, "nccl")
        return NCCLEngine(
            watchdog, self.rank, self.size, algorithm, counters, planned, self._make_engine(plan)
        )

    @buffers_only
    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        from .engine import transfer

        on_gpu = any(buffer.device != "cpu" for _, buffer in (*sends, *recvs))
        if self._watchdog is None and any(self._share(on_gpu)):  # a rank with nothing to move cannot tell
            self._start_nccl()
        if not on_gpu:
            return super().exchange(sends, recvs)
        self._queue.counters.took("nccl", "all_to_all")
        self._control.step(transfer, self._start_nccl(), sends, recvs)

    @buffers_only
    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile = None) -> None:
        self._gpu_messages.send(header, data, dest, tag, meanwhile)

    @buffers_only
    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: Timeout = ...) -> Envelope:
        return self._gpu_messages.recv(
            source, tag, accept, self._endpoint.timeout if timeout is ... else timeout
        )

    def sync(self) -> None:
        """Wait for this rank's background collectives and its NCCL work, and raise if any was aborted."""
        super().sync()
        if self._watchdog:
            self._watchdog.wait("sync")

    def close(self) -> None:
        """Finish background work and NCCL work, and leave. It raises if some of that was aborted."""
        try:
            if not self._endpoint.in_child:
                self.sync()
                self.host.sync()
        finally:
            super().close()

    def _leave(self, reason: str) -> None:
        super()._leave(reason)
        self._gpu_engines.clear()
