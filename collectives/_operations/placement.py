"""Where a collective's data travels. The first byte of each rank's piggyback says what that rank can do."""

from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Buffer, UsageError
from collectives.comm._api.group import WorkQueue

HOST = b"h"
DEVICE = b"d"  # all its tensors are on the device whose memory the back end takes


def placement(queue: WorkQueue, *tensors: Tensor) -> bytes:
    device = queue.device
    if device is None:
        return HOST
    place = DEVICE
    for tensor in tensors:
        if tensor.device != device:
            place = HOST
            if tensor.device.startswith("cuda"):
                raise UsageError(
                    f"the tensor is on {tensor.device}, but this rank's communicator is on {device}. "
                    "Move it to comm.device"
                )
    return place


def everywhere(piggybacks: list[bytes], place: bytes) -> bool:
    for piggyback in piggybacks:  # noqa: SIM110 (a generator costs as much as the rest of a small call)
        if not piggyback.startswith(place):
            return False
    return True


def apart_from(target: Buffer, source: Buffer, offset: int | None = None) -> Buffer:
    """`source`, or a copy if it overlaps `target` other than by starting `offset` elements into it."""
    if source is target or not source.overlaps(target):
        return source
    if offset is not None and source.address == target.address + offset * target.dtype.itemsize:
        return source
    return source.copy()
