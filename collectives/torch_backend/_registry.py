"""Tells torch of the back end. Any torch can import this module; the others wait until a group is made."""

import re
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from collectives.comm._api.base import BackendUnavailableError

from ._names import DEVICES, NAME

_OLDEST_TORCH = (2, 8)  # as in setup.cfg


def check_torch(call: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if release < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise BackendUnavailableError(
            f"{call}: the back end needs torch {oldest} or later, but this is torch {torch.__version__}. "
            f"Run `pip install 'torch>={oldest}'`"
        )
    if not dist.is_available():
        raise BackendUnavailableError(f"{call}: this build of torch has no torch.distributed")


def register() -> None:
    if dist.is_available():
        with suppress(TypeError):  # a torch that is far too old lacks these options
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)


def _create(options: Any, pg_options: object) -> object:
    """torch calls it on each member of a new group."""
    check_torch("init_process_group")
    from ._making import make_group

    # torch has the user's `device_id` at this point, but does not pass it on.
    return make_group(options, pg_options, sys._getframe(1).f_locals.get("device_id"))
