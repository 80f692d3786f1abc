"""Choosing and starting a back end."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from collectives.comm import _launcher, _threads
from collectives.comm._backend import DEFAULT_TIMEOUT, Backend
from collectives.comm._errors import BackendUnavailableError, UsageError
from collectives.comm._mpi import MPICommunicator
from collectives.comm._process import refuse_in_child, refuse_torchrun

from ._compute_threads import cap_compute_threads

if TYPE_CHECKING:
    from collectives.comm._backend import TopologySource

_NAMES = ("nccl", "mpi", "noop")


def init(
    backend: str | Sequence[str] = "auto",
    *,
    device: object = None,
    topology: "TopologySource" = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Backend:
    """A new communicator of all the job's ranks.

    `backend` is "auto", one of "nccl", "mpi" and "noop", or several in order of preference. `topology`
    is a Topology or a file. `timeout` is the seconds that a call waits for other ranks.
    """
    names = _preferences(backend)
    if rank := _threads.current.rank:
        return _threads.ThreadCommunicator(rank, topology=topology, timeout=timeout)
    refuse_in_child("init")
    if backend == "auto":
        launcher = _launcher.detect()
        refuse_torchrun(launcher)
        names = ["mpi"] if launcher else ["noop"]
    reasons = []
    for name in names:
        try:
            if name == "noop":
                return _threads.NoOpCommunicator(topology=topology, timeout=timeout)
            if name == "nccl":
                raise BackendUnavailableError("this build has no NCCL back end")
            comm = MPICommunicator(topology=topology, timeout=timeout)
        except BackendUnavailableError as error:
            reasons.append(f"{name}: {error}")
            continue
        cap_compute_threads(comm._core_share)
        return comm
    raise BackendUnavailableError("init: no back end could start. " + "; ".join(reasons))


def _preferences(backend: object) -> list[str]:
    names: list[Any] = list(backend) if isinstance(backend, list | tuple) else [backend]
    if names != ["auto"] and (not names or any(name not in _NAMES for name in names)):
        raise UsageError(
            f'init: backend must be "auto", or one or more of {", ".join(_NAMES)}, not {backend!r}'
        )
    return names
