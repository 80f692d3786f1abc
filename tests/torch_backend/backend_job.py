"""Runs `check_*(comm)` functions, each on a process group of its own. Rank 0 writes their failures as JSON.

mpirun -n 3 python backend_job.py FILE HOW CHECK ...

HOW says how the group is started: "on a communicator", "by name" or "not at all".
"""

import json
import sys
import traceback
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import checks_collectives
import checks_compile
import checks_groups
import checks_libraries
import checks_meeting
import checks_messages
import checks_training
import torch.distributed as dist

import collectives as cc
import collectives.torch_backend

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
MEETINGS = {name: check for name, check in vars(checks_meeting).items() if name.startswith("check_")}


@contextmanager
def on_a_communicator(seconds):
    with cc.init(timeout=seconds) as comm:
        cc.torch_backend.init(comm)
        yield comm


def by_name(seconds):
    dist.init_process_group("collectives", timeout=timedelta(seconds=seconds))
    return nullcontext(dist.group.WORLD._comm)


STARTS = {
    "on a communicator": on_a_communicator,
    "by name": by_name,
    "not at all": lambda seconds: cc.init(timeout=seconds),
}


def failure_of(check, start):
    try:
        with start(300 if hasattr(check, "slow") else 30) as comm:
            try:
                check(comm)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
    except BaseException:  # pytest's failures are not Exceptions
        return traceback.format_exc()
    return ""


if __name__ == "__main__":
    referee, start, checks = cc.init(), STARTS[sys.argv[2]], CHECKS | MEETINGS
    failures = {
        name: "".join(cc.all_gather_object(referee, failure_of(checks[name], start))) for name in sys.argv[3:]
    }
    if referee.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(failures))
