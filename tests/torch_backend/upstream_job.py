"""Runs torch's `distributed_test.py` on our back end. Rank 0 writes each test's outcome to a JSON file.

mpirun -n 4 python upstream_job.py FOLDER [TEST_TO_LEAVE_OUT ...]
"""

import json
import os
import sys
import traceback
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import collectives as cc

folder, left_out = Path(sys.argv[1]), set(sys.argv[2:])
referee = cc.init(timeout=60)
os.environ.update(BACKEND="collectives", WORLD_SIZE=str(referee.size), TEMP_DIR=str(folder))
cc.torch_backend.init(referee)  # the suite looks up the back end's name as it loads
dist.destroy_process_group()
(folder / "test_dir").mkdir(exist_ok=True)


def never_skip(*reasons):
    return lambda test: test


# Many tests are reserved for Gloo or MPI, or for 8 ranks. We run those too.
common_utils.skip_but_pass_in_sandcastle_if = common_utils.skip_but_pass_in_sandcastle = never_skip
common_distributed.skip_if_small_worldsize = lambda test: test
for backends in common_distributed.DistTestCases.backend_feature.values():
    backends.add("collectives")

# And those that torch has switched off for itself.
with mock.patch.multiple(unittest, skip=never_skip, skipIf=never_skip):
    from torch.testing._internal.distributed import distributed_test

GPU_EXITS = {
    skip.exit_code
    for name, skip in common_distributed.TEST_SKIPS.items()
    if name.startswith(("multi-gpu", "no_cuda", "no_accelerator"))
}


class Suite(distributed_test.DistributedTest._DistTestBase, common_utils.TestCase):
    rank, world_size = referee.rank, referee.size

    def _barrier(self, wait_for=None, timeout=None):
        if wait_for is None:
            cc.barrier(self.comm)


def outcome_of(name):
    test = Suite(name)
    comm, test.comm = cc.init(timeout=30), cc.init(timeout=30)  # some tests break the first on purpose
    cc.torch_backend.init(comm)
    torch.manual_seed(0)
    # These tests choose their model's device by the back end's name; their process group is still ours.
    distributed_test.BACKEND = "mpi" if name.startswith("test_accumulate_gradients") else "collectives"
    try:
        getattr(test, name)()
        cc.barrier(test.comm)
        return "passed"
    except SystemExit as stop:
        return "needs a GPU" if stop.code in GPU_EXITS else f"exited with {stop.code}"
    except unittest.SkipTest as skip:
        return "needs a GPU" if "accelerator" in str(skip) else f"skipped: {skip}"
    except Exception:
        return f"rank {referee.rank}: {traceback.format_exc()}"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        comm.close()
        test.comm.close()


outcomes = {}
for name in sorted(name for name in vars(Suite.__bases__[0]) if name.startswith("test_")):
    mine = "left out" if name in left_out else outcome_of(name)
    outcomes[name] = "\n".join(sorted(set(cc.all_gather_object(referee, mine))))
if referee.rank == 0:
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
