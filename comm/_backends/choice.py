"""One choice of back end for all ranks. They meet over MPI to make it, since NCCL needs MPI too."""

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from collectives.comm._backends.mpi.communicator import MPICommunicator
from collectives.comm._backends.nccl import startup
from collectives.comm._backends.nccl.startup import Report
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import BackendUnavailableError, DistributedError, UsageError, name_ranks
from collectives.comm._group.communicator import Backend
from collectives.comm._group.work_queue import WorkItem, named
from collectives.comm._system.inventory import default_device, require

if TYPE_CHECKING:
    from collectives.comm._group.communicator import TopologySource


class Outcome(NamedTuple):
    comm: MPICommunicator | None
    passed_over: dict[str, str]  # each back end's reason
    gpus_passed_over: bool = False


def usable_gpu() -> Device | None:
    return default_device() if startup.has_gpu() else None


def _checked(device: Any) -> Device | None:
    if device is None:
        return None
    return require(str(device) if type(device).__module__ == "torch" else device)


def seat_alone(comm: Backend, device: object) -> Backend:
    """Give a device to a communicator whose ranks are all in this process."""
    try:
        with comm._starting():
            chosen = _checked(device)
    except DistributedError as error:
        raise named("init", error) from None
    if chosen and chosen != CPU:
        startup.make_current(chosen)
        for each in (comm, comm.host):
            each.device = str(chosen)
            each._rank_infos = [info._replace(device=str(chosen)) for info in each._rank_infos]
    return comm


def start(
    names: Sequence[str], device: object, topology: "TopologySource", timeout: float | None, bind: bool
) -> Outcome:
    """Collective: the first of "nccl" and "mpi" in `names` that every rank can run."""
    chosen, local_error = None, None
    try:
        chosen = _checked(device)
    except (UsageError, BackendUnavailableError) as error:  # the other ranks must hear of it
        local_error = error
    comm = MPICommunicator.__new__(MPICommunicator)
    try:
        comm._start(None, topology, timeout, str(chosen or CPU))
    except BackendUnavailableError as error:
        return Outcome(
            None, {name: str(error) if name == "mpi" else f"it needs MPI: {error}" for name in names}
        )

    with comm._starting():
        report = startup.examine(chosen) if names[0] == "nccl" else Report(False)
        reports = _vote(comm, {"the back end": ", ".join(names), "bind": bind}, report, local_error)
        outcome = _try_nccl(comm, reports, topology, timeout) if names[0] == "nccl" else Outcome(None, {})
    if outcome.comm or "mpi" not in names:
        comm.close()
        return outcome
    startup.make_current(chosen or CPU)
    return outcome._replace(comm=comm)


def _vote(
    comm: Backend, signature: dict[str, Any], report: Report, local_error: Exception | None
) -> list[Report]:
    def prepare() -> WorkItem:
        if isinstance(local_error, UsageError):
            raise local_error
        piggyback = pickle.dumps((report, str(local_error or "")))
        return WorkItem(
            signature, lambda piggybacks: [pickle.loads(piggyback) for piggyback in piggybacks], piggyback
        )

    votes = comm._queue.run("init", prepare)
    comm._control.calls_made = 0
    comm._queue.counters.forget("init")
    if lacking := [rank for rank, (_, text) in enumerate(votes) if text]:
        raise BackendUnavailableError(f"init: on {name_ranks(lacking)}: {votes[lacking[0]][1]}")
    return [report for report, _ in votes]


def _try_nccl(
    comm: Backend, reports: list[Report], topology: "TopologySource", timeout: float | None
) -> Outcome:
    reason = startup.judge(reports, comm._rank_infos)
    if not reason:
        from collectives.comm._backends.nccl.communicator import NCCLCommunicator

        try:
            device = reports[comm.rank].device
            return Outcome(NCCLCommunicator(device=device, topology=topology, timeout=timeout), {})
        except BackendUnavailableError as error:
            reason = str(error)
    return Outcome(None, {"nccl": reason}, any(report.has_gpu for report in reports))
