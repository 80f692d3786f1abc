"""Unchanged DistributedDataParallel and dist.all_reduce, on our back end and on Gloo, interleaved in one run.

    torchrun --nproc-per-node 2 benchmarks/ddp.py
    mpirun -n 2 python benchmarks/ddp.py

With torchrun's variables it uses no MPI. On two virtual hosts:

    GLOO_SOCKET_IFNAME=nic python tests/hosts/virtual_hosts.py --tcp --rate 1000000 \\
        -- python benchmarks/ddp.py

Efficiency is the step time with no communication over the step time with it. Each rank has one thread.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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
SIZES = [8, 1 << 10, 1 << 15, 1 << 20, 1 << 24]


class Blocking(Group):
    def _overlaps(self, tensors: list[torch.Tensor]) -> bool:
        return False


class Overlapping(Group):
    def _overlaps(self, tensors: list[torch.Tensor]) -> bool:
        return True


Groups = dict[str, dist.ProcessGroup | None]
Calls = dict[str, Callable[[], object]]


def seconds_per_call(comm: cc.Communicator, call: Callable[[], object], count: int) -> float:
    """Of the slowest rank."""
    cc.barrier(comm)
    start = time.perf_counter()
    for _ in range(count):
        call()
    return float(cc.all_reduce(comm, (time.perf_counter() - start) / count, "max"))


def compare(comm: cc.Communicator, calls: Calls, rounds: int) -> dict[str, float]:
    """The median seconds of each call. They take turns of about 50 ms."""
    counts = {}
    for mode, call in calls.items():
        seconds_per_call(comm, call, 3)  # DDP rebuilds its buckets after the first step
        counts[mode] = max(2, round(0.05 / seconds_per_call(comm, call, 2)))
    samples = [
        {mode: seconds_per_call(comm, calls[mode], counts[mode]) for mode in calls} for _ in range(rounds)
    ]
    return {mode: statistics.median(sample[mode] for sample in samples) for mode in calls}


def training_step(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def report_training(
    comm: cc.Communicator, name: str, groups: Groups, rounds: int, bucket_mb: int | None
) -> None:
    model, batch = MODELS[name]()
    calls: Calls = {"no communication": training_step(model, batch)}
    for mode, group in groups.items():
        wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=group, bucket_cap_mb=bucket_mb)
        calls[mode] = training_step(wrapped, batch)
    seconds = compare(comm, calls, rounds)
    if comm.rank == 0:
        print(f"{name:18} {'ms/step':>9} {'efficiency':>11} {'against Gloo':>13}")
        for mode, step in seconds.items():
            efficiency, speed = seconds["no communication"] / step, seconds["Gloo"] / step
            print(f"  {mode:16} {step * 1e3:9.2f} {efficiency:11.0%} {speed:12.2f}×", flush=True)


def report_all_reduce(comm: cc.Communicator, sizes: list[int], groups: Groups, rounds: int) -> None:
    if sizes and comm.rank == 0:
        print(f"{'all_reduce, bytes':18} {'Gloo, µs':>9} {'ours, µs':>11} {'against Gloo':>13}")
    for size in sizes:
        x = torch.zeros(size // 4)
        calls: Calls = {
            mode: partial(dist.all_reduce, x, group=groups[mode]) for mode in ("Gloo", "collectives")
        }
        gloo, ours = compare(comm, calls, rounds).values()
        if comm.rank == 0:
            print(f"  {x.nbytes:<16} {gloo * 1e6:9.1f} {ours * 1e6:11.1f} {gloo / ours:12.2f}×", flush=True)


@contextmanager
def both_back_ends(folder: str | None) -> Iterator[Group]:
    """Makes Gloo the default group, and gives ours."""
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group("gloo")
        yield dist.new_group(backend="collectives")
        dist.destroy_process_group()
        return
    with cc.init() as comm, tempfile.TemporaryDirectory(dir=folder) as mine:
        store = cc.broadcast_object(comm, Path(mine, "store").absolute().as_uri())
        dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
        yield Group(comm, HashStore(), False)  # as `torch_backend.init` would make it
        dist.destroy_process_group()
        cc.barrier(comm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bytes", nargs="*", type=int, default=SIZES, help="the sizes for dist.all_reduce")
    parser.add_argument("--rounds", type=int, default=11, help="turns that each mode gets")
    parser.add_argument("--bucket-mb", type=int, help="DDP's bucket_cap_mb")
    parser.add_argument("--threading", action="store_true", help="also force blocking and overlapping calls")
    parser.add_argument("--folder", help="under mpirun, where Gloo's ranks meet; all hosts must see it")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    with both_back_ends(arguments.folder) as ours:
        comm = ours._comm
        groups: Groups = {"Gloo": None, "collectives": ours}
        if arguments.threading:
            groups["  blocking"] = Blocking(comm, HashStore(), False)
            groups["  overlapping"] = Overlapping(comm, HashStore(), False)
        if comm.rank == 0:
            print(f'{comm.size} ranks, {comm.local_size} on this host, on the "{comm.backend}" back end')
        report_all_reduce(comm, arguments.bytes, groups, arguments.rounds)
        for name in arguments.models:
            report_training(comm, name, groups, arguments.rounds, arguments.bucket_mb)


if __name__ == "__main__":
    main()
