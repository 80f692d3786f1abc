"""One NCCL communicator: enqueues work, keeps its buffers alive, and watches it until it ends.

NCCL has no deadlines, and the user may be blocked in `synchronize`. So a thread watches, and aborts
work that cannot end. It also ends the NCCL communicator, since destroying one waits for the peers.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Any

import cupy
from cupy.cuda import nccl

from collectives.comm._base.clock import RunningClock
from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, PeerLostError, name_ranks
from collectives.comm._base.threads import start_thread
from collectives.comm._base.wakeup import Wakeup
from collectives.comm._cuda.buffer import GpuBuffer
from collectives.comm._cuda.streams import DeviceStream, current_index, new_event, selected, wait_until
from collectives.comm._runtime.control_plane import ControlPlane

from . import order

#: A method of CuPy's communicator, and its arguments but for the stream.
Call = tuple[Callable[..., None], tuple[int, ...]]

# CuPy raises KeyError for the statuses that are newer than its table.
NCCL_ERRORS = (nccl.NcclError, KeyError)

_WATCH_EVERY = 0.05
_GRACE = 1.0  # that sound work gets to end, once the communicator has failed for another reason
_DESTROY_TIMEOUT = 10.0
_SWEEP_BYTES = 4 << 20  # enqueueing this much lets go of finished work, without waiting for the watcher
_LEAST_BYTES = _SWEEP_BYTES // 256  # what the smallest call counts as

#: For each GPU, the stream and event of the last NCCL work of any communicator.
_last: dict[int, tuple[DeviceStream, Any]] = {}


def describe_status(error: Exception) -> str:
    text = f"NCCL status {error}" if isinstance(error, KeyError) else str(error)
    return f"{text}. Set NCCL_DEBUG=WARN for NCCL's own account"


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
        self._pending: deque[tuple[Any, str | None, object]] = deque()  # event, call, buffers
        self._spare_events: list[Any] = []
        self._unswept = 0
        self._clock = RunningClock()
        self._progressed = 0.0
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
        if current_index() != self._index:
            with selected(self._index):
                return self.run(buffers, calls)
        if order.background:
            order.await_turn(self._control)
        first = buffers[0]
        device_stream = first.device_stream
        stream, handle = device_stream.stream, device_stream.handle
        others = (
            {b.device_stream.handle: b.device_stream for b in buffers if b.device_stream is not device_stream}
            if len(buffers) > 1
            else None
        )
        if others:
            for other in others.values():
                device_stream.follow(other)
        with self._lock:
            if self._error is None:
                last = _last.get(self._index)
                if last and last[0].handle != handle:
                    stream.wait_event(last[1])
                self._enqueue(calls, handle)
            if self._error is None:
                event = self._spare_events.pop() if self._spare_events else new_event()
                event.record(stream)
                _last[self._index] = device_stream, event
                if not self._pending:
                    self._progressed = self._clock.read()
                self._pending.append((event, self._control.call, buffers))
                self._unswept += first.count * first.dtype.itemsize + _LEAST_BYTES
                if self._unswept > _SWEEP_BYTES:
                    self._sweep()
        if self._error:
            self._endpoint.check(self._control.call or "message")
        if others:
            for other in others.values():
                other.follow(device_stream)

    def _enqueue(self, calls: Sequence[Call], stream: int) -> None:
        try:
            if len(calls) == 1:
                return calls[0][0](*calls[0][1], stream)
            nccl.groupStart()
            try:
                for method, arguments in calls:
                    method(*arguments, stream)
            finally:
                nccl.groupEnd()
        except NCCL_ERRORS as error:  # the peers have enqueued their part, so there is no way back
            self._abort(DistributedError(f"NCCL refused the call: {describe_status(error)}"))

    def _sweep(self) -> None:
        pending, self._unswept = self._pending, 0
        try:
            while pending and pending[0][0].done:
                self._spare_events.append(pending.popleft()[0])
                self._progressed = self._clock.read()
        except cupy.cuda.runtime.CUDARuntimeError as error:  # from anyone's kernel; the GPU runs no more
            self._abort(DistributedError(f"{self._oldest()}: CUDA failed: {error}"))
            pending.clear()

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
                self._sweep()
                return bool(self._error) or not self._pending

        with selected(self._index):
            wait_until(ended)
        if self._error and not self._reported:
            self._endpoint.check(call)

    # The watcher's side

    def _watch(self) -> None:
        cupy.cuda.Device(self._index).use()
        endpoint = self._endpoint
        while not self._is_over():
            self._wakeup.wait(_WATCH_EVERY)
            # A thread that is inside NCCL cannot be aborted safely, so this waits for it.
            with self._lock:
                fault = None if self._error else self._find_fault()
                if fault:
                    self._abort(fault)
                stalled = self._pending and self._clock.read() - self._progressed > _WATCH_EVERY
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
        while self._pending:  # aborted work may still be queued behind something else
            sleep(_WATCH_EVERY)
            with self._lock:
                self._sweep()

    def _is_over(self) -> bool:
        endpoint = self._endpoint
        if self._error or self._pending or not endpoint.closed:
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
        try:
            self.nccl.check_async_error()
        except NCCL_ERRORS as error:
            kind = PeerLostError if getattr(error, "status", None) == 6 else DistributedError
            return kind(f"{self._oldest()}: NCCL failed: {describe_status(error)}")
        self._sweep()
        if not self._pending:
            return None
        stalled, timeout = self._clock.read() - self._progressed, self._endpoint.timeout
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
        return f"{self._pending[0][1] or 'a message'} on cuda:{self._index}" if self._pending else "at rest"

    def _abort(self, error: DistributedError) -> None:
        """Events end once NCCL is aborted, so the error is set first."""
        if self._pending:
            error.args = (f"{error}. The results of unfinished GPU calls are undefined",)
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
