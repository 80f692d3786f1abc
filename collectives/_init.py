"""Choosing and starting a back end."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from collectives.comm._api.backends import MPICommunicator, choice, no_mpi_job, refuse_in_child, threads
from collectives.comm._api.base import DEFAULT_TIMEOUT, BackendUnavailableError, UsageError
from collectives.comm._api.group import Backend, group_of
from collectives.comm._api.system import launchers, usable_cores

from ._compute_threads import cap_compute_threads

if TYPE_CHECKING:
    from collectives.comm._api.group import TopologySource

_NAMES = ("nccl", "mpi", "noop")

#: For each communicator that `init` could not put on the job's GPUs, a sentence that says why.
unused_gpus: WeakKeyDictionary[Backend, str] = WeakKeyDictionary()


def init(
    backend: str | Sequence[str] = "auto",
    *,
    device: object = None,
    topology: "TopologySource" = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    bind: bool = False,
) -> Backend:
    """A new communicator of all the job's ranks.

    `backend` is "auto", one of "nccl", "mpi" and "noop", or several in order of preference. `device` is
    this rank's, such as "cpu" or "cuda:1". `topology` is a Topology or a file. `timeout` is the seconds
    that a call waits for other ranks. `bind` pins each rank to its own cores, near its device.
    """
    names = _preferences(backend)
    if not isinstance(bind, bool):
        raise UsageError(f"init: bind must be True or False, not {bind!r}")
    if rank := threads.current.rank:
        return choice.start_on_threads(rank, device, topology, timeout)
    wants_a_job = names[0] != "noop"
    if wants_a_job:
        refuse_in_child("init")
    launcher = launchers.detect()
    if names == ["auto"]:
        if launcher and not launcher.starts_mpi:
            raise no_mpi_job(launcher)
        names = ["nccl", "mpi"] if launcher else ["noop"]
        if launcher and launcher.size is None and not launcher.started_several:
            names.append("noop")  # a job of one rank needs no MPI, and this may be one
        if not launcher and device is None:
            device = choice.usable_gpu()
    if "noop" in names:
        names = names[: names.index("noop") + 1]

    comm: Backend | None = None
    outcome = choice.Outcome(None, {})
    if wanted := [name for name in names if name != "noop"]:
        outcome = choice.start(wanted, device, topology, timeout, bind)
        comm = outcome.comm
    reasons = "; ".join(f"{name}: {reason}" for name, reason in outcome.passed_over.items())
    if comm is None and "noop" not in names:
        raise BackendUnavailableError(f"init: no back end could start. {reasons}") from outcome.mpi_error
    apart = comm is None and launcher is not None and launcher.started_several
    if comm is None:
        if wants_a_job and not apart:
            launchers.warn_if_not_alone()
        comm = choice.start_on_threads(None, device, topology, timeout)
    group = group_of(comm)
    with group.starting():
        if reasons:
            _explain(comm, reasons, outcome.gpus_passed_over, apart)
        unbound_cores = len(usable_cores())
        if bind:
            from ._binding import bind_near_device

            bind_near_device(comm)
        if isinstance(comm, MPICommunicator):
            cap_compute_threads(group.ranks.core_share, unbound_cores)
    return comm


def _preferences(backend: object) -> list[str]:
    names: list[Any] = list(backend) if isinstance(backend, list | tuple) else [backend]
    if names != ["auto"] and (not names or any(name not in _NAMES for name in names)):
        raise UsageError(
            f'init: backend must be "auto", or one or more of {", ".join(_NAMES)}, not {backend!r}'
        )
    return list(dict.fromkeys(names))


def _explain(comm: Backend, reasons: str, gpus_passed_over: bool, apart: bool) -> None:
    import logging

    text = f"using the {comm.backend} back end on {comm.device}. Passed over {reasons}"
    logging.getLogger("collectives").info(text)
    if apart:
        warnings.warn(f"collectives: each process is rank 0 of 1, {text}", RuntimeWarning, stacklevel=3)
    elif gpus_passed_over:
        unused_gpus[comm] = f"there are GPUs, but the job is {text}"
        if comm.rank == 0:
            warnings.warn(f"collectives: {unused_gpus[comm]}", RuntimeWarning, stacklevel=3)
