"""Buckets: flat tensors that hold the gradients of parameters that backward reaches at about one time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .tensors import dense_strides, gradient_dtype

#: Makes that many zeros of a dtype, on a device.
Allocate = Callable[[int, torch.dtype, torch.device], Tensor]

_ALIGNMENT = 64  # bytes; kernels that load whole vectors want each gradient aligned
_BUCKETS_WANTED = 8  # each costs a few round trips, but the last one overlaps with nothing
_SMALLEST, _LARGEST = 256 << 10, 32 << 20


def _room(parameter: Tensor) -> int:
    grain = _ALIGNMENT // gradient_dtype(parameter).itemsize
    return -(-parameter.numel() // grain) * grain


def _nbytes(parameter: Tensor) -> int:
    return parameter.numel() * gradient_dtype(parameter).itemsize


def group(parameters: Sequence[Tensor], order: Sequence[int], limit: int | None) -> list[list[int]]:
    """Cut `order` into runs of one dtype and device, sorted by when they will be complete."""
    if limit is None:
        total = sum(_nbytes(parameters[index]) for index in order)
        limit = min(max(total // _BUCKETS_WANTED, _SMALLEST), _LARGEST)
    groups: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index in order:
        parameter = parameters[index]
        kind = gradient_dtype(parameter), parameter.device
        members, nbytes = filling.pop(kind, ([], 0))
        if not members:
            groups.append(members)
        members.append(index)
        if (nbytes := nbytes + _nbytes(parameter)) < limit:
            filling[kind] = members, nbytes
    places = {index: place for place, index in enumerate(order)}
    return sorted(groups, key=lambda members: places[members[-1]])


class Bucket:
    """`views[i]` is the place of parameter `i`'s gradient in `flat`, laid out like the parameter."""

    def __init__(self, parameters: dict[int, Tensor], allocate: Allocate) -> None:
        first = next(iter(parameters.values()))
        self.flat = allocate(sum(map(_room, parameters.values())), gradient_dtype(first), first.device)
        self.views: dict[int, Tensor] = {}
        at = self.flat.storage_offset()
        for index, parameter in parameters.items():
            # .data gives it a version counter of its own, as any other gradient has.
            self.views[index] = self.flat.as_strided(parameter.shape, dense_strides(parameter), at).data
            at += _room(parameter)
