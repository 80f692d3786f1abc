"""Halo exchanges: a message to and from each neighbour in a grid, the diagonal ones too."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from collectives._arrays import is_torch, wrap
from collectives.comm._api.base import (
    LAST_TAG,
    Communicator,
    MismatchError,
    UsageError,
    checked_int,
    dtype_of,
    in_call,
)
from collectives.comm._api.group import Handle, JointHandle

from .messages import NO_RANK, Peer, recv, send, send_recv
from .object_messages import recv_object, send_object
from .rows import Shape

_CALL = "exchange_halos"


class _Flow(NamedTuple):
    """What moves in one direction: a tensor's `edge` goes to `dest`, and its `halo` comes from `source`."""

    number: int  # of the direction
    steps: tuple[int, ...]  # -1, 0 or 1 along each axis
    source: Peer
    dest: Peer
    edge: tuple[slice, ...] = ()
    halo: tuple[slice, ...] = ()


class Halos:
    """A grid's halo exchanges. `comm` is theirs alone, so no receive of the user's can take a halo."""

    def __init__(self, comm: Communicator, axes: int, neighbour: Callable[[Sequence[int]], Peer]) -> None:
        self._comm = comm
        directions = [steps for steps in product((-1, 0, 1), repeat=axes) if any(steps)]
        flows = (
            _Flow(number, steps, neighbour([-step for step in steps]), neighbour(steps))
            for number, steps in enumerate(directions)
        )
        self._flows = [flow for flow in flows if (flow.source, flow.dest) != (NO_RANK, NO_RANK)]
        self._flows_for = lru_cache(maxsize=64)(partial(_with_slices, self._flows, axes))
        # Each exchange has tags of its own, so that a halo which does not fit cannot reach a later one.
        self._first_tags, self._tags = count(0, len(directions)), LAST_TAG - LAST_TAG % len(directions)

    def exchange(self, x: Any, width: Any) -> None:
        comm, errors = self._comm, []
        x, flows, first_tag = self._begin(x, width)
        for number, _, source, dest, edge, halo in flows:
            try:
                if dest == comm.rank:
                    x[halo] = x[edge]
                else:
                    send_recv(comm, x[edge], dest, source, first_tag + number, out=x[halo])
            except MismatchError:
                errors.append(self._misfit(source, first_tag + number, x[halo]))
        if errors:
            raise errors[0]

    def start(self, given: Any, width: Any) -> Handle[Any]:
        comm, sends, receives, errors = self._comm, [], [], list[MismatchError]()
        x, flows, first_tag = self._begin(given, width)
        for number, _, source, dest, edge, halo in flows:
            tag = first_tag + number
            if dest == comm.rank:
                x[halo] = x[edge]
                continue
            if dest is not NO_RANK:
                sends.append(send(comm, x[edge], dest, tag, async_op=True))
            if source is not NO_RANK:
                receives.append((recv(comm, source, tag, out=x[halo], async_op=True), source, tag, halo))

        def wait() -> Any:
            while receives:
                handle, source, tag, halo = receives[0]
                try:
                    handle.wait()
                except MismatchError:
                    errors.append(self._misfit(source, tag, x[halo]))
                del receives[0]
            for handle in sends:
                handle.wait()
            if errors:
                raise errors[0]
            return given

        return JointHandle([*sends, *(receive[0] for receive in receives)], wait)

    def refuse(self, error: UsageError) -> UsageError:
        """In place of an exchange, if this rank's arguments are wrong. The neighbours quote the error."""
        comm, first_tag = self._comm, next(self._first_tags) % self._tags
        remote = [flow for flow in self._flows if flow.dest != comm.rank]
        for flow in remote:
            send_object(comm, str(error), flow.dest, first_tag + flow.number)
        for flow in remote:
            self._take(flow.source, first_tag + flow.number)
        return in_call(_CALL, error)

    def _begin(self, x: Any, width: Any) -> tuple[Any, list[_Flow], int]:
        try:
            if type(x) is not np.ndarray or not x.flags.writeable:
                wrap(x).check_writable("x")
                x = x.detach() if is_torch(x) else x
            else:
                dtype_of(x.dtype)
            flows = self._flows_for(x.shape, width if type(width) is int else checked_int("width", width))
        except UsageError as error:
            raise self.refuse(error) from None
        return x, flows, next(self._first_tags) % self._tags

    def _take(self, source: Peer, tag: int) -> Any:
        """A neighbour's edge, or else the text of its error."""
        try:
            return recv(self._comm, source, tag)
        except MismatchError:
            return recv_object(self._comm, source, tag)

    def _misfit(self, source: Peer, tag: int, halo: Any) -> MismatchError:
        sent = self._take(source, tag)
        if isinstance(sent, str):
            return in_call(_CALL, MismatchError(f"rank {source} passed invalid arguments: {sent}"))
        text = (
            f"rank {source} sent {wrap(sent)} for a halo that is {wrap(halo)} on rank {self._comm.rank}. "
            "Neighbours must agree on the dtype, the width, and the lengths of the side that they share"
        )
        return in_call(_CALL, MismatchError(text))


def _with_slices(flows: list[_Flow], axes: int, shape: Shape, width: int) -> list[_Flow]:
    checked_int("width", width, 0)
    if len(shape) < axes:
        raise UsageError(f"x has {len(shape)} axes, but the grid has {axes}")
    for axis, length in enumerate(shape[:axes]):
        least = width * (3 if any(flow.steps[axis] for flow in flows) else 2)
        if length < least:
            raise UsageError(
                f"x has {length} cells along axis {axis}, but halos of width {width} and the cells that fill "
                f"the neighbours' take {least}"
            )

    def placed(flow: _Flow) -> _Flow:
        edge, halo = [], []
        for step, length in zip(flow.steps, shape, strict=False):
            inner, end = slice(width, length - width), length - width
            edge.append({-1: slice(width, 2 * width), 0: inner, 1: slice(end - width, end)}[step])
            halo.append({-1: slice(end, length), 0: inner, 1: slice(0, width)}[step])
        return flow._replace(edge=tuple(edge), halo=tuple(halo))

    return [placed(flow) for flow in flows]
