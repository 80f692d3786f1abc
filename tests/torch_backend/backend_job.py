"""Runs every `check_*(comm)` on a process group of its own. Rank 0 writes their failures to a JSON file."""

import json
import sys
import traceback
from pathlib import Path

import checks_collectives
import checks_groups
import checks_messages
import checks_training
import torch.distributed as dist

import collectives as cc

CHECKS = {
    name: check
    for module in (checks_collectives, checks_messages, checks_groups, checks_training)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


def failure_of(check):
    try:
        with cc.init(timeout=30) as comm:
            cc.torch_backend.init(comm)
            try:
                check(comm)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()
    except BaseException:  # pytest's failures are not Exceptions
        return traceback.format_exc()
    return ""


def applies(check, size):
    return size >= getattr(check, "ranks", 1)


if __name__ == "__main__":
    referee = cc.init()
    failures = {
        name: "".join(cc.all_gather_object(referee, failure_of(check)))
        for name, check in CHECKS.items()
        if applies(check, referee.size)
    }
    if referee.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(failures))
