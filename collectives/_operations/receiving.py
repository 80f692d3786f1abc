"""From a message's envelope to the result of its receive."""

from typing import Any, NamedTuple

from collectives._arrays import is_tensor
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import (
    Buffer,
    Communicator,
    Envelope,
    MismatchError,
    UsageError,
    host_scratch,
    in_call,
)
from collectives.comm._api.group import WorkQueue, format_tensor

from .containers import is_container, leaves_of, tensors_among
from .header import CONTAINER, OBJECT, ON_DEVICE, Header
from .outs import writable_out
from .parcels import Arrival, digest_in, digest_of
from .placement import DEVICE, placement


class Status(NamedTuple):
    """Where a message came from."""

    source: int
    tag: int


class Landing:
    """Where one received message goes: into `out`, or into a new result that its header describes.

    An `accept` is `reserve` and then `post_rest`, or else `accept_on_any_thread`. The communicator fills the
    buffer, and `finish` follows.
    """

    __slots__ = (
        *("_arrival", "_buffer", "_comm", "_container", "_digest", "_envelope", "_header", "_queue"),
        *("_return_status", "_takes_object", "_target", "out", "targets"),
    )

    def __init__(
        self, comm: Communicator, queue: WorkQueue, out: Any, return_status: bool, takes_object: bool = False
    ) -> None:
        self._comm, self._queue = comm, queue
        self._return_status, self._takes_object = return_status, takes_object
        self._arrival: Arrival | None = None
        self._container = self._digest = None
        self.out: Tensor | None = None  # if it is one tensor
        self.targets: dict[str, Tensor] = {}  # all the tensors of `out`, by their paths
        if out is not None and not is_tensor(out) and is_container(out):
            self._container, self.targets = out, tensors_among(leaves := leaves_of(out, "out"))
            if not self.targets:
                raise UsageError("out must be a tensor, or a container that has one to fill")
            self._digest = digest_of(leaves, self.targets)
            for path, tensor in self.targets.items():
                tensor.check_writable(f"out{path}")
        elif out is not None:
            self.out = self.targets[""] = writable_out(out)
            placement(queue, self.out)
        self._target = self.out

    def reserve(self, envelope: Envelope) -> Buffer:
        """The buffer for the message. This has no effect, so another receive can still get the message."""
        return self._reserve(self._read_header(envelope))

    def post_rest(self) -> None:
        """Post the receives of a parcel's arrays. That cannot be undone."""
        if self._arrival:
            self._arrival.post_rest()

    def accept_on_any_thread(self, envelope: Envelope) -> Buffer:
        """Only the user's thread knows where a new GPU tensor belongs, so its data waits on the host. So
        does that for a device whose buffers the back end does not take."""
        header, out = self._read_header(envelope), self.out
        if out.device not in ("cpu", self._queue.device) if out else header.device_kind == ON_DEVICE:
            self._target, self._buffer = (
                None,
                host_scratch(envelope.nbytes // header.dtype.itemsize, header.dtype),
            )
            return self._buffer
        buffer = self._reserve(header)
        self.post_rest()
        return buffer

    def finish(self) -> tuple[Any, int]:
        """The call's result, and the bytes received."""
        source, tag, _, nbytes = self._envelope
        if not (arrival := self._arrival):
            target = self._target = self._target or self.out or self._header.allocate(self._comm)
            target.commit(self._buffer)
            result = target.source
        elif self._takes_object:
            result, nbytes = arrival.open(), arrival.nbytes
        else:
            result, nbytes = arrival.open_container(self._comm, self._container, self.targets), arrival.nbytes
        return (result, Status(source, tag)) if self._return_status else result, nbytes

    def _read_header(self, envelope: Envelope) -> Header:
        header = Header.unpack(envelope.header)
        if header.nbytes != envelope.nbytes:
            problem = f"sent {envelope.nbytes} bytes under a header of {header.nbytes}"
        elif misfit := self._misfit(header):
            wanted, remedy = misfit
            problem = (
                f"sent {_describe(header)} (tag {envelope.tag}), but rank {self._comm.rank}{wanted}. "
                f"The message is still there: {remedy}"
            )
        else:
            self._envelope, self._header = envelope, header
            return header
        call = "recv_object" if self._takes_object else "recv"
        raise in_call(call, MismatchError(f"rank {envelope.source} {problem}"))

    def _misfit(self, header: Header) -> tuple[str, str] | None:
        """What this rank wants in place of the message, and how it can get the message after all."""
        out, other_out = self.out, "pass an out that matches, or none"
        if self._takes_object:
            return None if header.library == OBJECT else (" expects an object", "use recv")
        if header.library == OBJECT:
            return " expects a tensor", "use recv_object"
        if out and (
            header.library == CONTAINER or out.shape != header.shape or out.dtype is not header.dtype
        ):
            return f"'s out is {out}", other_out
        if self._digest is not None and (header.library != CONTAINER or self._digest != digest_in(header)):
            return "'s out is a container with other leaves", other_out
        return None

    def _reserve(self, header: Header) -> Buffer:
        if header.is_parcel:
            self._arrival = Arrival(self._queue, self._envelope, header)
            return self._arrival.buffer
        target = self._target = self.out or header.allocate(self._comm)
        self._buffer = target.reserve(
            header.device_kind == ON_DEVICE and placement(self._queue, target) == DEVICE
        )
        return self._buffer


def _describe(header: Header) -> str:
    parcels = {OBJECT: "an object", CONTAINER: "a number or a container"}
    return parcels.get(header.library) or format_tensor(header.dtype, header.shape)
