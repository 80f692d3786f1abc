"""From a message's envelope to the tensor that it fills."""

from typing import Any, NamedTuple

from collectives._arrays import wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Buffer, Communicator, Envelope, MismatchError, host_scratch, in_call
from collectives.comm._api.group import WorkQueue, format_tensor

from .header import ON_DEVICE, Header
from .placement import DEVICE, placement


class Status(NamedTuple):
    """Where a message came from."""

    source: int
    tag: int


class Landing:
    """Where one received message goes: into `out`, or into a new tensor that its header describes.

    The communicator calls one of the two `accept` methods and fills the buffer, and `finish` follows.
    """

    __slots__ = ("_buffer", "_comm", "_envelope", "_header", "_queue", "_return_status", "_target", "out")

    def __init__(self, comm: Communicator, queue: WorkQueue, out: Any, return_status: bool) -> None:
        self._comm, self._queue, self._return_status = comm, queue, return_status
        self.out: Tensor | None = None
        if out is not None:
            self.out = wrap(out, "out")
            self.out.check_writable("out")
            placement(queue, self.out)
        self._target = self.out

    def accept(self, envelope: Envelope) -> Buffer:
        return self._reserve(self._read_header(envelope))

    def accept_on_any_thread(self, envelope: Envelope) -> Buffer:
        """A device's memory and streams belong to the user's thread, so such data waits on the host."""
        header = self._read_header(envelope)
        if self.out.device != "cpu" if self.out else header.device_kind == ON_DEVICE:
            self._target, self._buffer = (
                None,
                host_scratch(envelope.nbytes // header.dtype.itemsize, header.dtype),
            )
            return self._buffer
        return self._reserve(header)

    def finish(self) -> tuple[Any, int]:
        """The call's result, and the bytes received."""
        target = self._target = self._target or self.out or self._header.allocate(self._comm)
        target.commit(self._buffer)
        source, tag, _, nbytes = self._envelope
        return (target.source, Status(source, tag)) if self._return_status else target.source, nbytes

    def _read_header(self, envelope: Envelope) -> Header:
        header, out = Header.unpack(envelope.header), self.out
        if header.nbytes != envelope.nbytes:
            problem = f"sent {envelope.nbytes} bytes under a header of {header.nbytes}"
        elif out and (out.shape != header.shape or out.dtype is not header.dtype):
            problem = (
                f"sent {format_tensor(header.dtype, header.shape)} (tag {envelope.tag}), but rank "
                f"{self._comm.rank}'s out is {out}. "
                "The message is still there: pass an out that matches, or none"
            )
        else:
            self._envelope, self._header = envelope, header
            return header
        raise in_call("recv", MismatchError(f"rank {envelope.source} {problem}"))

    def _reserve(self, header: Header) -> Buffer:
        target = self._target = self.out or header.allocate(self._comm)
        self._buffer = target.reserve(
            header.device_kind == ON_DEVICE and placement(self._queue, target) == DEVICE
        )
        return self._buffer
