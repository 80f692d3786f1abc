"""Which GPU a new group's NCCL runs on. torch's users choose theirs before the group is made, or after."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from collectives.comm._api.backends import choice
from collectives.comm._api.system import launchers


def device_for_nccl(device_id: torch.device | None, rank: int) -> str | None:
    """None where torch has GPUs and CuPy cannot drive them: the start then says why it does without NCCL."""
    if not torch.cuda.is_available():
        return "cpu"
    gpu = choice.usable_gpu()
    if gpu is None or gpu.kind != "cuda":
        return None
    if device_id is not None:
        return str(device_id)
    if (current := _chosen_gpu()) is not None:
        return f"cuda:{current}"
    # Without a launcher, as under mp.spawn, make the guess that torch's NCCL makes.
    return str(gpu) if launchers.detect() else f"cuda:{rank % torch.cuda.device_count()}"


@contextmanager
def chosen_gpu_kept() -> Iterator[None]:
    """Starting NCCL makes its GPU the current one. That stays only if the program has not used CUDA yet,
    since going back to GPU 0 would open a context there for every rank."""
    chosen = _chosen_gpu()
    try:
        yield
    finally:
        if chosen is not None:
            torch.cuda.set_device(chosen)


def _chosen_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
