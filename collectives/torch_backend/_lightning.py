"""Lightning keeps a process group that exists, and never compares its size with the Trainer's."""

import sys
from types import FrameType

import torch.distributed as dist

from collectives.comm._api.base import LaunchError

_STRATEGIES = (
    "lightning.pytorch.strategies.",
    "lightning.fabric.strategies.",
    "pytorch_lightning.strategies.",
    "lightning_fabric.strategies.",
)


def check_strategy() -> None:
    """Refuse a call from a strategy that shares out the data among more processes than there are.

    Because LOCAL_RANK is set, Lightning takes it that they have all been started. It says so nowhere
    but in the strategy, which is found among the callers.
    """
    if "lightning" not in sys.modules and "lightning_fabric" not in sys.modules:
        return
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_STRATEGIES):
        frame = frame.f_back
    strategy = frame.f_locals.get("self") if frame else None
    expected = getattr(strategy, "num_nodes", 1) * getattr(strategy, "num_processes", 1)
    if expected > (size := dist.get_world_size()):
        raise LaunchError(
            f"Lightning shares the data among {expected} processes (devices × num_nodes), but this one is "
            f"rank {dist.get_rank()} of {size} and has not joined such a job. Call "
            "collectives.torch_backend.replace_gloo() in place of torch_backend.init, and Lightning starts "
            f"them. Or start them all with `torchrun --nproc-per-node {expected}` or `mpirun -n {expected}`"
        )
