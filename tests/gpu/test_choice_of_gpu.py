"""Which GPU a rank gets, and what it is told when NCCL cannot have it."""

import os

import pytest

from collectives.comm._backends.nccl.startup import slurm_hint


@pytest.mark.parametrize(
    ("variables", "is_bound"),
    [
        ("", False),
        ("GPUS_PER_NODE=4", False),
        ("GPUS_PER_TASK=1", True),
        ("NTASKS_PER_GPU=1", True),
        ("GPU_BIND=closest", True),
        ("TRES_BIND=gres/gpu:per_task:1", True),
        ("TRES_BIND=gres/nic:closest", False),
        ("TRES_PER_TASK=cpu=4,gres/gpu=1", True),
        ("TRES_PER_TASK=cpu=4", False),
        ("GPUS_PER_TASK=1 GPU_BIND=verbose,none", False),
        ("GPUS_PER_TASK=1 TRES_BIND=gres/nic:closest+gres/gpu:none", False),
        ("GPUS_PER_TASK=1 GRES_FLAGS=allow-task-sharing", False),
        ("GPUS_PER_TASK=4 STEP_NUM_TASKS=1", False),
    ],
)
def test_the_hint_for_gpus_that_slurm_has_bound(monkeypatch, variables, is_bound):
    settings = (word.split("=", 1) for word in f"PROCID=0 LOCALID=0 STEP_NUM_TASKS=2 {variables}".split())
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in settings})
    assert "--gpu-bind=none" in slurm_hint() if is_bound else slurm_hint() == ""
