"""What our back end adds to `dist.all_reduce` of 8 bytes, beyond a back end that does nothing.

mpirun -n 2 python benchmarks/torch_overhead.py
"""

from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

import collectives as cc

CALLS, ROUNDS = 2000, 25


class Done(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    """It only returns a handle, as every back end must."""

    def allreduce(self, tensors: Any, options: Any) -> dist.Work:  # type: ignore[override]
        return Done()


def microseconds(group: dist.ProcessGroup | None, x: torch.Tensor) -> float:
    dist.barrier()
    start = perf_counter()
    for _ in range(CALLS):
        dist.all_reduce(x, group=group)
    return (perf_counter() - start) / CALLS * 1e6


def main() -> None:
    comm = cc.init(bind=True)
    cc.torch_backend.init(comm)
    x, idle = torch.zeros(2), Idle(comm.rank, comm.size)  # type: ignore[call-arg]
    rounds = [(microseconds(idle, x), microseconds(dist.group.WORLD, x)) for _ in range(ROUNDS)]
    if comm.rank == 0:
        theirs, ours = (median(times) for times in zip(*rounds, strict=True))
        print(f"an idle back end {theirs:.2f} µs, ours {ours:.2f} µs, so {ours - theirs:.2f} µs more")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
