"""The optional C core: `core` is the module, or None where it was not built."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collectives.comm import _core as core
else:
    try:
        from collectives.comm import _core as core
    except ImportError:
        core = None

HAVE_CORE: bool = core is not None

__all__ = ["HAVE_CORE", "core"]
