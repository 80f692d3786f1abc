"""One choice of back end for all ranks. They meet over MPI or TCP to make it, since NCCL needs that too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from collectives.comm._backends.mpi.communicator import MPICommunicator, open_mpi_group
from collectives.comm._backends.nccl import startup
from collectives.comm._backends.nccl.communicator import NCCLCommunicator, OpenGroup, open_nccl_group
from collectives.comm._backends.nccl.startup import Report
from collectives.comm._backends.threads import NoOpCommunicator, ThreadCommunicator, ThreadRank
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import (
    BackendUnavailableError,
    LaunchError,
    UsageError,
    named,
)
from collectives.comm._base.gather import all_gather_or_raise
from collectives.comm._engines.engine_set import SharedMemoryEngineSet
from collectives.comm._group.agreement import Signature, agree_at_start
from collectives.comm._group.communicator import Backend, communicator_for
from collectives.comm._group.group import RankGroup
from collectives.comm._system.inventory import default_device, make_current, require, settle_local_rank

if TYPE_CHECKING:
    from collectives.comm._bootstrap.seat import Seat
    from collectives.comm._group.group import TopologySource


class Outcome(NamedTuple):
    comm: Backend | None
    passed_over: dict[str, str]  # each back end's reason
    gpus_passed_over: bool = False
    network_error: BackendUnavailableError | None = None  # set if the ranks could not even meet


def usable_gpu() -> Device | None:
    return default_device() if startup.has_gpu() else None


def _try_device(device: Any) -> tuple[Device | None, Exception | None]:
    """The device, or the error. That is raised only once the other ranks can hear of it."""
    if device is None:
        return None, None
    try:
        return require(str(device) if type(device).__module__ == "torch" else device), None
    except (UsageError, BackendUnavailableError) as error:
        return None, error


def start_on_threads(
    rank: ThreadRank | None, device: object, topology: "TopologySource", timeout: float | None
) -> Backend:
    """A communicator whose ranks are all in this process: those of `rank`'s job, or else this one alone."""
    chosen, local_error = _try_device(device)
    group = (rank or ThreadRank.job(1)[0]).open_group(str(chosen or CPU), topology, timeout)
    if local_error:
        with group.starting():
            raise named("init", local_error)
    make_current(chosen or CPU)
    return communicator_for(ThreadCommunicator if rank else NoOpCommunicator, group)


class Request(NamedTuple):
    """`init`'s arguments. `find_seat` says where this process meets the others without MPI, or raises."""

    device: object
    topology: "TopologySource"
    timeout: float | None
    heartbeat_timeout: float | None
    bind: bool
    find_seat: "Callable[[], Seat]"


def start(names: Sequence[str], networks: Sequence[str], request: Request) -> Outcome:
    """Collective: the first of "nccl", "mpi" and "tcp" in `names` that every rank can run. The ranks meet
    over the first of `networks` that starts.

    Only once they have met do they know their devices. So that first group is kept only if it has them right.
    """
    chosen, local_error = _try_device(request.device)
    passed_over: dict[str, str] = {}
    for network in networks:
        try:
            kind, open_group = _NETWORKS[network](request)
            group = open_group(str(chosen or CPU), request.topology, request.timeout, SharedMemoryEngineSet)
            break
        except (BackendUnavailableError, LaunchError) as error:
            if network != networks[-1]:
                passed_over[network] = str(error)
            elif isinstance(error, LaunchError):
                for name, reason in passed_over.items():
                    error.add_note(f"Before that, {name} was passed over: {reason}")
                raise
            else:
                needs = f"it needs {network.upper()}: {error}"
                reasons = {name: str(error) if name == network else needs for name in names}
                return Outcome(None, reasons | passed_over, network_error=error)

    tries_nccl = next(name for name in names if name not in passed_over) == "nccl"
    with group.starting():
        _agree(group, {"the back end": ", ".join(names), "bind": request.bind}, local_error)
        settle_local_rank(group.control.all_gather, group.ranks)
        reports = _gather_reports(group, request.device, tries_nccl)
        outcome = _try_nccl(open_group, group, reports, request) if tries_nccl else Outcome(None, {})
        outcome.passed_over.update(passed_over)
        kept = None
        if not outcome.comm and network in names:
            kept = _on_own_device(open_group, group, reports, request)
    if kept is not group:
        group.close()
    return outcome._replace(comm=communicator_for(kind, kept)) if kept else outcome


def _over_mpi(request: Request) -> tuple[type[Backend], OpenGroup]:
    return MPICommunicator, partial(open_mpi_group, "init", None)


def _over_tcp(request: Request) -> tuple[type[Backend], OpenGroup]:
    from collectives.comm._backends.tcp.communicator import TCPCommunicator, join, open_tcp_group

    job = join(request.find_seat(), request.timeout, request.heartbeat_timeout)
    return TCPCommunicator, partial(open_tcp_group, job.open_transport)


_NETWORKS = {"mpi": _over_mpi, "tcp": _over_tcp}


def _agree(group: RankGroup, signature: Signature, local_error: Exception | None) -> None:
    def check_arguments() -> Signature:
        if isinstance(local_error, UsageError):
            raise local_error
        return signature

    agree_at_start(group.control, check_arguments)


def _gather_reports(group: RankGroup, device: object, tries_nccl: bool) -> list[Report]:
    def unavailable(ranks: str, problem: str) -> Exception:
        return BackendUnavailableError(f"init: on {ranks}: {problem}")

    chosen, local_error = _try_device(device)
    report = startup.examine(chosen) if tries_nccl else Report(False, device=str(chosen or CPU))
    votes = all_gather_or_raise(group.control.all_gather, tuple(report), str(local_error or ""), unavailable)
    return [Report(*fields) for fields in votes]


def _on_own_device(
    open_group: OpenGroup, group: RankGroup, reports: list[Report], request: Request
) -> RankGroup:
    """Collective: the group for a job without NCCL. A rank that gave no device has a GPU only if all do."""
    asked, devices = [info.device for info in group.ranks.infos], [report.device for report in reports]
    if "cpu" in devices:
        devices = ["cpu" if first == "cpu" else device for first, device in zip(asked, devices, strict=True)]
    device = devices[group.ranks.rank]
    make_current(Device(device))
    if devices == asked:
        return group
    return open_group(device, request.topology, request.timeout, SharedMemoryEngineSet)


def _try_nccl(open_group: OpenGroup, group: RankGroup, reports: list[Report], request: Request) -> Outcome:
    reason = startup.judge(reports, group.ranks.infos)
    if not reason:
        try:
            device = reports[group.ranks.rank].device
            on_gpus = open_nccl_group(open_group, device, request.topology, request.timeout)
            return Outcome(communicator_for(NCCLCommunicator, on_gpus), {})
        except BackendUnavailableError as error:
            reason = str(error)
    return Outcome(None, {"nccl": reason}, any(report.has_gpu for report in reports))
