"""isend and irecv, over the communicator's blocking messages.

A long send runs on a thread for its destination. A receive is only noted, and is matched when the rank
waits for it or asks about it; until then, any wait of that rank takes in the data, which frees the sender.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from collectives._arrays import wrap
from collectives._operations import messages
from collectives.comm._base.arguments import checked_rank, checked_tag
from collectives.comm._base.errors import CollectiveTimeoutError, DistributedError, UsageError
from collectives.comm._group.communicator import Backend
from collectives.comm._group.work_queue import named
from collectives.comm._runtime.matching import INLINE_BYTES
from collectives.comm._runtime.waiting import Wait

from ._work import Background, Finished, profiled, seconds_of


class Messages:
    def __init__(self, comm: Backend) -> None:
        self._comm = comm
        self._threads: dict[int, ThreadPoolExecutor] = {}
        self._last_send: dict[int, Background] = {}
        self._posted: list[Receive] = []
        self._lock = threading.RLock()

    def _checked(self, call: str, tensors: list[torch.Tensor], peer: int | None, tag: int) -> torch.Tensor:
        self._comm._endpoint.check(call)
        try:
            if len(tensors) != 1:
                raise UsageError(f"expected one tensor, not {len(tensors)}")
            if peer is not None:
                checked_rank("the peer", peer, self._comm.size)
            checked_tag(tag)
            tensor = wrap(tensors[0])
            if call == "recv":
                tensor.check_writable("the tensor")
        except UsageError as error:
            raise named(call, error) from None
        return tensors[0].data

    def send(self, tensors: list[torch.Tensor], dest: int, tag: int) -> Finished:
        # GPU data goes through the host: on a stream, a send would block the receive queued behind it.
        comm, x = self._comm, self._checked("send", tensors, dest, tag).cpu()
        with self._lock:
            if dest in self._last_send and self._last_send[dest].is_completed():
                del self._last_send[dest]
            at_once = x.nbytes <= INLINE_BYTES or dest == comm.rank or not comm._threads_allowed
            if dest in self._last_send or not at_once:
                if dest not in self._threads:
                    self._threads[dest] = ThreadPoolExecutor(1, "collectives-send")
                work = Background(
                    tensors, self._threads[dest].submit, lambda: messages.send(comm, x, dest, tag)
                )
                self._last_send[dest] = work
                return work
        messages.send(comm, x, dest, tag)
        return Finished(tensors)

    def recv(self, tensors: list[torch.Tensor], source: int | None, tag: int) -> "Receive":
        self._checked("recv", tensors, source, tag)
        receive = Receive(self, tensors, source, tag)
        with self._lock:
            self._posted.append(receive)
        return receive

    def poll(self, receive: "Receive") -> bool:
        """Whether it has ended. Each message that fits it goes to the oldest receive that it fits."""
        endpoint = self._comm._endpoint
        with self._lock:
            while not receive.ended:
                with endpoint.progress.lock:
                    message = endpoint.matcher.find(receive.source, receive.tag)
                if message is None:
                    return False
                source, tag = message.envelope.source, message.envelope.tag
                oldest = next(r for r in self._posted if r.tag == tag and r.source in (None, source))
                try:
                    messages.recv(self._comm, source, tag, out=oldest.out)
                except Exception as error:
                    self._end(oldest, error)
                else:
                    oldest.source = source
                    self._end(oldest, None)
        return True

    def hopeless(self, receive: "Receive") -> bool:
        """Whether nothing more can arrive for it. A rank that only polls serves its peers here."""
        endpoint = self._comm._endpoint
        endpoint.progress.poll()
        senders = self._senders_to(receive)
        gone = bool(senders) and all(rank in endpoint.close_notices for rank in senders)
        return gone or endpoint.closed or endpoint.failure is not None

    def _senders_to(self, receive: "Receive") -> list[int]:
        return [rank for rank in self._comm._endpoint.peers if receive.source in (None, rank)]

    def _end(self, receive: "Receive", error: BaseException | None) -> None:
        with self._lock:
            if not receive.ended:
                self._posted.remove(receive)
                receive.error, receive.ended = error, True

    def wait(self, receive: "Receive", seconds: float | None) -> None:
        """If `seconds` pass, the receive stays posted. The communicator's own deadline is final."""
        if self.poll(receive):
            return
        endpoint, source = self._comm._endpoint, receive.source
        what = f"recv from {'any rank' if source is None else f'rank {source}'} (tag {receive.tag})"
        senders = self._senders_to(receive)
        if not senders:
            problem = "this rank has sent itself no such message, so none can ever come"
            return self._end(receive, UsageError(f"{what}: {problem}"))
        try:
            Wait(endpoint, what, seconds or endpoint.timeout, senders).until(lambda: self.poll(receive))
        except BaseException as error:
            if not (seconds and isinstance(error, CollectiveTimeoutError)):
                endpoint.fail(error)
                self._end(receive, error)
            raise

    def close(self) -> None:
        """Finish the sends, and give up the receives whose messages have not come."""
        for sender in self._threads.values():
            sender.shutdown()
        self._threads.clear()
        for receive in self._posted[:]:
            if self._comm._endpoint.closed or not self.poll(receive):
                self._end(receive, UsageError("recv: its process group has been destroyed"))


class Receive(Finished):
    def __init__(self, messages: Messages, tensors: list[torch.Tensor], source: int | None, tag: int) -> None:
        super().__init__(tensors)
        self._messages = messages
        self.out, self.source, self.tag = tensors[0].data, source, tag
        self.ended = False
        self.error: BaseException | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        with profiled("wait", self._tensors):
            self._messages.wait(self, seconds_of(timeout))
        if self.error:
            raise self.error
        return True

    def is_completed(self) -> bool:
        if self._messages.hopeless(self):
            with suppress(DistributedError):  # `wait` raises it again
                self.wait()
        return self._messages.poll(self)

    def exception(self) -> BaseException | None:
        return self.error

    def source_rank(self) -> int:
        self.wait()
        assert self.source is not None
        return self.source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        """Nobody will wait for the receive itself, so a thread must."""
        if not self._messages._comm._threads_allowed:
            self.wait()
            return super().get_future()
        thread = ThreadPoolExecutor(1, "collectives-recv")
        future = Background(self._tensors, thread.submit, self.wait).get_future()
        thread.shutdown(wait=False)
        return future
