"""torch's collectives that only move data, in terms of ours. Like the reductions, they write to `.data`."""

from collections.abc import Iterable, Sequence
from math import prod

import torch
from torch import Tensor

from collectives._operations import copies, exchanges, shards
from collectives._operations.scatter import scatter as scatter_rows
from collectives.comm._api.base import MismatchError
from collectives.comm._api.group import DTYPE, Backend

from ._checks import (
    agree,
    check_fit,
    check_list,
    check_pairs,
    dtype_name,
    format_torch_tensor,
    only,
    refuse,
    signature_of,
)


def _fill(outs: Sequence[Tensor], parts: Iterable[Tensor]) -> None:
    for out, part in zip(outs, parts, strict=True):
        out.data.copy_(part.reshape(out.shape))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.data.reshape(-1) for x in tensors])


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [x.numel() for x in tensors]


def broadcast(comm: Backend, tensors: Sequence[Tensor], root: int) -> None:
    copies.broadcast(comm, only(comm, "broadcast", tensors).data, root)


def all_gather_single(comm: Backend, out: Tensor, x: Tensor) -> None:
    check_fit(comm, "all_gather", "the output", out, x, comm.size)
    if out.is_contiguous():
        shards.all_gather(comm, x.data[None], out=out.data.view(comm.size, *x.shape))
    else:
        _fill([out], [shards.all_gather(comm, x.data[None])])


def all_gather_single_coalesced(comm: Backend, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    check_pairs(comm, "all_gather", outs, xs)
    for out, x in zip(outs, xs, strict=True):
        all_gather_single(comm, out, x)


def all_gather(comm: Backend, outs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    x, sizes = only(comm, "all_gather", tensors).data, _sizes(outs)
    check_list(comm, "all_gather", "tensor_list", outs, x)
    check_fit(comm, "all_gather", f"tensor_list[{comm.rank}]", outs[comm.rank], x)
    if len(set(sizes)) == 1:
        _fill(outs, shards.all_gather(comm, x[None]))
    else:
        agree(comm, "all_gather", {DTYPE: dtype_name(x), "the sizes of the outputs": tuple(sizes)})
        _fill(outs, shards.all_gather(comm, x.reshape(-1)).split(sizes))


def all_gather_coalesced(comm: Backend, by_rank: Sequence[Sequence[Tensor]], xs: Sequence[Tensor]) -> None:
    for outs in by_rank:
        check_pairs(comm, "all_gather", outs, xs)
    agree(comm, "all_gather", {"the number of tensors": len(xs)})
    for index, x in enumerate(xs):
        all_gather(comm, [outs[index] for outs in by_rank], [x])


def _check_at_root(comm: Backend, call: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    check_list(comm, call, f"{call}_list", tensors, like)
    for rank, tensor in enumerate(tensors):
        check_fit(comm, call, f"{call}_list[{rank}]", tensor, like)


def gather(comm: Backend, outs: Sequence[Tensor], tensors: Sequence[Tensor], root: int) -> None:
    x = only(comm, "gather", tensors).data
    if comm.rank == root:
        _check_at_root(comm, "gather", outs, x)
    result = exchanges.gather(comm, x[None], root)
    if comm.rank == root:
        _fill(outs, result)


def gather_single(comm: Backend, out: Tensor, x: Tensor, root: int) -> None:
    if comm.rank == root:
        check_fit(comm, "gather", "the output", out, x, comm.size)
    result = exchanges.gather(comm, x.data[None], root)
    if comm.rank == root:
        _fill([out], [result])


def scatter(comm: Backend, outs: Sequence[Tensor], parts: Sequence[Tensor], root: int) -> None:
    out = only(comm, "scatter", outs)
    if comm.rank == root:
        _check_at_root(comm, "scatter", parts, out)
    agree(comm, "scatter", signature_of(out) | {"the root": root})
    _fill([out], [scatter_rows(comm, _joined(parts) if comm.rank == root else None, root)])


def _exchange(comm: Backend, x: Tensor, sent: list[int], expected: list[int]) -> Tensor:
    """all_to_all of a flat tensor, once each rank is known to expect what the others will send."""
    counts = agree(comm, "all_to_all", {DTYPE: dtype_name(x)}, (sent, expected))
    for source, (sends, _) in enumerate(counts):
        for dest, (_, expects) in enumerate(counts):
            if sends[dest] != expects[source]:
                raise MismatchError(
                    f"all_to_all: rank {source} sends {sends[dest]} elements to rank {dest}, which expects "
                    f"{expects[source]}. Each rank's output splits must be what the others send to it"
                )
    result: Tensor = exchanges.all_to_all(comm, x, counts=sent)
    return result


def _split_sizes(comm: Backend, name: str, x: Tensor, splits: Sequence[int]) -> list[int]:
    """From rows for each rank, or none for equal shares, to elements."""
    rows = [int(count) for count in splits] or [len(x) // comm.size if x.ndim else 0] * comm.size
    if not x.ndim or len(rows) != comm.size or min(rows) < 0 or sum(rows) != len(x):
        how = f"as {rows}" if len(splits) else "equally"
        refuse(
            comm,
            "all_to_all",
            f"the {name}, {format_torch_tensor(x)}, cannot be split {how} among {comm.size} ranks",
        )
    return [count * prod(x.shape[1:]) for count in rows]


def all_to_all_single(
    comm: Backend, out: Tensor, x: Tensor, out_splits: Sequence[int], splits: Sequence[int]
) -> None:
    if out.dtype != x.dtype:
        refuse(
            comm,
            "all_to_all",
            f"the output is {format_torch_tensor(out)}, but must be {dtype_name(x)} like the input",
        )
    sent, expected = _split_sizes(comm, "input", x, splits), _split_sizes(comm, "output", out, out_splits)
    _fill([out], [_exchange(comm, x.data.reshape(-1), sent, expected)])


def all_to_all(comm: Backend, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
    like = xs[0] if xs else torch.empty(0)
    check_list(comm, "all_to_all", "input_tensor_list", xs, like)
    check_list(comm, "all_to_all", "output_tensor_list", outs, like)
    _fill(outs, torch.split(_exchange(comm, _joined(xs), _sizes(xs), _sizes(outs)), _sizes(outs)))
