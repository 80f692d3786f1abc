"""What averaging gradients adds to a training step.

    mpirun -n 2 python benchmarks/training.py             # efficiency on one host
    mpirun -n 2 python benchmarks/training.py --overlap   # on ranks of different hosts
    mpirun -n 2 python benchmarks/training.py --batch-norm

Efficiency is the step time without communication over the step time with it. Each rank has one thread.
The modes take turns of a few steps in shuffled order, and each figure is a median over the rounds.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn

import collectives as cc

Step = Callable[[], None]
ALONE = "no communication"


def mlp(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))


def encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


#: The title, the model and the shape of one rank's batch.
MODELS: dict[str, tuple[str, Callable[[], nn.Module], tuple[int, ...]]] = {
    "small": ("4 × Linear(256), batch 32", partial(mlp, 4, 256), (32, 256)),
    "large": ("6 × Linear(2048), batch 32", partial(mlp, 6, 2048), (32, 2048)),
    "encoder": ("6-layer encoder, batch 4 × 32", encoder, (4, 32, 256)),
}


def make_step(
    model: nn.Module, batch: torch.Tensor, block: Callable[[], Any] = nullcontext, after: Step = lambda: None
) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        with block():
            model(batch).square().mean().backward()
        after()
        optimizer.step()

    return step


def with_sync(comm: cc.Communicator, model: nn.Module, batch: torch.Tensor, **options: Any) -> Step:
    return make_step(model, batch, partial(cc.GradientSync(comm, model, **options), weight=len(batch)))


def with_average_gradients(comm: cc.Communicator, model: nn.Module, batch: torch.Tensor) -> Step:
    return make_step(model, batch, after=partial(cc.average_gradients, comm, list(model.parameters())))


def with_mpi4py(comm: cc.Communicator, model: nn.Module, batch: torch.Tensor) -> Step:
    parameters: list[Any] = list(model.parameters())

    def average() -> None:
        for parameter in parameters:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, parameter.grad.numpy())
            parameter.grad /= comm.size

    return make_step(model, batch, after=average)


MODES: dict[str, Callable[[cc.Communicator, nn.Module, torch.Tensor], Step]] = {
    ALONE: lambda comm, model, batch: make_step(model, batch),
    "GradientSync": with_sync,
    "GradientSync(overlap=True)": partial(with_sync, overlap=True),
    "average_gradients": with_average_gradients,
    "mpi4py Allreduce per parameter": with_mpi4py,
    "DDP on Gloo": lambda comm, model, batch: make_step(nn.parallel.DistributedDataParallel(model), batch),
}


def seeded(build: Callable[[], nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return build()


def time_steps(comm: cc.Communicator, step: Step, count: int) -> float:
    """Seconds per step on the slowest rank."""
    cc.barrier(comm)
    start = perf_counter()
    for _ in range(count):
        step()
    seconds: float = cc.all_reduce(comm, (perf_counter() - start) / count, "max")
    return seconds


def race(comm: cc.Communicator, steps: dict[str, Step], seconds: float) -> dict[str, list[float]]:
    """Each mode's step time in every round."""
    for step in steps.values():
        time_steps(comm, step, 2)
    count = max(1, round(0.02 / time_steps(comm, steps[ALONE], 2)))
    times: dict[str, list[float]] = {mode: [] for mode in steps}
    shuffler, start = random.Random(0), perf_counter()
    while cc.broadcast(comm, len(times[ALONE]) < 3 or perf_counter() - start < seconds):
        for mode in shuffler.sample(list(steps), len(steps)):
            if count > 1:
                steps[mode]()  # a model this small runs from the cache
            times[mode].append(time_steps(comm, steps[mode], count))
    return times


def measure_efficiency(comm: cc.Communicator, name: str, seconds: float) -> list[str]:
    title, build, shape = MODELS[name]
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(comm.rank))
    times = race(comm, {mode: make(comm, seeded(build), batch) for mode, make in MODES.items()}, seconds)
    lines = [f"{title} ({len(times[ALONE])} rounds)", f"  {'':32}{'ms':>9}  efficiency (quartiles)"]
    for mode, its in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(times[ALONE], its, strict=True)])
        lines.append(f"  {mode:32}{statistics.median(its) * 1e3:9.3f}  {middle:6.1%} ({low:.0%}-{high:.0%})")
    return lines


def measure_overlap(comm: cc.Communicator, seconds: float) -> list[str]:
    """Size the batch so that backward takes as long as the transfer, and see how much of that is hidden."""
    width = 512
    build = partial(mlp, 16, width)
    model = seeded(build)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    transfer = min(time_steps(comm, partial(cc.all_reduce, comm, flat, "mean"), 1) for _ in range(4))

    def time_backward(rows: int) -> float:
        times = []
        for _ in range(5):
            model.zero_grad()
            times.append(time_steps(comm, model(torch.randn(rows, width)).square().mean().backward, 1))
        return min(times)

    rows = 256
    for _ in range(2):
        rows = min(max(round(rows * transfer / time_backward(rows)), 1), 1 << 14)
    backward, batch = time_backward(rows), torch.randn(rows, width)
    serial = "GradientSync(overlap=False)"
    steps = {
        ALONE: make_step(seeded(build), batch),
        serial: with_sync(comm, seeded(build), batch, overlap=False),
        "GradientSync(overlap=True)": with_sync(comm, seeded(build), batch, overlap=True),
        "the same, with bfloat16": with_sync(comm, seeded(build), batch, overlap=True, compress="bfloat16"),
    }
    times = {mode: statistics.median(its) for mode, its in race(comm, steps, seconds).items()}
    lines = [
        f"16 × Linear({width}), batch {rows}: backward {backward * 1e3:.0f} ms, "
        f"all-reduce of {flat.nbytes / 2**20:.0f} MiB {transfer * 1e3:.0f} ms",
        f"  {'':32}{'ms':>9}  communication hidden",
    ]
    for mode, step_seconds in times.items():
        hidden = (times[serial] - step_seconds) / (times[serial] - times[ALONE])
        lines.append(f"  {mode:32}{step_seconds * 1e3:9.1f}" + f"  {hidden:4.0%}" * (mode != ALONE))
    return lines


def measure_batch_norm(comm: cc.Communicator, shape: tuple[int, ...], seconds: float) -> str:
    """Forward and backward of one SyncBatchNorm, against torch's layer on this rank's rows alone."""
    x, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape)
    plain, ours = nn.BatchNorm2d(shape[1]), cc.SyncBatchNorm(comm, shape[1])
    steps = {ALONE: lambda: plain(x).backward(gradient), "ours": lambda: ours(x).backward(gradient)}
    alone, together = map(statistics.median, race(comm, steps, seconds).values())
    return f"{list(shape)}: SyncBatchNorm {together * 1e3:.2f} ms, BatchNorm2d {alone * 1e3:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=15, help="for each model")
    parser.add_argument("--overlap", action="store_true", help="measure how much communication is hidden")
    parser.add_argument("--batch-norm", action="store_true", help="measure what SyncBatchNorm costs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    comm = cc.init("mpi")

    def show(lines: list[str]) -> None:
        if comm.rank == 0:
            print(*lines, sep="\n", flush=True)

    if args.batch_norm:
        return show([measure_batch_norm(comm, (32, 64, side, side), args.seconds) for side in (1, 32)])
    if args.overlap:
        return show(measure_overlap(comm, args.seconds))
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{cc.broadcast_object(comm, folder)}/store"
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        for name in args.models:
            show(measure_efficiency(comm, name, args.seconds))
        dist.destroy_process_group()
        cc.barrier(comm)


if __name__ == "__main__":
    main()
