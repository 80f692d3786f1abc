"""Run `torch.distributed`, DDP and FSDP on this package.

Importing it lets `init_process_group` and `new_group` take the name "collectives".
"""

from . import _missing_mpi, _registry
from ._gloo import replace_gloo
from ._start import init

__all__ = ["init", "replace_gloo"]

_registry.register()
_missing_mpi.raise_as_import_error()
