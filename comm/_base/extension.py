"""The optional C core: `core` is the module, or None where it was not built."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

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

__all__ = ["HAVE_CORE", "core", "give_way"]
