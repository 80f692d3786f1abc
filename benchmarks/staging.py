"""Time an all_reduce that is staged through the host, against bare copies to and from pinned memory.

    mpirun -n 2 python benchmarks/staging.py torch    # or cupy; torchrun does too

All ranks use the first GPU, at the same time. "Bare" is the least that staging could take if its steps ran
in turn: a copy down, an all_reduce of host arrays, and a copy up. A figure is the median of the slowest
rank's times.
"""

import argparse
import statistics
from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

import collectives as cc

Call = Callable[[], object]
REPEATS = 15


class OnGpu(NamedTuple):
    gpu: str
    x: Any
    down: Call
    up: Call
    synchronize: Call


def with_cupy(count: int, stand_in: bool) -> OnGpu:
    import cupy
    import cupyx

    x, pinned = cupy.zeros(count, "float32"), cupyx.zeros_pinned(count, "float32")
    gpu = cupy.cuda.runtime.getDeviceProperties(x.device.id)["name"].decode()
    return OnGpu(
        gpu, x, lambda: x.get(out=pinned), lambda: x.set(pinned), cupy.cuda.runtime.deviceSynchronize
    )


def with_torch(count: int, stand_in: bool) -> OnGpu:
    import torch

    x = torch.zeros(count, device="cpu" if stand_in else "cuda")
    pinned = torch.zeros(count, pin_memory=not stand_in)
    gpu = "no GPU" if stand_in else torch.cuda.get_device_name()
    synchronize = torch.cpu.synchronize if stand_in else torch.cuda.synchronize
    return OnGpu(gpu, x, lambda: pinned.copy_(x), lambda: x.copy_(pinned), synchronize)


def measure(comm: Any, on: OnGpu) -> list[float]:
    """The seconds of a copy down, a copy up, an all_reduce on the host, and a staged one."""

    def once(call: Call) -> float:
        cc.barrier(comm)
        start = perf_counter()
        call()
        on.synchronize()
        return float(cc.all_reduce(comm, perf_counter() - start, "max"))

    host = np.zeros(len(on.x), np.float32)
    calls = on.down, on.up, lambda: cc.all_reduce(comm, host), lambda: cc.all_reduce(comm, on.x)
    rounds = [[once(call) for call in calls] for _ in range(REPEATS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]  # the first warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["cupy", "torch"])
    parser.add_argument("--bytes", type=int, nargs="+", default=[1 << 12, 1 << 20, 1 << 24, 1 << 28])
    parser.add_argument(
        "--stand-in", action="store_true", help="only try the script: CuPy on the stand-in, torch on the CPU"
    )
    options = parser.parse_args()
    if options.stand_in and options.library == "cupy":
        import_module("standin").install()
    make = with_cupy if options.library == "cupy" else with_torch

    with cc.init(device="cpu") as comm:  # so not NCCL
        say = print if comm.rank == 0 else lambda *_: None
        for nbytes in options.bytes:
            on = make(nbytes // 4, options.stand_in)
            if nbytes == options.bytes[0]:
                say(f"{comm.size} rank(s) on one {on.gpu}; {options.library}, float32 sum in place")
                columns = (
                    "down GB/s",
                    "up GB/s",
                    "staged GB/s",
                    "host ms",
                    "bare ms",
                    "staged ms",
                    "over bare",
                )
                say(f"{'bytes':>10}" + "".join(f"{column:>12}" for column in columns))
            down, up, host, staged = measure(comm, on)
            bare = down + host + up
            rates = [nbytes / seconds / 1e9 for seconds in (down, up, staged)]
            figures = [*rates, host * 1e3, bare * 1e3, staged * 1e3, staged / bare]
            say(f"{nbytes:10}" + "".join(f"{figure:12.3f}" for figure in figures))


if __name__ == "__main__":
    main()
