"""One NCCL communicator: enqueues work, and watches it until it ends.

NCCL has no deadlines, and the user may be blocked in `synchronize`. So a thread watches, and aborts
work that cannot end. It also ends the NCCL communicator, since destroying one waits for the peers.
"""

import threading
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import monotonic
from typing import Any

from cupy.cuda import nccl
from cupy.cuda.runtime import CUDARuntimeError

from collectives.comm._base.clock import RunningClock
from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, name_ranks
from collectives.comm._base.threads import start_thread
from collectives.comm._base.wakeup import Wakeup
from collectives.comm._cuda.buffer import GpuBuffer
from collectives.comm._cuda.streams import (
    DeviceStream,
    cuda_failure,
    current_index,
    has_passed,
    new_event,
    selected,
    settle_on,
)
from collectives.comm._runtime.control_plane import ControlPlane
from collectives.comm._runtime.waiting import poll_until

from . import order
from .joining import NCCL_ERRORS, describe_status

#: A method of CuPy's communicator, and its arguments but for the stream.
Call = tuple[Callable[..., None], tuple[int, ...]]

_WATCH_EVERY = 0.05
_GRACE = 1.0  # that sound work gets to end, once the communicator has failed for another reason
_DESTROY_TIMEOUT = 10.0
_UNDEFINED = ". The results of unfinished GPU calls are undefined"

#: For each GPU, the stream and event of the last NCCL work of any communicator.
_last: dict[int, tuple[DeviceStream, Any]] = {}


