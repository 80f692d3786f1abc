"""The handles that torch gets back: for a call that has ended, and for one that runs on another thread."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._profiler import _RecordFunctionFast

from collectives.comm._api.base import CollectiveTimeoutError, Future, GpuWork, untaken, wait_for_any
from collectives.comm._api.group import Handle, call_site


def seconds_of(timeout: timedelta | None) -> float | None:
    """torch spells "no timeout given" as zero or less."""
    seconds = timeout.total_seconds() if timeout else 0
    return seconds if seconds > 0 else None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def profiled(call: str, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[None]:
    """An event in `torch.profiler`, which watches only the thread that started it."""
    return _RecordFunctionFast(f"collectives:{call}", list(tensors))


class Finished(dist.Work):
    """A call that has ended well. Its subclasses may still be running, and may fail."""

    __slots__ = ("_tensors",)

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future = self._new_future()
        future.set_result(self._tensors)
        return future

    def _new_future(self) -> torch.futures.Future[Any]:
        return torch.futures.Future(devices=list({x.device for x in self._tensors if x.is_cuda or x.is_xpu}))


class QuicklyFinished(Finished):
    """It skips `Finished.__init__` for speed, so the caller must set `_tensors`."""

    __init__ = dist.Work.__init__


class Background(Finished):
    """Runs `body` on the thread behind `submit`.

    Callbacks on its future run there too, before the next call: that keeps the collectives that DDP's
    communication hooks make from them in one order on all ranks.

    On a GPU, it has ended once `gpu_work` is enqueued. `wait` and the future then make a stream wait.
    """

    def __init__(
        self,
        tensors: list[torch.Tensor],
        submit: Callable[[Callable[[], None]], Future[None]],
        body: Callable[[], object],
        gpu_work: GpuWork,
    ) -> None:
        super().__init__(tensors)
        self._gpu_work = gpu_work
        self._site = site = call_site()
        self._future = future = self._new_future()
        self._error: Exception | None = None
        inference = torch.is_inference_mode_enabled()

        def run() -> None:
            try:
                with gpu_work.running():
                    with torch.inference_mode(inference):
                        body()
                    future.set_result(tensors)  # it marks the current streams
            except Exception as error:
                error.add_note(f"This rank started the call at {site}.")
                self._error = error
                if not future.done():
                    future.set_exception(error)
                raise

        self._running = submit(run)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = seconds_of(timeout)
        with profiled("wait", self._tensors):
            if seconds and not wait_for_any([self._running], seconds):
                raise CollectiveTimeoutError(
                    f"wait: the call started at {self._site} did not end within {seconds:g} s. It goes on"
                )
            Handle(self._running).wait()
            self._gpu_work.join()
        return True

    def is_completed(self) -> bool:
        if not self._running.done():
            return False
        return not self._gpu_work or self._error is not None or self._gpu_work.has_ended()

    def exception(self) -> BaseException | None:
        if error := self._running.exception() if self._running.done() else None:
            untaken.take(error)
        return error

    def get_future(self) -> torch.futures.Future[Any]:
        if in_backward():  # DDP's C++ cannot read an error from a future, so raise it before DDP looks
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # type: ignore[arg-type]
        self._future.add_done_callback(self._take_error)
        return self._future

    def _take_error(self, future: torch.futures.Future[Any]) -> None:
        """The user's future now carries it. This runs within the call, so no `sync` can raise it again."""
        if self._error:
            untaken.take(self._error)
