"""Time collectives on GPUs against the raw CuPy binding of NCCL and, on real hardware, torch's NCCL.

    mpirun -n 2 python benchmarks/gpu.py    # or torchrun, or no launcher for one rank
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
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from time import perf_counter
from typing import Any

import collectives as cc

Call = Callable[[], object]
Contender = Callable[[int], dict[str, Call]]  # from a count of float32 elements to the calls on that many
CALLS = 100
TITLES = {
    "sum": "sum in place",
    "mean": "mean in place",
    "out": "sum to `out`",
    "async": "sum in place with async_op, and its wait",
    "broadcast": "broadcast",
    "all_gather": "all_gather to `out`",
    "reduce_scatter": "reduce_scatter to `out`",
}


def operands(comm: Any, zeros: Callable[[int], Any], count: int) -> tuple[Any, Any, Any]:
    """Two whole tensors, and one rank's share."""
    share = count // comm.size
    return zeros(share * comm.size), zeros(share * comm.size), zeros(share)


def ours(comm: Any, zeros: Callable[[int], Any], count: int) -> dict[str, Call]:
    x, out, part = operands(comm, zeros, count)
    return {
        "sum": lambda: cc.all_reduce(comm, x),
        "mean": lambda: cc.all_reduce(comm, x, "mean"),
        "out": lambda: cc.all_reduce(comm, x, out=out),
        "async": lambda: cc.all_reduce(comm, x, async_op=True).wait(),
        "broadcast": lambda: cc.broadcast(comm, x),
        "all_gather": lambda: cc.all_gather(comm, part, out=out),
        "reduce_scatter": lambda: cc.reduce_scatter(comm, x, out=part),
    }


def with_cupy(comm: Any, stack: ExitStack) -> dict[str, Contender]:
    import cupy
    from cupy.cuda import nccl

    raw = nccl.NcclCommunicator(comm.size, cc.broadcast_object(comm, nccl.get_unique_id()), comm.rank)
    stack.callback(raw.destroy)
    zeros, stream = partial(cupy.zeros, dtype="float32"), cupy.cuda.get_current_stream

    def binding(count: int) -> dict[str, Call]:
        x, out, part = operands(comm, zeros, count)
        f32, add, mean = nccl.NCCL_FLOAT32, nccl.NCCL_SUM, nccl.NCCL_AVG
        calls: dict[str, Call] = {
            "sum": lambda: raw.allReduce(x.data.ptr, x.data.ptr, x.size, f32, add, stream().ptr),
            "mean": lambda: raw.allReduce(x.data.ptr, x.data.ptr, x.size, f32, mean, stream().ptr),
            "out": lambda: raw.allReduce(x.data.ptr, out.data.ptr, x.size, f32, add, stream().ptr),
            "broadcast": lambda: raw.broadcast(x.data.ptr, x.data.ptr, x.size, f32, 0, stream().ptr),
            "all_gather": lambda: raw.allGather(part.data.ptr, out.data.ptr, part.size, f32, stream().ptr),
            "reduce_scatter": lambda: raw.reduceScatter(
                x.data.ptr, part.data.ptr, part.size, f32, add, stream().ptr
            ),
        }
        return calls | {"async": calls["sum"]}  # it has no other way

    return {"cupy.cuda.nccl": binding, "collectives, CuPy": partial(ours, comm, zeros)}


def with_torch(comm: Any, stack: ExitStack) -> dict[str, Contender]:
    import torch
    import torch.distributed as dist

    if not torch.cuda.is_available() or comm.local_size < comm.size:  # its ranks meet in a local file
        return {}
    folder = cc.broadcast_object(comm, stack.enter_context(tempfile.TemporaryDirectory()))
    dist.init_process_group("nccl", f"file://{folder}/store", rank=comm.rank, world_size=comm.size)
    stack.callback(cc.barrier, comm)
    stack.callback(dist.destroy_process_group)
    zeros = partial(torch.zeros, device=comm.device)
    # The older names warn on every call, where there are newer ones.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

    def theirs(count: int) -> dict[str, Call]:
        x, out, part = operands(comm, zeros, count)
        return {
            "sum": lambda: dist.all_reduce(x),
            "mean": lambda: dist.all_reduce(x, dist.ReduceOp.AVG),
            "out": lambda: dist.all_reduce(out.copy_(x)),
            "async": lambda: dist.all_reduce(x, async_op=True).wait(),
            "broadcast": lambda: dist.broadcast(x, 0),
            "all_gather": lambda: all_gather(out, part),
            "reduce_scatter": lambda: reduce_scatter(part, x),
        }

    return {"torch.distributed": theirs, "collectives, torch": partial(ours, comm, zeros)}


def start() -> Any:
    """A process with no launcher names its place, or NCCL would start over MPI, which may be missing."""
    with cc.init(device="cpu") as comm:
        is_alone = comm.size == 1
    return cc.init("nccl", bind=True, rank=0, size=1) if is_alone else cc.init("nccl", bind=True)


def measure(comm: Any, call: Call, hold: Callable[[], AbstractContextManager[Any]]) -> tuple[float, float]:
    """The slowest rank's host and total microseconds per call, over one batch."""
    import cupy

    with hold():
        cc.barrier(comm)
        began = perf_counter()
        for _ in range(CALLS):
            call()
        enqueued = perf_counter()
    cupy.cuda.runtime.deviceSynchronize()
    host, total = cc.all_reduce(comm, [enqueued - began, perf_counter() - began], "max")
    return host / CALLS * 1e6, total / CALLS * 1e6


def summarise(timings: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """The median and the least host time, and the median total."""
    hosts, totals = zip(*timings, strict=True)
    return statistics.median(hosts), min(hosts), statistics.median(totals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in in tests/, not a GPU")
    parser.add_argument("--bytes", type=int, nargs="+", help="the sizes to time")
    parser.add_argument("--calls", nargs="+", choices=TITLES, default=["sum"], help="the calls to time")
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

    with start() as comm, ExitStack() as stack:
        say = print if comm.rank == 0 else lambda *_: None
        contenders = with_cupy(comm, stack) | (with_torch(comm, stack) if use_torch else {})
        gpu = next(info.name for info in cc.devices() if str(info.device) == comm.device)
        columns = ["host", "above raw", "best host", "above raw"] + ["total"] * (not standin)
        sizes = options.bytes or ([1 << 10] if standin else [1 << 10, 1 << 16, 1 << 20, 1 << 26])
        for call, nbytes in product(options.calls, sizes):
            if nbytes == sizes[0]:
                say(f"{comm.size} rank(s), {gpu}; float32 {TITLES[call]}; microseconds per call")
                say(f"{'bytes':>10}  {'':20}" + "".join(f"{column:>11}" for column in columns))
            calls = {name: make(nbytes // 4)[call] for name, make in contenders.items()}
            batches = [[measure(comm, c, hold) for c in calls.values()] for _ in range(options.batches + 1)]
            rows = [summarise(timings[1:]) for timings in zip(*batches, strict=True)]  # the first warms up
            for name, (host, best, total) in zip(calls, rows, strict=True):
                figures = [host, host - rows[0][0], best, best - rows[0][1], total][: len(columns)]
                say(f"{nbytes:10}  {name:20}" + "".join(f"{figure:11.1f}" for figure in figures))


if __name__ == "__main__":
    main()
