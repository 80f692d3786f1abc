"""Trains with DDP on each back end in turn. Each rank saves its weights, and what carried them.

    torchrun --nproc-per-node 2 ddp_job.py FOLDER launched|fail-once WAY ...
    python ddp_job.py FOLDER spawn|fork WAY ...

A way is "gloo", "collectives", "communicator" (`torch_backend.init`) or, last of all, "replaced".
"""

import os
import signal
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import collectives as cc
import collectives.torch_backend

folder, start, ways = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]


def train():
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        if start == "fail-once" and (step, dist.get_rank()) == (1, 1) and not (folder / "failed").exists():
            (folder / "failed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    return [weight.detach() for weight in model.parameters()]


def work(rank=None, ports=None):
    results = {}
    for way in ways:
        address = ports and f"127.0.0.1:{ports[way]}"
        if way == "communicator":
            cc.torch_backend.init(cc.init(address=address, rank=rank, size=2) if address else cc.init())
        else:
            if way == "replaced":
                cc.torch_backend.replace_gloo()
            place = {"init_method": f"tcp://{address}", "rank": rank, "world_size": 2} if address else {}
            dist.init_process_group("collectives" if way == "collectives" else "gloo", **place)
        results[way] = {"weights": train(), "name": dist.group.WORLD.name()}
        if comm := getattr(dist.group.WORLD, "_comm", None):
            results[way] |= {"bytes": comm.stats()["bytes"], "on": (comm.backend, comm.local_size)}
        torch.save(results, folder / f"{dist.get_rank()}.pt")
        if way != ways[-1]:  # many programs never destroy their group
            dist.barrier()
            dist.destroy_process_group()


def free_ports():
    sockets = {way: socket.create_server(("127.0.0.1", 0)) for way in ways}
    ports = {way: each.getsockname()[1] for way, each in sockets.items()}
    for each in sockets.values():
        each.close()
    return ports


if __name__ == "__main__":
    if start in ("spawn", "fork"):
        torch.multiprocessing.start_processes(work, (free_ports(),), nprocs=2, start_method=start)
    else:
        work()
