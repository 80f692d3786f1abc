"""Which GPU a new group runs on. torch's users choose theirs before the group is made, or after."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from collectives.comm._api.system import inventory, launchers


def device_for_group(device_id: torch.device | None) -> str:
    if not inventory.cuda_torch():
        return "cpu"
    if device_id is not None:
        return str(device_id)
    if (current := _chosen_gpu()) is not None:
        return f"cuda:{current}"
    if dist.is_initialized() and not launchers.detect():
        # A part of another back end's job cannot count a host's ranks, so guess as torch's NCCL does.
        return f"cuda:{dist.get_rank() % torch.cuda.device_count()}"
    return "cuda"


@contextmanager
def chosen_gpu_kept() -> Iterator[None]:
    """Starting a group makes its GPU the current one. That stays only if the program has not used CUDA yet,
    since going back to GPU 0 would open a context there for every rank."""
    chosen = _chosen_gpu()
    try:
        yield
    finally:
        if chosen is not None:
            torch.cuda.set_device(chosen)


def _chosen_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
