"""Choosing and starting a back end."""

import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from collectives.comm._api.backends import choice, refuse_in_child, threads
from collectives.comm._api.base import (
    DEFAULT_HEARTBEAT_TIMEOUT,
    DEFAULT_TIMEOUT,
    BackendUnavailableError,
    UsageError,
    checked_timeout,
    named,
)
from collectives.comm._api.group import Backend, group_of
from collectives.comm._api.system import launchers, usable_cores

from ._compute_threads import cap_compute_threads

if TYPE_CHECKING:
    from collectives.comm._api.group import TopologySource
    from collectives.comm._api.seats import Seat

_NAMES = ("nccl", "mpi", "tcp", "noop")

#: For each communicator of a job that has GPUs but runs without NCCL, a sentence that says why.
without_nccl: WeakKeyDictionary[Backend, str] = WeakKeyDictionary()


def init(
    backend: str | Sequence[str] = "auto",
    *,
    device: object = None,
    topology: "TopologySource" = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    bind: bool = False,
    address: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    heartbeat_timeout: float | None = DEFAULT_HEARTBEAT_TIMEOUT,
) -> Backend:
    """A new communicator of all the job's ranks.

    `backend` is "auto", one of "nccl", "mpi", "tcp" and "noop", or several in order of preference. `device`
    is this rank's, such as "cpu" or "cuda:1". `topology` is a Topology or a file. `timeout` is the seconds
    that a call waits for other ranks. `bind` pins each rank to its own cores, near its device.

    The rest is for jobs without MPI. `address` is the "host:port" at which rank 0 waits for the others. It,
    `rank` and `size` are by default the launcher's. A rank that is silent for `heartbeat_timeout` seconds is
    lost.
    """
    names = _preferences(backend)
    if not isinstance(bind, bool):
        raise UsageError(f"init: bind must be True or False, not {bind!r}")
    try:
        if heartbeat_timeout is not DEFAULT_HEARTBEAT_TIMEOUT:
            heartbeat_timeout = checked_timeout(heartbeat_timeout, "heartbeat_timeout")
    except UsageError as error:
        raise named("init", error) from None
    if thread_rank := threads.current.rank:
        return choice.start_on_threads(thread_rank, device, topology, timeout)

    def find_seat() -> "Seat":
        from ._seats import find_seat

        return find_seat(address, rank, size)

    is_placed = (address, rank, size) != (None, None, None)
    if is_placed and not {"auto", "nccl", "tcp"} & set(names):
        raise UsageError(f'init: address, rank and size are for the "tcp" back end, not for {backend!r}')
    if names[0] != "noop" and not is_placed:
        refuse_in_child("init")
    launcher = launchers.detect()
    has_mpi = not is_placed and (launcher is None or launcher.starts_mpi)
    if names == ["auto"]:
        names = _automatic(launcher) if has_mpi else ["nccl", "tcp"]
        if names == ["noop"]:
            launchers.warn_if_not_alone()
            device = choice.usable_gpu() if device is None else device
    if is_placed:
        names = [name for name in names if name != "mpi"]
    request = choice.Request(device, topology, timeout, heartbeat_timeout, bind, find_seat)
    return start(names, "mpi" if has_mpi else "tcp", request)


def _automatic(launcher: launchers.Launcher | None) -> list[str]:
    """The back ends to try for a process that is alone, or that an MPI launcher has started."""
    if launcher is None:
        return ["noop"]
    names = ["nccl", *launcher.networks]
    if launcher.size is None and not launcher.started_several:
        names.append("noop")  # a job of one rank needs no MPI, and this may be one
    return names


def start(names: list[str], default_network: str, request: choice.Request) -> Backend:
    """The first of `names` that can start. NCCL meets over `default_network`, unless one is among them."""
    if "noop" in names:
        names = names[: names.index("noop") + 1]
    comm: Backend | None = None
    outcome = choice.Outcome(None, {})
    if wanted := [name for name in names if name != "noop"]:
        networks = [name for name in wanted if name != "nccl"] or [default_network]
        outcome = choice.start(wanted, networks, request)
        comm = outcome.comm
    reasons = "; ".join(f"{name}: {reason}" for name, reason in outcome.passed_over.items())
    if comm is None and "noop" not in names:
        raise BackendUnavailableError(f"init: no back end could start. {reasons}") from outcome.network_error
    launcher, is_in_job = launchers.detect(), comm is not None
    apart = not is_in_job and launcher is not None and launcher.started_several
    if comm is None:
        if wanted and not apart:
            launchers.warn_if_not_alone()
        device = choice.usable_gpu() if request.device is None and names[0] == "nccl" else request.device
        comm = choice.start_on_threads(None, device, request.topology, request.timeout)
    group = group_of(comm)
    with group.starting():
        if reasons:
            lacks_mpi = is_in_job and "mpi" in outcome.passed_over and bool(launcher and launcher.starts_mpi)
            _explain(comm, reasons, outcome.gpus_passed_over, apart, lacks_mpi)
        unbound_cores = len(usable_cores())
        if request.bind:
            from ._binding import bind_near_device

            bind_near_device(comm)
        if is_in_job:
            cap_compute_threads(group.ranks.core_share, unbound_cores)
    return comm


def _preferences(backend: object) -> list[str]:
    names: list[Any] = list(backend) if isinstance(backend, list | tuple) else [backend]
    if names != ["auto"] and (not names or any(name not in _NAMES for name in names)):
        raise UsageError(
            f'init: backend must be "auto", or one or more of {", ".join(_NAMES)}, not {backend!r}'
        )
    return list(dict.fromkeys(names))


def _explain(comm: Backend, reasons: str, gpus_passed_over: bool, apart: bool, lacks_mpi: bool) -> None:
    text = f"using the {comm.backend} back end on {comm.device}. Passed over {reasons}"
    if logging := sys.modules.get("logging"):  # if not, nobody is listening
        logging.getLogger("collectives").info(text)
    if apart:
        warnings.warn(f"collectives: each process is rank 0 of 1, {text}", RuntimeWarning, stacklevel=4)
    elif gpus_passed_over:
        cost = "" if comm.device == "cpu" else "their data goes through host memory, which NCCL would avoid: "
        without_nccl[comm] = f"there are GPUs, but {cost}the job is {text}"
        if comm.rank == 0:
            warnings.warn(f"collectives: {without_nccl[comm]}", RuntimeWarning, stacklevel=4)
    elif lacks_mpi and comm.rank == 0:
        warnings.warn(
            f'collectives: {text}. If that is meant, call init("tcp")', RuntimeWarning, stacklevel=4
        )
