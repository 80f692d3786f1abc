"""Unchanged DistributedDataParallel on our back end and on Gloo, interleaved in one run.

    mpirun -n 2 python benchmarks/ddp.py [--threading]

Efficiency is the step time with no communication over the step time with it. Each rank has one thread.
"""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel

import collectives as cc
from collectives.torch_backend._group import Group


def linears(count: int, width: int) -> tuple[nn.Module, torch.Tensor]:
    layers = [layer for _ in range(count) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(32, width)


def encoder() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers), torch.randn(4, 32, 256)


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "small": lambda: linears(4, 256),
    "wide": lambda: linears(6, 2048),
    "encoder": encoder,
}


class Blocking(Group):
    def _overlaps(self, tensors: list[torch.Tensor]) -> bool:
        return False


class Overlapping(Group):
    def _overlaps(self, tensors: list[torch.Tensor]) -> bool:
        return True


def timer(comm: cc.Communicator, model: nn.Module, batch: torch.Tensor) -> Callable[[int], float]:
    """A function that trains for some steps, and gives the slowest rank's seconds for each."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def seconds_per_step(steps: int) -> float:
        cc.barrier(comm)
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return float(cc.all_reduce(comm, (time.perf_counter() - start) / steps, "max"))

    return seconds_per_step


def compare(
    comm: cc.Communicator,
    name: str,
    groups: dict[str, dist.ProcessGroup | None],
    rounds: int,
    bucket_mb: int | None,
) -> dict[str, float]:
    model, batch = MODELS[name]()
    timers = {"no communication": timer(comm, model, batch)}
    for mode, group in groups.items():
        wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=group, bucket_cap_mb=bucket_mb)
        timers[mode] = timer(comm, wrapped, batch)
    for run in timers.values():
        run(3)  # DDP rebuilds its buckets after the first step
    steps = max(2, round(0.05 / timers["no communication"](2)))
    samples = [{mode: run(steps) for mode, run in timers.items()} for _ in range(rounds)]
    return {mode: statistics.median(sample[mode] for sample in samples) for mode in timers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=11, help="turns that each mode gets")
    parser.add_argument("--bucket-mb", type=int, help="DDP's bucket_cap_mb")
    parser.add_argument("--threading", action="store_true", help="also force blocking and overlapping calls")
    parser.add_argument("--folder", help="where Gloo's ranks meet; all hosts must see it")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    with cc.init() as comm, tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        store = cc.broadcast_object(comm, Path(folder, "store").absolute().as_uri())
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        # Gloo has the place of the default group, so make ours as `torch_backend.init` would.
        kinds: dict[str, type[Group]] = {"collectives": Group}
        if arguments.threading:
            kinds |= {"  blocking": Blocking, "  overlapping": Overlapping}
        groups: dict[str, dist.ProcessGroup | None] = {"Gloo": None}
        groups |= {name: kind(comm, HashStore(), False) for name, kind in kinds.items()}
        for name in arguments.models:
            seconds = compare(comm, name, groups, arguments.rounds, arguments.bucket_mb)
            if comm.rank == 0:
                print(f"{name:18} {'ms/step':>9} {'efficiency':>11} {'against Gloo':>13}")
                for mode, step in seconds.items():
                    efficiency, speed = seconds["no communication"] / step, seconds["Gloo"] / step
                    print(f"  {mode:16} {step * 1e3:9.2f} {efficiency:11.0%} {speed:12.2f}×", flush=True)
        dist.destroy_process_group()
        cc.barrier(comm)


if __name__ == "__main__":
    main()
