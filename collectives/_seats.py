"""A process's place in a job without MPI: from `init`'s arguments, a launcher's variables, or torch."""

import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from collectives.comm._api.base import LaunchError, UsageError, checked_int, named
from collectives.comm._api.seats import IN_CHILD, LOOPBACK, Address, Seat
from collectives.comm._api.system import launchers

MOST_RANKS = 1 << 16

_TAKEN = "COLLECTIVES_SEAT"  # children inherit it along with the launcher's variables
_MEETING_POINT = ("MASTER_ADDR", "MASTER_PORT")
_AGENT_TIMEOUT = timedelta(seconds=30)

_claims = 0  # on the launcher's seat
_parents_world: object = None  # in a fork: the default group of torch that it has inherited


class TorchStore:
    """One of torch's stores, which is opened on first use. Its `get` waits for a key, and a store that is
    written in Python may lack `check`, so a counter beside each key says whether that is set."""

    def __init__(self, open_store: Callable[[], Any]) -> None:
        self._open_store = open_store

    @cached_property
    def _store(self) -> Any:
        return self._open_store()

    def set(self, key: str, value: bytes) -> None:
        self._ask(lambda: self._store.set(key, value))
        self._ask(lambda: self._store.add(f"{key}/writes", 1))

    def get(self, key: str) -> bytes:
        return bytes(self._ask(lambda: self._store.get(key) if self._store.add(f"{key}/writes", 0) else b""))

    def _ask(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise LaunchError(
                f"init: torch's store, through which the ranks meet, failed: {cause}"
            ) from error


def innermost(store: Any) -> Any:
    """The store beneath torch's prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def seat_in_store(store: Any, rank: int, size: int) -> Seat:
    """For ranks that have one of torch's stores in common."""
    host = getattr(innermost(store), "host", None) or _host_of_rank_0()
    return Seat(rank, size, Address(host, 0), TorchStore(lambda: store), _is_on_one_host(size))


def find_seat(address: object, rank: object, size: object) -> Seat:
    """What is None comes from the environment."""
    launched_rank, launched_size = _launched_as()
    from_launcher = address is None and rank in (None, launched_rank) and size in (None, launched_size)
    rank, size = launched_rank if rank is None else rank, launched_size if size is None else size
    in_torch = _torch_world()
    if from_launcher and (rank is None or size is None):
        if in_torch:
            return seat_in_store(*in_torch)
        if (launcher := launchers.detect()) and launcher.started_several:
            raise _incomplete(launcher, ("RANK", "WORLD_SIZE", *_MEETING_POINT))
        launchers.warn_if_not_alone()
        rank, size = 0, 1
    try:
        if rank is None or size is None:
            raise UsageError("pass both `rank` and `size`, or set RANK and WORLD_SIZE")
        size = checked_int("size", size, 1, MOST_RANKS)
        rank = checked_int("rank", rank, 0, size - 1)
        if address is not None:
            return Seat(rank, size, Address.parse(address))
        store = in_torch[0] if in_torch and in_torch[1:] == (rank, size) else None
        if store is not None and size > 1 and not launchers.has_meeting_point():
            return seat_in_store(store, rank, size)
        return _seat_at_launchers_address(rank, size, store)._replace(from_launcher=from_launcher)
    except UsageError as error:
        raise named("init", error) from None


def _seat_at_launchers_address(rank: int, size: int, torchs_store: Any) -> Seat:
    if size == 1:
        return Seat(rank, size, Address(LOOPBACK, 0))
    if not launchers.has_meeting_point():
        raise _incomplete(launchers.detect(), _MEETING_POINT)
    where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    address = Address.parse(where, "MASTER_ADDR:MASTER_PORT")
    _claim_launchers_seat()  # for good, since the launcher's job lasts as long as the process
    store = None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = TorchStore(lambda: _agents_store(address))
    elif torchs_store is not None:  # it has the port
        store = TorchStore(lambda: torchs_store)
    return Seat(rank, size, address, store, _is_on_one_host(size))


def _launched_as() -> tuple[int | None, int | None]:
    """The rank and the size. An MPI launcher's own variables do if torch's are not set."""
    rank, size = launchers.number("RANK"), launchers.number("WORLD_SIZE")
    launcher = launchers.detect()
    if (rank is None or size is None) and launcher and launcher.starts_mpi:
        return launcher.rank, launcher.size
    return rank, size


def _is_on_one_host(size: int) -> bool:
    return launchers.number("LOCAL_WORLD_SIZE") == launchers.number("WORLD_SIZE") == size


@contextmanager
def kept_from_children(rank: int, size: int) -> Iterator[None]:
    """If that place is the launcher's, no child that starts within the block may take it too."""
    global _claims
    if size == 1 or _launched_as() != (rank, size):
        yield
        return
    _claim_launchers_seat()
    try:
        yield
    finally:
        _claims -= 1
        if not _claims:
            os.environ.pop(_TAKEN, None)


def _claim_launchers_seat() -> None:
    global _claims
    seat = " ".join(os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", *_MEETING_POINT))
    holder, _, held = os.environ.get(_TAKEN, "").partition(" ")
    if held == seat and holder != str(os.getpid()):
        raise UsageError(IN_CHILD)
    os.environ[_TAKEN] = f"{os.getpid()} {seat}"
    _claims += 1


def _default_group() -> object:
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() else None


def _note_parents_world() -> None:
    global _parents_world
    _parents_world = _default_group()


os.register_at_fork(after_in_child=_note_parents_world)


def _torch_world() -> tuple[Any, int, int] | None:
    """The store, the rank and the size of torch.distributed, if this process has started it."""
    if (world := _default_group()) is None or world is _parents_world:
        return None
    dist = sys.modules["torch.distributed"]
    return dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size()


def _agents_store(address: Address) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(*address, is_master=False, timeout=_AGENT_TIMEOUT)


def _host_of_rank_0() -> str:
    """For a store without an address, such as a file. A host whose name is unknown can only be alone."""
    for name in filter(None, (os.environ.get("MASTER_ADDR"), socket.gethostname())):
        with suppress(OSError, UnicodeError):
            socket.getaddrinfo(name, None)
            return name
    return LOOPBACK


def _incomplete(launcher: launchers.Launcher | None, names: tuple[str, ...]) -> LaunchError:
    unset = ", ".join(name for name in names if not os.environ.get(name)) or "RANK and WORLD_SIZE as numbers"
    started = f"{launcher.describe()}, but they" if launcher else "the ranks"
    size = launcher.size if launcher and launcher.size else "N"
    return LaunchError(
        f"init: {started} cannot find each other without {unset}. Set what is missing, pass `address`, "
        f"`rank` and `size`, or start an MPI job with `mpirun -n {size} python ...`"
    )
