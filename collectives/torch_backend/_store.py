"""A key-value store for `torch_backend.init`, since torch keeps one with every process group."""

import atexit
import fcntl
import os
import tempfile
from typing import NoReturn

from torch._C._distributed_c10d import FileStore, HashStore, Store

from collectives.comm._api.base import UsageError, name_ranks
from collectives.comm._api.group import Backend

from ._checks import agree


def open_store(comm: Backend, call: str) -> Store:
    """Collective: a store in a file of rank 0's temporary folder. The last rank to exit removes it."""
    if comm.size == 1:
        return HashStore()
    path = ""
    if comm.rank == 0:
        descriptor, path = tempfile.mkstemp(prefix="collectives-store-")
        os.close(descriptor)
    try:
        path = agree(comm, call, {}, path)[0]
        outsiders = [rank for rank, can in enumerate(agree(comm, call, {}, _can_lock(path))) if not can]
    except BaseException:
        if comm.rank == 0:
            os.unlink(path)
        raise
    if not outsiders:
        store = FileStore(path)
        atexit.register(_leave, store, path, comm.size, os.getpid())
        return store
    if comm.rank == 0:
        os.unlink(path)
    return Unshared(outsiders)


def _leave(store: Store, path: str, size: int, pid: int) -> None:
    """FileStore would tidy up in its destructor, but torch does not always let that run."""
    if os.getpid() == pid and os.path.exists(path) and store.add("collectives/exited", 1) == size:
        os.unlink(path)


def _can_lock(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    except OSError:
        return False
    return True


class Unshared(Store):
    """Raises at once, where a store of each rank's own would wait for keys that cannot come."""

    def __init__(self, outsiders: list[int]) -> None:
        super().__init__()
        self._outsiders = outsiders

    def _refuse(self, *args: object) -> NoReturn:
        raise UsageError(
            f"the process group's store is a file in rank 0's temporary folder, which "
            f"{name_ranks(self._outsiders)} cannot open and lock. Set TMPDIR to a folder that all hosts "
            'share. If this is new_group(backend="gloo"), you can also leave out the back end'
        )

    set = get = add = compare_set = check = wait = delete_key = num_keys = _refuse  # type: ignore[assignment]
