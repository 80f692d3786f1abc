"""The optional C core: `core` is the module, or None where it was not built."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from .errors import BackendUnavailableError

if TYPE_CHECKING:
    from collectives.comm import _core as core
else:
    try:
        from collectives.comm import _core as core
    except ImportError:
        core = None

HAVE_CORE: bool = core is not None

#: Lets another process have the core, unless that has been slow of late.
give_way: Callable[[], object] = core.yield_if_cheap if HAVE_CORE else os.sched_yield


def require_core(prefix: str = "") -> None:
    """For jobs without MPI."""
    if not HAVE_CORE:
        raise BackendUnavailableError(
            f"{prefix}the C core is not built, and carries the ranks' data. It needs Linux and a C compiler: "
            "install one, then reinstall the package"
        )


__all__ = ["HAVE_CORE", "core", "give_way", "require_core"]
