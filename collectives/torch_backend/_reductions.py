"""torch's reductions in terms of ours.

Results are written through `.data`: torch's collectives bump no version, and FSDP relies on that.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from collectives._operations import reductions, shards
from collectives._operations.recipes import fast_path_of
from collectives.comm._api.group import Backend, Signature, WorkItem, WorkQueue

from ._checks import agree, check_fit, check_list, check_pairs, dtype_name, only, refuse, signature_of

_OURS = {
    ReduceOp.SUM: "sum",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.AVG: "mean",
}
_BITWISE = {ReduceOp.BAND: "band", ReduceOp.BOR: "bor", ReduceOp.BXOR: "bxor"}
_OURS_FOR_BOOL = {
    ReduceOp.BXOR: "bxor",
    **dict.fromkeys((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), "max"),
    **dict.fromkeys((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), "min"),
}
_OURS_FOR_INTEGERS = {kind: name for kind, name in _OURS.items() if name != "mean"} | _BITWISE


def _kind(op: Any) -> Any:
    return getattr(op, "op", op)


def _factor(op: Any) -> Any:
    """Of PREMUL_SUM. Older versions of torch show it only in the op's pickled state."""
    return op.__getstate__()[1]


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


@functools.cache
def _our_ops(dtype: torch.dtype) -> dict[int, str]:
    """Our ops with the same result as torch's, by the hash of that. Comparing the ops themselves is slow."""
    names = _OURS if _inexact(dtype) else _OURS_FOR_BOOL if dtype is torch.bool else _OURS_FOR_INTEGERS
    return {hash(kind): name for kind, name in names.items()}


def _check_plain(comm: Backend, queue: WorkQueue, x: Tensor, op_hash: int) -> WorkItem | None:
    op = _our_ops(x.dtype).get(op_hash)
    return reductions.prepare_all_reduce(comm, queue, x, op, None, None) if op else None


@fast_path_of("all_reduce", _check_plain, keeps_version=True)
def all_reduce_plain(comm: Backend, x: Tensor, op_hash: int) -> Tensor | None:
    """`x`, or None if only `all_reduce` can reduce it."""
    return None


def _composed(comm: Backend, call: str, x: Tensor, op: Any, signature: Signature) -> Tensor:
    """A new tensor with the result of an op that we lack."""
    kind, inexact = _kind(op), _inexact(x.dtype)
    if kind == ReduceOp.PREMUL_SUM and inexact:
        factor = torch.as_tensor(_factor(op), dtype=torch.float64, device=x.device).detach().reshape(())
    elif inexact or kind != ReduceOp.AVG or x.dtype is torch.bool:
        refuse(comm, call, f"{kind.name} is not defined for {dtype_name(x)} tensors. Convert the tensor")
    agree(comm, call, signature_of(x) | {"the op": kind.name.lower()} | signature)
    if kind == ReduceOp.AVG:  # rounds towards zero, as NCCL does
        total = reductions.all_reduce(comm, x.to(torch.int64, copy=True))
        result: Tensor = total.div_(comm.size, rounding_mode="trunc").to(x.dtype)
    else:
        result = reductions.all_reduce(comm, (x * factor).to(x.dtype))
    return result


def _sum_sparse(comm: Backend, x: Tensor, op: Any) -> None:
    """DDP needs this for embeddings with sparse gradients."""
    if _kind(op) != ReduceOp.SUM:
        refuse(comm, "all_reduce", f"sparse tensors take only SUM, not {_kind(op).name}. Use to_dense()")
    agree(comm, "all_reduce", {"the layout": f"sparse in {x.sparse_dim()} dimensions"} | signature_of(x))
    with torch.no_grad():
        mine = x.coalesce()
        indices, values = shards.all_gather(comm, mine.indices().T), shards.all_gather(comm, mine.values())
        x.copy_(torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=False).coalesce())


def all_reduce(comm: Backend, tensors: Sequence[Tensor], op: Any) -> None:
    x = only(comm, "all_reduce", tensors)
    if x.is_sparse:
        _sum_sparse(comm, x, op)
    elif name := _our_ops(x.dtype).get(hash(op)):
        reductions.all_reduce(comm, x.data, name)
    else:
        x.data.copy_(_composed(comm, "all_reduce", x.data, op, {}))


def all_reduce_coalesced(comm: Backend, tensors: Sequence[Tensor], op: Any) -> None:
    names = {_our_ops(x.dtype).get(hash(op)) for x in tensors}
    if len(names) == 1 and (name := names.pop()):
        reductions.all_reduce(comm, [x.data for x in tensors], name)
        return
    agree(comm, "all_reduce", {"the number of tensors": len(tensors)})
    for x in tensors:
        all_reduce(comm, [x], op)


def reduce(comm: Backend, tensors: Sequence[Tensor], op: Any, root: int) -> None:
    x = only(comm, "reduce", tensors).data
    if name := _our_ops(x.dtype).get(hash(op)):
        result = reductions.reduce(comm, x, name, root)
    else:
        result = _composed(comm, "reduce", x, op, {"the root": root})
    if comm.rank == root:
        x.copy_(result)


def _reduce_rows(comm: Backend, out: Tensor, x: Tensor, op: Any, counts: list[int] | None = None) -> None:
    """Give `out` this rank's rows of the result: `counts[rank]` of them, or one."""
    if not (name := _our_ops(x.dtype).get(hash(op))):
        result = _composed(comm, "reduce_scatter", x, op, {"the counts": counts and tuple(counts)})
        out.copy_(torch.split(result, counts or 1)[comm.rank].reshape(out.shape))
    elif counts:
        out.copy_(shards.reduce_scatter(comm, x, name, counts=counts).view(out.shape))
    else:
        shards.reduce_scatter(comm, x, name, out=out[None])


def reduce_scatter_single(comm: Backend, out: Tensor, x: Tensor, op: Any) -> None:
    check_fit(comm, "reduce_scatter", "the input", x, out, comm.size)
    _reduce_rows(comm, out.data, x.data.reshape(comm.size, *out.shape), op)


def reduce_scatter_coalesced(comm: Backend, outs: Sequence[Tensor], xs: Sequence[Tensor], op: Any) -> None:
    check_pairs(comm, "reduce_scatter", outs, xs)
    for out, x in zip(outs, xs, strict=True):
        reduce_scatter_single(comm, out, x, op)


def reduce_scatter(comm: Backend, outs: Sequence[Tensor], parts: Sequence[Tensor], op: Any) -> None:
    out = only(comm, "reduce_scatter", outs).data
    check_list(comm, "reduce_scatter", "input_list", parts, out)
    check_fit(comm, "reduce_scatter", "the output", out, parts[comm.rank])
    joined, counts = torch.cat([part.data.reshape(-1) for part in parts]), [part.numel() for part in parts]
    if len(set(counts)) == 1:
        _reduce_rows(comm, out, joined.view(comm.size, *out.shape), op)
    else:
        _reduce_rows(comm, out, joined, op, counts)