class Watchdog:
    """The rank's progress engine polls it like an endpoint, so a rank that exits waits for its GPU work.

    It is sound until it has an `_error`, and NCCL is then aborted for good. Its thread ends NCCL once the
    endpoint is closed and no work is pending. `_lock` guards NCCL's communicator and the pending work.
    """

    has_open_requests = False

    def __init__(self, comm: Any, index: int, control: ControlPlane) -> None:
        self.nccl = comm
        self._index, self._control = index, control
        self._endpoint = endpoint = control.endpoint
        self._lock = threading.Lock()
        self._events: list[Any] = []  # one behind each piece of pending work
        self._calls: list[str | None] = []  # and the names of their calls
        self._spare_events: list[Any] = []
        self._clock = RunningClock()
        self._stalled_since: float | None = None
        self._error: DistributedError | None = None
        self._reported = False
        self._exiting: int | None = None  # the thread that is ending the process
        self._ending_since: float | None = None
        self._wakeup = Wakeup()
        self._watcher = start_thread("nccl", self._watch)
        with endpoint.progress.lock:
            endpoint.progress.endpoints.append(self)

    def run(self, buffers: Sequence[GpuBuffer], calls: Sequence[Call]) -> None:
        """Enqueue the calls as one group, on the first buffer's stream and in order with the others'."""
        first, name = buffers[0], self._control.call
        method, arguments = calls[0] if len(calls) == 1 else (_as_group, (calls,))
        is_alone = all(buffer.device_stream is first.device_stream for buffer in buffers)
        with nullcontext() if is_alone else first.working(buffers):
            self.enqueue(name, first.device_stream, method, arguments)

    def enqueue(
        self,
        name: str | None,
        device_stream: DeviceStream,
        method: Callable[..., None],
        arguments: tuple[Any, ...],
    ) -> None:
        """One call of NCCL's, for the collective of that name. All its buffers are on that stream."""
        if current_index() != self._index:
            with selected(self._index):
                return self.enqueue(name, device_stream, method, arguments)
        if order.background:
            order.await_turn(self._control)
        with self._lock:
            try:
                if self._error is None:
                    last = _last.get(self._index)
                    if last and last[0].handle != device_stream.handle:
                        device_stream.stream.wait_event(last[1])
                    method(*arguments, device_stream.handle)
                    event = self._spare_events.pop() if self._spare_events else new_event()
                    event.record(device_stream.stream)
                    _last[self._index] = device_stream, event
                    self._events.append(event)
                    self._calls.append(name)
                    return
            except NCCL_ERRORS as error:  # the peers have enqueued their part, so there is no way back
                self._abort(self._sweep() or _refusal(device_stream, error))
            except CUDARuntimeError as error:
                self._abort(cuda_failure(error))
        self._endpoint.check(name or "message")

    def _sweep(self) -> DistributedError | None:
        """Forget the work that has ended, which is in order. Returns the error if the GPU runs no more."""
        events = self._events
        try:
            ended = bisect_left(events, True, key=lambda event: not has_passed(event))
            error = None
        except DistributedError as failure:
            ended, error = len(events), DistributedError(f"{self._oldest()}: {failure}{_UNDEFINED}")
        if ended:
            self._spare_events += events[:ended]
            del events[:ended], self._calls[:ended]
            self._stalled_since = None
        return error

    def _stalled_for(self) -> float:
        """How long the watcher has seen work pending, and none end."""
        now = self._clock.read()
        if self._events and self._stalled_since is None:
            self._stalled_since = now
        return 0 if self._stalled_since is None else now - self._stalled_since

    def _report_fault(self) -> None:
        """The endpoint's `check` calls this once NCCL has been aborted, and then raises."""
        assert self._error
        self._reported = True
        self._endpoint.fail(self._error)
        if self._endpoint.failure is None:  # it was closed first
            raise self._error

    def wait(self, call: str) -> None:
        """Wait for the work enqueued so far, and raise if some was lost without the user hearing of it."""

        def ended() -> bool:
            with self._lock:
                if fault := self._sweep():
                    self._abort(fault)
                return bool(self._error) or not self._events

        with selected(self._index):
            poll_until(self._endpoint.progress, ended)
        if self._error and not self._reported:
            self._endpoint.check(call)

    # The watcher's side

    def _watch(self) -> None:
        settle_on(self._index)
        endpoint = self._endpoint
        while not self._is_over():
            self._wakeup.wait(_WATCH_EVERY)
            # A thread that is inside NCCL cannot be aborted safely, so this waits for it.
            with self._lock:
                fault = None if self._error else self._find_fault()
                if fault:
                    self._abort(fault)
                stalled = self._stalled_for() >= _WATCH_EVERY
            if endpoint.transport.thread_safe and (fault or stalled):
                endpoint.progress.poll()  # tells the peers, or hears from them
            if fault:
                text = f"collectives: rank {endpoint.transport.rank} aborted NCCL. {fault}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        self._ending_since = monotonic()
        with self._lock:
            failed = self._error or self._someone_failed()
            if failed:
                self.nccl.abort()
        if not failed:
            self.nccl.destroy()

    def _is_over(self) -> bool:
        endpoint = self._endpoint
        if self._error or self._events or not endpoint.closed:
            return bool(self._error)
        return self._someone_failed() or len(endpoint.close_notices) == len(endpoint.peers)

    def _someone_failed(self) -> bool:
        return self._endpoint.failure is not None or bool(self._aborted_ranks())

    def _aborted_ranks(self) -> dict[int, str]:
        return {
            rank: notice.reason
            for rank, notice in self._endpoint.close_notices.copy().items()
            if notice.failed
        }

    def _find_fault(self) -> DistributedError | None:
        if fault := self._sweep():
            return fault
        try:
            self.nccl.check_async_error()
        except NCCL_ERRORS as error:
            kind = PeerLostError if getattr(error, "status", None) == 6 else DistributedError
            return kind(f"{self._oldest()}: NCCL failed: {describe_status(error)}")
        stalled, timeout = self._stalled_for(), self._endpoint.timeout
        if timeout is not None and stalled > timeout:
            return CollectiveTimeoutError(
                f"{self._oldest()}: the GPU did not finish it within {timeout:g} s, though every rank made "
                "the call. If the work ahead of it on some rank's stream is only slow, raise `timeout`"
            )
        if stalled > _GRACE and (aborted := self._aborted_ranks()):
            return PeerLostError(f"{self._oldest()}: {name_ranks([min(aborted)])} {aborted[min(aborted)]}")
        if stalled > _GRACE and self._endpoint.failure is not None:
            self._reported = True
            return DistributedError(f"{self._oldest()}: it had not ended when the communicator failed")
        return None

    def _oldest(self) -> str:
        return f"{self._calls[0] or 'a message'} on cuda:{self._index}" if self._calls else "at rest"

    def _abort(self, error: DistributedError) -> None:
        """Events end once NCCL is aborted, so the error is set first."""
        if self._events:
            error.args = (f"{error}{_UNDEFINED}",)
        self._error = self._error or error
        self._endpoint.report_fault = self._report_fault
        self.nccl.abort()

    # The progress engine's side

    def poll(self) -> bool:
        endpoint = self._endpoint
        if self._error:
            endpoint.fail(self._error)
            if self._exiting == threading.get_ident() and not self._reported:
                raise self._error  # a job whose results are undefined must not end well
        if endpoint.closed:
            since = self._ending_since
            if since is None:
                if self._is_over():
                    self._wakeup.set()
            elif self._error or not self._watcher.is_alive() or monotonic() - since > _DESTROY_TIMEOUT:
                endpoint.progress.endpoints.remove(self)
        return False

    def close(self, reason: str, exiting: bool = False) -> None:
        self._exiting = threading.get_ident() if exiting else None


def _as_group(calls: Sequence[Call], stream: int) -> None:
    nccl.groupStart()
    try:
        for method, arguments in calls:
            method(*arguments, stream)
    finally:
        nccl.groupEnd()


def _refusal(device_stream: DeviceStream, error: Exception) -> DistributedError:
    """NCCL does not say which error of CUDA it has met, so ask CUDA."""
    try:
        device_stream.has_passed(device_stream.mark())
    except DistributedError as failure:
        return failure
    return DistributedError(f"NCCL refused the call: {describe_status(error)}")
