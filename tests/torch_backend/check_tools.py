"""What the checks of the torch back end share."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import collectives as cc

if torch.__version__ >= "2.13":  # it warns about the older names
    all_gather_single, reduce_scatter_single = dist.all_gather_single, dist.reduce_scatter_single
    functional_all_gather = functional.all_gather_single
    functional_reduce_scatter = functional.reduce_scatter_single
    premul_sum = dist.ReduceOp.PREMUL_SUM
else:
    all_gather_single, reduce_scatter_single = dist.all_gather_into_tensor, dist.reduce_scatter_tensor
    functional_all_gather = functional.all_gather_tensor
    functional_reduce_scatter = functional.reduce_scatter_tensor
    premul_sum = dist._make_nccl_premul_sum


def needs(ranks=1, since=None):
    """The fewest ranks, and the oldest torch that has what the check calls."""

    def mark(check):
        check.ranks, check.since = ranks, since
        return check

    return mark


def slow(check):
    check.slow = True
    return check


@contextmanager
def shared_folder(comm):
    with tempfile.TemporaryDirectory() as mine:
        yield Path(cc.broadcast_object(comm, mine))
        cc.barrier(comm)


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by position and rank, so sums are exact."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * (rank + 2) + 7 * rank - 5).reshape(shape).to(dtype)


def everyone(comm, *shape, dtype=torch.float32):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in range(comm.size)])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
