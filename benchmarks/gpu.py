"""Time all_reduce on GPUs against the raw CuPy binding of NCCL and, on real hardware, torch's NCCL.

    mpirun -n 2 python benchmarks/gpu.py
    PYTHONPATH=tests mpirun -n 2 python benchmarks/gpu.py --stand-in

"Host" is how long a call keeps the calling thread. "Total" is the time per call until the GPU has finished.
Both are medians over batches of calls; "best" is the quickest batch.
The stand-in gives only host times. Its stream is held meanwhile, so that its threads take no CPU.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import collectives as cc

Call = Callable[[], object]
Contender = Callable[[int], Call]  # from a count of float32 elements to an all-reduce of that many
CALLS = 100


def with_cupy(comm: Any, stack: ExitStack) -> dict[str, Contender]:
    import cupy
    from cupy.cuda import nccl

    raw = nccl.NcclCommunicator(comm.size, cc.broadcast_object(comm, nccl.get_unique_id()), comm.rank)
    stack.callback(raw.destroy)

    def binding(count: int) -> Call:
        x, float32, add = cupy.zeros(count, "float32"), nccl.NCCL_FLOAT32, nccl.NCCL_SUM
        stream = cupy.cuda.get_current_stream
        return lambda: raw.allReduce(x.data.ptr, x.data.ptr, x.size, float32, add, stream().ptr)

    def ours(count: int) -> Call:
        x = cupy.zeros(count, "float32")
        return lambda: cc.all_reduce(comm, x)

    return {"cupy.cuda.nccl": binding, "collectives, CuPy": ours}


def with_torch(comm: Any, stack: ExitStack) -> dict[str, Contender]:
    import torch
    import torch.distributed as dist

    if not torch.cuda.is_available() or comm.local_size < comm.size:  # its ranks meet in a local file
        return {}
    folder = cc.broadcast_object(comm, stack.enter_context(tempfile.TemporaryDirectory()))
    dist.init_process_group("nccl", f"file://{folder}/store", rank=comm.rank, world_size=comm.size)
    stack.callback(cc.barrier, comm)
    stack.callback(dist.destroy_process_group)

    def theirs(count: int) -> Call:
        x = torch.zeros(count, device=comm.device)
        return lambda: dist.all_reduce(x)

    def ours(count: int) -> Call:
        x = torch.zeros(count, device=comm.device)
        return lambda: cc.all_reduce(comm, x)

    return {"torch.distributed": theirs, "collectives, torch": ours}


def measure(comm: Any, call: Call, hold: Callable[[], AbstractContextManager[Any]]) -> tuple[float, float]:
    """The slowest rank's host and total microseconds per call, over one batch."""
    import cupy

    with hold():
        cc.barrier(comm)
        start = perf_counter()
        for _ in range(CALLS):
            call()
        enqueued = perf_counter()
    cupy.cuda.runtime.deviceSynchronize()
    host, total = cc.all_reduce(comm, [enqueued - start, perf_counter() - start], "max")
    return host / CALLS * 1e6, total / CALLS * 1e6


def summarise(timings: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """The median and the least host time, and the median total."""
    hosts, totals = zip(*timings, strict=True)
    return statistics.median(hosts), min(hosts), statistics.median(totals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in in tests/, not a GPU")
    parser.add_argument("--bytes", type=int, nargs="+", help="the sizes to time")
    parser.add_argument("--batches", type=int, default=100, help=f"of {CALLS} calls each")
    options = parser.parse_args()
    standin = import_module("standin") if options.stand_in else None
    if standin:
        standin.install()
    # torch loads its NCCL first: it cannot start on an older one that CuPy has loaded.
    use_torch = not standin and find_spec("torch") and import_module("torch")
    import cupy

    def hold() -> Any:
        return standin.hold(cupy.cuda.get_current_stream()) if standin else nullcontext()

    with cc.init("nccl", bind=True) as comm, ExitStack() as stack:
        say = print if comm.rank == 0 else lambda *_: None
        contenders = with_cupy(comm, stack) | (with_torch(comm, stack) if use_torch else {})
        gpu = next(info.name for info in cc.devices() if str(info.device) == comm.device)
        say(f"{comm.size} rank(s), {gpu}; float32 sum in place; microseconds per call")
        columns = ["host", "above raw", "best host", "above raw"] + ["total"] * (not standin)
        say(f"{'bytes':>10}  {'':20}" + "".join(f"{column:>11}" for column in columns))
        for nbytes in options.bytes or ([1 << 10] if standin else [1 << 10, 1 << 16, 1 << 20, 1 << 26]):
            calls = {name: make(nbytes // 4) for name, make in contenders.items()}
            batches = [[measure(comm, c, hold) for c in calls.values()] for _ in range(options.batches + 1)]
            rows = [summarise(timings[1:]) for timings in zip(*batches, strict=True)]  # the first warms up
            for name, (host, best, total) in zip(calls, rows, strict=True):
                figures = [host, host - rows[0][0], best, best - rows[0][1], total][: len(columns)]
                say(f"{nbytes:10}  {name:20}" + "".join(f"{figure:11.1f}" for figure in figures))


if __name__ == "__main__":
    main()
