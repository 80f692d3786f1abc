"""Run `torch.distributed`, DDP and FSDP on a communicator."""

from ._start import init

__all__ = ["init"]
