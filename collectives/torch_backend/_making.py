"""Makes the group that `init_process_group` or `new_group` has asked for."""

import time
import weakref
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from collectives import _seats
from collectives._init import start
from collectives.comm._api.backends import choice
from collectives.comm._api.base import DEFAULT_HEARTBEAT_TIMEOUT
from collectives.comm._api.group import Backend

from ._gpu import chosen_gpu_kept, device_for_group
from ._group import Group
from ._names import FOR_GLOO
from ._work import seconds_of

_HEAD_START = 0.1  # seconds


class Met(Group):
    """A group whose members met through torch's store."""

    seat: ExitStack

    def shutdown(self) -> None:
        store = _seats.innermost(self._store)
        with self.seat:
            super().shutdown()
        # Rank 0's store closes with its default group. A rank that starts again before that calls the old
        # store, and loses it. torch leaves that race to the user; a head start makes it rare.
        if self is dist.group.WORLD and self.rank() > 0 and isinstance(store, TCPStore):
            time.sleep(_HEAD_START)


class GlooStandIn(Met):
    """It has no `new_group`, so torch makes each subgroup with the back end that was named for it."""

    new_group = None  # type: ignore[assignment]


def make_group(options: Any, pg_options: object, device_id: torch.device | None) -> Group | None:
    if isinstance(pg_options, Group):  # from `torch_backend.init`
        return pg_options
    is_for_gloo, world = pg_options is FOR_GLOO, dist.group.WORLD
    # A stand-in has no NCCL to pass on to a group that may want it.
    if isinstance(world, Group) and (is_for_gloo or not isinstance(world, GlooStandIn)):
        return world.subgroup(options.global_ranks_in_group, options.timeout, options.group_id)
    with ExitStack() as seat:
        seat.enter_context(_seats.kept_from_children(options.group_rank, options.group_size))
        group = _stand_in_for_gloo(options) if is_for_gloo else _on_best_back_end(options, device_id)
        group.seat = seat.pop_all()
    return group


def _stand_in_for_gloo(options: Any) -> Met:
    store = options.store
    return GlooStandIn(_meet(store, options, ["tcp"], None), store, owns_comm=True)


def _on_best_back_end(options: Any, device_id: torch.device | None) -> Met:
    store = options.store
    with chosen_gpu_kept():
        return Met(_meet(store, options, ["nccl", "tcp"], device_for_group(device_id)), store, owns_comm=True)


def _meet(store: Any, options: Any, names: list[str], device: str | None) -> Backend:
    """Collective: a job of the group's members, which closes with its communicator."""

    def find_seat() -> Any:
        # The store must go with the group: only then does torch free its port, or remove its file.
        return _seats.seat_in_store(weakref.proxy(store), options.group_rank, options.group_size)

    timeout = seconds_of(options.timeout)
    return start(
        names, "tcp", choice.Request(device, None, timeout, DEFAULT_HEARTBEAT_TIMEOUT, False, find_seat)
    )
