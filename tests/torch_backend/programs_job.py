"""Runs each `train_*(folder)` of a module on one back end. Each rank saves the weights that they return.

mpirun -n 2 python programs_job.py MODULE gloo|collectives FOLDER
"""

import os
import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import collectives as cc

module, backend, folder = import_module(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
comm = cc.init(timeout=300)
if backend == "gloo":
    rank, size = str(comm.rank), str(comm.size)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=comm.rank, world_size=comm.size)
else:
    cc.torch_backend.init(comm)


def groups():
    return list(dist.distributed_c10d._world.pg_map)


def bytes_carried():
    return sum(group._comm.stats()["bytes"] for group in groups() if group.name() == "collectives")


results = {}
for name, program in list(vars(module).items()):
    if name.startswith("train_"):
        before = bytes_carried()
        weights = [weight.detach().clone() for weight in program(folder / name)]
        names = {group.name() for group in groups()}
        results[name] = {"weights": weights, "bytes": bytes_carried() - before, "backends": sorted(names)}
torch.save(results, folder / f"{comm.rank}.pt")
dist.barrier()
dist.destroy_process_group()
