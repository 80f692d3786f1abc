"""What the checks of the torch back end share."""

import torch


def needs(ranks):
    def mark(check):
        check.ranks = ranks
        return check

    return mark


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers that differ by position and rank, so sums are exact."""
    count = torch.Size(shape).numel()
    return (torch.arange(count) * (rank + 2) + 7 * rank - 5).reshape(shape).to(dtype)


def everyone(comm, *shape, dtype=torch.float32):
    return torch.stack([values(rank, *shape, dtype=dtype) for rank in range(comm.size)])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
