"""Small tools for torch tensors."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from collectives._arrays import wrap
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import format_tensor

SAMPLE = 1024  # the elements that a quick checksum reads
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def describe(tensor: Tensor, shape: Sequence[object] | None = None) -> str:
    """`shape` stands in for that of a lazy layer's parameter, which has none yet."""
    return format_tensor(str(tensor.dtype).removeprefix("torch."), tensor.shape if shape is None else shape)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a permutation of a contiguous tensor, as a channels-last one is."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a copy: its own order of axes, without gaps."""
    return torch.empty_like(tensor, device="meta").stride()


def unexpanded(buffer: Tensor) -> Tensor:
    """The distinct elements of a buffer that `expand` made, which can be written."""
    if buffer.layout is not torch.strided or buffer.is_contiguous():
        return buffer
    return buffer[tuple(slice(None if stride else 1) for stride in buffer.stride())]


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def overwrite(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode():  # in which any tensor may be written
        target.copy_(source)


def checksum(tensor: Tensor, sample: int | None = None) -> int:
    """Of all its values, or of about `sample` evenly spaced ones. 0 for a tensor that we cannot read."""
    try:
        data = wrap(tensor)
    except UsageError:
        return 0
    if sample and data.count > sample:  # an odd step does not stay in one column of a matrix
        data = wrap(tensor.detach().reshape(-1)[:: data.count // sample | 1])
    return zlib.crc32(data.read().memory().data)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself and -0.0 differs from 0.0."""
    return torch.equal(_bits(first), _bits(second))


def _bits(tensor: Tensor) -> Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(plain) if plain.is_complex() else plain
    return real.view(_INTEGERS[real.itemsize])
