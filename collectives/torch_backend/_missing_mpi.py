"""Lets Lightning start where mpi4py is installed, as it is with this package, and no MPI library is.

Lightning imports `mpi4py.MPI` to see whether it runs under mpirun, and is ready for an ImportError. But
mpi4py raises a RuntimeError. So that error becomes one of both kinds, and nothing else changes.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class NoMPILibraryError(ImportError, RuntimeError):
    pass


class _Finder:
    """Asks the finders that come after it. mpi4py's own looks for the library."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "mpi4py.MPI":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        try:
            return next(filter(None, specs), None)
        except RuntimeError as error:
            raise NoMPILibraryError(*error.args, name=name) from None


def raise_as_import_error() -> None:
    sys.meta_path.insert(0, _Finder())
