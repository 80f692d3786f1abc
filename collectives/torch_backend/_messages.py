"""isend and irecv: the communicator's message handles, as torch's `Work`."""

import threading
from datetime import timedelta
from typing import Any

import torch

from collectives._operations import messages
from collectives.comm._api.base import GpuWork, UsageError, in_call
from collectives.comm._api.group import Backend, Worker, group_of

from ._work import Background, Finished, profiled, seconds_of


def send(comm: Backend, tensors: list[torch.Tensor], dest: int, tag: int) -> "Message":
    return Message(comm, tensors, messages.send(comm, _only("send", tensors), dest, tag, async_op=True))


def recv(comm: Backend, tensors: list[torch.Tensor], source: int | None, tag: int) -> "Message":
    out = _only("recv", tensors)
    return Message(
        comm, tensors, messages.recv(comm, source, tag, out=out, async_op=True, return_status=True)
    )


def _only(call: str, tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) != 1:
        raise in_call(call, UsageError(f"expected one tensor, not {len(tensors)}"))
    return tensors[0].data


class Message(Finished):
    def __init__(self, comm: Backend, tensors: list[torch.Tensor], handle: Any) -> None:
        super().__init__(tensors)
        self._comm = comm
        self.handle = handle

    def wait(self, timeout: timedelta | None = None) -> bool:
        """If `timeout` passes, the message stays open. The communicator's own deadline is final."""
        with profiled("wait", self._tensors):
            if (seconds := seconds_of(timeout)) and not self.handle.done():
                self.handle.wait_at_most(seconds)
            self.handle.wait()
        return True

    def is_completed(self) -> bool:
        return bool(self.handle.done())

    def exception(self) -> BaseException | None:
        try:
            if self.handle.done():
                self.handle.wait()
        except Exception as error:
            return error
        return None

    def source_rank(self) -> int:
        _, status = self.handle.wait()
        return int(status.source)

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        """The future's callbacks may make calls of their own, so they need a thread that is in no other."""
        allows_threads = group_of(self._comm).engines.transport.thread_safe and not self._tensors[0].is_mps
        if (self.handle.done() and not getattr(self.handle, "error", None)) or not allows_threads:
            self.wait()
            return super().get_future()
        return Background(self._tensors, Worker(threading.RLock()).submit, self.wait, GpuWork()).get_future()
