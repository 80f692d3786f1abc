"""Starting one NCCL communicator, and the words for NCCL's errors.

NCCL's constructor blocks until it has succeeded on every rank, and cannot be interrupted. So a thread calls
it, while the ranks keep telling each other how theirs is doing.
"""

from functools import partial
from typing import Any

from cupy.cuda import nccl, runtime

from collectives.comm._base.clock import RunningClock
from collectives.comm._base.errors import BackendUnavailableError
from collectives.comm._base.future import Future, wait_for_any
from collectives.comm._base.gather import all_gather_or_raise
from collectives.comm._base.threads import start_thread
from collectives.comm._cuda.streams import settle_on
from collectives.comm._runtime.control_plane import ControlPlane

from .startup import slurm_hint

# CuPy raises KeyError for the statuses that are newer than its table.
NCCL_ERRORS = (nccl.NcclError, KeyError)

_ASK_EVERY = 0.05
_LEAST_TIMEOUT = 60.0  # a sound start can take many seconds


def describe_status(error: BaseException) -> str:
    text = f"NCCL status {error}" if isinstance(error, KeyError) else str(error)
    return " ".join(filter(None, [f"{text}.", slurm_hint(), "Set NCCL_DEBUG=WARN for NCCL's own account"]))


def join(control: ControlPlane, size: int, index: int) -> Any:
    """Collective: CuPy's communicator on that GPU, or else BackendUnavailableError on all ranks."""
    unique_id, problem = None, ""
    try:
        unique_id = None if control.rank else nccl.get_unique_id()
    except (*NCCL_ERRORS, runtime.CUDARuntimeError) as error:
        problem = describe_status(error)
    unique_id = all_gather_or_raise(control.all_gather, unique_id, problem, _did_not_start)[0]
    starting = Future(partial(_construct, size, unique_id, control.rank, index))
    start_thread("nccl-start", starting.run)
    try:
        _wait_for_all(control, starting)
    except BaseException:
        starting.add_done_callback(_abort)  # it may never be done
        raise
    return starting.result()


def _construct(size: int, unique_id: bytes, rank: int, index: int) -> Any:
    settle_on(index)
    return nccl.NcclCommunicator(size, unique_id, rank)


def _wait_for_all(control: ControlPlane, starting: Future[Any]) -> None:
    clock, timeout = RunningClock(), control.endpoint.timeout
    timeout = None if timeout is None else max(timeout, _LEAST_TIMEOUT)
    while True:
        is_done, problem = wait_for_any([starting], _ASK_EVERY), ""
        if is_done and (error := starting.exception()):
            problem = describe_status(error)
        elif not is_done and timeout is not None and clock.read() > timeout:
            problem = describe_status(TimeoutError(f"its constructor did not return within {timeout:g} s"))
        if all(all_gather_or_raise(control.all_gather, is_done, problem, _did_not_start)):
            return


def _abort(starting: Future[Any]) -> None:
    if not starting.exception():
        starting.result().abort()


def _did_not_start(ranks: str, problem: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"NCCL did not start on {ranks}: {problem}")
