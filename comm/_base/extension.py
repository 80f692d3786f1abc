"""The optional C core: `core` is the module, or None where it was not built."""

from typing import TYPE_CHECKING

#: The calls that the core runs, in the order in which it numbers them.
CORE_CALLS = ("all_reduce", "broadcast", "reduce_scatter", "all_gather", "barrier")

if TYPE_CHECKING:
    from collectives.comm import _core as core
else:
    try:
        from collectives.comm import _core as core
    except ImportError:
        core = None

HAVE_CORE: bool = core is not None

__all__ = ["CORE_CALLS", "HAVE_CORE", "core"]
