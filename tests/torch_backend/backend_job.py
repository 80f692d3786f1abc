"""Runs `check_*(comm)` functions, each on a process group of its own. Rank 0 writes their failures as JSON.

mpirun -n 3 python backend_job.py FILE CHECK ...
"""

import json
import sys
import traceback
from pathlib import Path

import checks_collectives
import checks_compile
import checks_groups
import checks_libraries
import checks_messages
import checks_training
import torch.distributed as dist

import collectives as cc

MODULES = (
    checks_collectives,
    checks_messages,
    checks_groups,
    checks_training,
    checks_libraries,
    checks_compile,
)
CHECKS = {
    name: check for module in MODULES for name, check in vars(module).items() if name.startswith("check_")
}


def failure_of(check):
    try:
        with cc.init(timeout=300 if hasattr(check, "slow") else 30) as comm:
            cc.torch_backend.init(comm)
            try:
                check(comm)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
    except BaseException:  # pytest's failures are not Exceptions
        return traceback.format_exc()
    return ""


if __name__ == "__main__":
    referee = cc.init()
    failures = {
        name: "".join(cc.all_gather_object(referee, failure_of(CHECKS[name]))) for name in sys.argv[2:]
    }
    if referee.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(failures))
