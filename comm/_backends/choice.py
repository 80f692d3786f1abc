"""One choice of back end for all ranks. They meet over MPI to make it, since NCCL needs MPI too."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from collectives.comm._backends.mpi.communicator import MPICommunicator, open_mpi_group
from collectives.comm._backends.nccl import startup
from collectives.comm._backends.nccl.communicator import NCCLCommunicator
from collectives.comm._backends.nccl.startup import Report
from collectives.comm._backends.threads import NoOpCommunicator, ThreadCommunicator, ThreadRank
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import (
    BackendUnavailableError,
    UsageError,
    named,
)
from collectives.comm._base.gather import all_gather_or_raise
from collectives.comm._group.agreement import Signature, agree_at_start
from collectives.comm._group.communicator import Backend, communicator_for
from collectives.comm._group.group import RankGroup
from collectives.comm._system.inventory import default_device, require

if TYPE_CHECKING:
    from collectives.comm._group.group import TopologySource


class Outcome(NamedTuple):
    comm: MPICommunicator | None
    passed_over: dict[str, str]  # each back end's reason
    gpus_passed_over: bool = False
    mpi_error: BackendUnavailableError | None = None  # set if MPI itself did not start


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
    startup.make_current(chosen or CPU)
    return communicator_for(ThreadCommunicator if rank else NoOpCommunicator, group)


def start(
    names: Sequence[str], device: object, topology: "TopologySource", timeout: float | None, bind: bool
) -> Outcome:
    """Collective: the first of "nccl" and "mpi" in `names` that every rank can run."""
    chosen, local_error = _try_device(device)
    try:
        group = open_mpi_group("init", None, str(chosen or CPU), topology, timeout)
    except BackendUnavailableError as error:
        reasons = {name: str(error) if name == "mpi" else f"it needs MPI: {error}" for name in names}
        return Outcome(None, reasons, mpi_error=error)

    with group.starting():
        report = startup.examine(chosen) if names[0] == "nccl" else Report(False)
        reports = _vote(group, {"the back end": ", ".join(names), "bind": bind}, report, local_error)
        outcome = _try_nccl(group, reports, topology, timeout) if names[0] == "nccl" else Outcome(None, {})
    if outcome.comm or "mpi" not in names:
        group.close()
        return outcome
    startup.make_current(chosen or CPU)
    return outcome._replace(comm=communicator_for(MPICommunicator, group))


def _vote(
    group: RankGroup, signature: Signature, report: Report, local_error: Exception | None
) -> list[Report]:
    def check_arguments() -> Signature:
        if isinstance(local_error, UsageError):
            raise local_error
        return signature

    def unavailable(ranks: str, problem: str) -> Exception:
        return BackendUnavailableError(f"init: on {ranks}: {problem}")

    agree_at_start(group.control, check_arguments)
    votes = all_gather_or_raise(group.control.all_gather, tuple(report), str(local_error or ""), unavailable)
    return [Report(*fields) for fields in votes]


def _try_nccl(
    group: RankGroup, reports: list[Report], topology: "TopologySource", timeout: float | None
) -> Outcome:
    reason = startup.judge(reports, group.ranks.infos)
    if not reason:
        try:
            device = reports[group.ranks.rank].device
            return Outcome(NCCLCommunicator(device=device, topology=topology, timeout=timeout), {})
        except BackendUnavailableError as error:
            reason = str(error)
    return Outcome(None, {"nccl": reason}, any(report.has_gpu for report in reports))
