"""Runs programs of programs_frameworks after `replace_gloo`. Each library starts torch.distributed itself.

python unchanged_job.py FOLDER before|after PROGRAM ...

The second argument says when Gloo is replaced: before the libraries are imported, or after.
"""

import sys
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

import collectives as cc

folder, when, names = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
if when == "before":
    cc.torch_backend.replace_gloo()
programs = import_module("programs_frameworks")
if when == "after":
    cc.torch_backend.replace_gloo()

results = {}
for name in names:
    assert not dist.is_initialized()
    weights = [weight.detach().clone() for weight in getattr(programs, name)(folder / name)]
    assert dist.get_backend() == "gloo"
    groups = list(dist.distributed_c10d._world.pg_map)
    results[name] = {
        "weights": weights,
        "bytes": sum(group._comm.stats()["bytes"] for group in groups),
        "backends": sorted({group.name() for group in groups}),
    }
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
    programs.accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
