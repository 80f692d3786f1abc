"""What cc.Elastic adds to an undisturbed step, and how long a newcomer's admission holds the job up.

collectives run -n 2 benchmarks/elastic_costs.py steps
collectives run -n 2 --restarts 5 benchmarks/elastic_costs.py admission --mib 256
"""

import argparse
import os
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

import collectives as cc

ADMISSIONS = 5


def mlp(width: int) -> tuple[nn.Module, torch.Tensor]:
    layers = nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
    return nn.Sequential(*layers), torch.randn(64, 64)


def convolutions() -> tuple[nn.Module, torch.Tensor]:
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*blocks), torch.randn(16, 16, 16, 16)


def time_steps(name: str, model: nn.Module, batch: torch.Tensor, seconds: float) -> None:
    """Plain and elastic steps have the same work, and are shuffled so that both meet the same noise. In a
    fixed order, a step's place alone can change its time by as much as is to be measured."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    job = cc.Elastic(model, optimizer)

    def work() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        cc.average_gradients(job.comm, model)

    def plain_step() -> None:
        work()
        optimizer.step()

    def elastic_step() -> None:
        with (step := next(steps)):
            work()
        if step.committed:
            optimizer.step()

    plain_step()
    pairs = cc.broadcast_object(job.comm, int(seconds / time_of(plain_step) / 2))
    steps, order = job.steps(pairs), [plain_step, elastic_step] * pairs
    random.Random(0).shuffle(order)
    times = defaultdict(list)
    for kind in order:
        times[kind].append(time_of(kind))
    next(steps, None)  # the closing agreement
    usual = statistics.median(times[plain_step])
    added = statistics.median(times[elastic_step]) - usual
    if job.comm.rank == 0:
        print(f"{name}: {usual * 1e3:.2f} ms a step, and {added * 1e6:.0f} µs more ({added / usual:.1%})")


def time_of(function: Callable[[], None]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_admissions(mib: int) -> None:
    """The last rank dies after each step that it has done with all the others, and is replaced."""
    model = nn.ParameterList(torch.ones(1 << 20) for _ in range(mib // 4))
    job, size = cc.Elastic(model), int(os.environ["WORLD_SIZE"])
    tensors = [parameter.data for parameter in model]
    pauses, broadcasts, last, was_whole = [], [], time.perf_counter(), True
    for step in job.steps(10**9):
        with step:
            cc.barrier(step.comm)
            if step.comm.size == size and not was_whole:
                pauses.append(time.perf_counter() - last)
            if was_whole := step.comm.size == size:
                start = time.perf_counter()
                cc.broadcast(step.comm, tensors)
                cc.barrier(step.comm)
                broadcasts.append(time.perf_counter() - start)
            is_done = cc.broadcast_object(step.comm, len(pauses) == ADMISSIONS)
        if is_done:
            break
        if was_whole and job.comm.rank == size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
        last = time.perf_counter()
    if job.comm.rank == 0:
        pause, broadcast = statistics.median(pauses), statistics.median(broadcasts)
        print(f"{mib} MiB: an admission takes {pause * 1e3:.0f} ms, and a broadcast {broadcast * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["steps", "admission"])
    parser.add_argument("--seconds", type=float, default=10, help="for each model's steps")
    parser.add_argument("--mib", type=int, default=256, help="of the state that a newcomer gets")
    arguments = parser.parse_args()
    if arguments.what == "admission":
        return time_admissions(arguments.mib)
    models = {
        "MLP 128": mlp(128),
        "MLP 512": mlp(512),
        "MLP 2048": mlp(2048),
        "8 convolutions": convolutions(),
    }
    for name, (model, batch) in models.items():
        time_steps(name, model, batch, arguments.seconds)


if __name__ == "__main__":
    main()
