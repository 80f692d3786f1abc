"""Halo exchanges: a message to and from each neighbour in a grid, the diagonal ones too."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count, product
from typing import Any, NamedTuple

import numpy as np

from collectives._arrays import is_tensor, is_torch, wrap
from collectives.comm._api.base import (
    LAST_TAG,
    Communicator,
    MismatchError,
    UsageError,
    checked_int,
    dtype_of,
    in_call,
)
from collectives.comm._api.group import EAGER_BYTES, Handle, JointHandle, queue_of

from .containers import is_constant, is_container, leaves_of
from .messages import recv, send, send_recv
from .object_messages import recv_object, send_object
from .peers import NO_RANK, Peer
from .rows import Shape

_CALL = "exchange_halos"

Slices = tuple[slice, ...]


class _Flow(NamedTuple):
    """What moves in one direction: a tensor's `edge` goes to `dest`, and its `halo` comes from `source`."""

    number: int  # of the direction
    steps: tuple[int, ...]  # -1, 0 or 1 along each axis
    source: Peer
    dest: Peer
    edge: Slices = ()
    halo: Slices = ()


class _Plan(NamedTuple):
    """Along a periodic axis of one rank, a tensor wraps round by itself: those are its `own` flows. They come
    first, and the messages then span that whole axis, which saves those for the corners."""

    own: list[_Flow]
    flows: list[_Flow]
    longest: int = 0  # the most elements in a message


class Halos:
    """A grid's halo exchanges. `comm` is theirs alone, so no receive of the user's can take a halo."""

    def __init__(self, comm: Communicator, axes: int, neighbour: Callable[[Sequence[int]], Peer]) -> None:
        self._comm, self._has_requests = comm, queue_of(comm).messages.has_requests
        directions = [steps for steps in product((-1, 0, 1), repeat=axes) if any(steps)]
        flows = [
            _Flow(number, steps, neighbour([-step for step in steps]), neighbour(steps))
            for number, steps in enumerate(directions)
        ]
        own = [flow for flow in flows if flow.dest == comm.rank and sum(map(abs, flow.steps)) == 1]
        wrapped = {axis for flow in own for axis, step in enumerate(flow.steps) if step}
        flows = [flow for flow in flows if (flow.source, flow.dest) != (NO_RANK, NO_RANK)]
        self._flows = [flow for flow in flows if not any(flow.steps[axis] for axis in wrapped)]
        self._plan_for = lru_cache(maxsize=64)(partial(_placed, _Plan(own, self._flows), wrapped, axes))
        # Each exchange has tags of its own, so that a halo which does not fit cannot reach a later one.
        self._first_tags, self._tags = count(0, len(directions)), LAST_TAG - LAST_TAG % len(directions)

    def exchange(self, x: Any, width: Any, async_op: bool) -> Any:
        try:
            return self._exchange(x, width, async_op, next(self._first_tags) % self._tags)
        except BaseException as error:  # half an exchange cannot be repeated
            if not isinstance(error, UsageError | MismatchError):
                queue_of(self._comm).fail(error)
            raise

    def _exchange(self, x: Any, width: Any, async_op: bool, first_tag: int) -> Any:
        try:
            width = width if type(width) is int else checked_int("width", width)
            is_one = type(x) is np.ndarray or not is_container(x)
            cells: Any = _writable(x, "x") if is_one else _Fields(x)
            nbytes = 0
            for field in (cells,) if is_one else cells.by_name.values():
                plan = self._plan_for(field.shape, width)
                nbytes += plan.longest * field.itemsize
        except UsageError as error:
            self._refuse(str(error), first_tag)
            raise in_call(_CALL, error) from None
        for flow in plan.own:
            cells[flow.halo] = cells[flow.edge]
        exchange = _Exchange(self._comm, x, cells, plan.flows, first_tag)
        if async_op or (self._has_requests and nbytes <= EAGER_BYTES):
            exchange.start()
            return exchange if async_op else exchange.wait()
        return exchange.run_in_turns()

    def _refuse(self, problem: str, first_tag: int) -> None:
        """In place of an exchange, if this rank's arguments are wrong. The neighbours quote the problem."""
        for flow in self._flows:
            send_object(self._comm, problem, flow.dest, first_tag + flow.number)
        for flow in self._flows:
            _take(self._comm, flow.source, first_tag + flow.number)


class _Fields:
    """A container's tensors, which are sliced together, and travel in one message."""

    def __init__(self, x: Any) -> None:
        leaves = {f"x{path}": leaf for path, leaf in leaves_of(x).items() if not is_constant(leaf)}
        self.by_name = {name: _writable(leaf, name) for name, leaf in leaves.items()}
        if not leaves:
            raise UsageError("x has no tensor")

    def __getitem__(self, slices: Slices) -> dict[str, Any]:
        return {name: field[slices] for name, field in self.by_name.items()}

    def __setitem__(self, slices: Slices, values: dict[str, Any]) -> None:
        for name, field in self.by_name.items():
            field[slices] = values[name]


class _Exchange(JointHandle[Any]):
    """One call's messages. `cells` is `x` as plain data."""

    def __init__(self, comm: Communicator, x: Any, cells: Any, flows: list[_Flow], first_tag: int) -> None:
        self._comm, self._x, self._cells, self._flows, self._first_tag = comm, x, cells, flows, first_tag
        self._sends: list[Handle[None]] = []
        self._awaited: dict[int, tuple[_Flow, Handle[Any] | None]] = {}  # by tag; a handle if it is posted
        self._error: MismatchError | None = None

    def run_in_turns(self) -> Any:
        """With blocking calls only, one direction after another."""
        for flow in self._flows:
            tag = self._first_tag + flow.number
            try:
                edge, halo = self._cells[flow.edge], self._cells[flow.halo]
                send_recv(self._comm, edge, flow.dest, flow.source, tag, out=halo)
            except MismatchError:
                self._note_misfit(flow, tag)
        return self.wait()

    def start(self) -> None:
        """An edge that has left at once waits for its receiver at no cost. Only if one has not are the
        receives posted, which sets a thread to work."""
        for flow in self._flows:
            tag = self._first_tag + flow.number
            if flow.dest is not NO_RANK:
                sent = send(self._comm, self._cells[flow.edge], flow.dest, tag, async_op=True)
                if not sent.done():
                    self._sends.append(sent)
            if flow.source is not NO_RANK:
                self._awaited[tag] = flow, None
        if self._sends:
            self._parts()

    def _parts(self) -> list[Handle[Any]]:
        parts = self._sends[:]
        for tag, (flow, handle) in self._awaited.items():
            handle = handle or recv(self._comm, flow.source, tag, out=self._cells[flow.halo], async_op=True)
            self._awaited[tag] = flow, handle
            parts.append(handle)
        return parts

    def wait(self) -> Any:
        for tag, (flow, handle) in list(self._awaited.items()):
            try:
                if handle:
                    handle.wait()
                else:
                    recv(self._comm, flow.source, tag, out=self._cells[flow.halo])
            except MismatchError:
                self._note_misfit(flow, tag)
            del self._awaited[tag]
        for sent in self._sends:
            sent.wait()
        if self._error:
            raise self._error
        return self._x

    def _note_misfit(self, flow: _Flow, tag: int) -> None:
        sent = _take(self._comm, flow.source, tag)
        if isinstance(sent, str):
            text = f"rank {flow.source} passed invalid arguments: {sent}"
        else:
            text = (
                f"rank {flow.source} sent {_describe(sent)} for a halo that is "
                f"{_describe(self._cells[flow.halo])} on rank {self._comm.rank}. Neighbours must agree on "
                "the dtype, the width, and the lengths of the side that they share"
            )
        self._error = self._error or in_call(_CALL, MismatchError(text))


def _take(comm: Communicator, source: Peer, tag: int) -> Any:
    """A neighbour's edge, or else the text of its error."""
    try:
        return recv(comm, source, tag)
    except MismatchError:
        return recv_object(comm, source, tag)


def _describe(cells: Any) -> str:
    if is_tensor(cells):
        return str(wrap(cells))
    return f"({', '.join(f'{name}: {wrap(field)}' for name, field in cells.items())})"


def _writable(x: Any, name: str) -> Any:
    if type(x) is np.ndarray and x.flags.carray:
        dtype_of(x.dtype)
        return x
    wrap(x, name).check_writable(name)
    return x.detach() if is_torch(x) else x


def _placed(plan: _Plan, wrapped: set[int], axes: int, shape: Shape, width: int) -> _Plan:
    """The plan with its slices, which are the same for every shape that has room for that width."""
    checked_int("width", width, 0)
    if len(shape) < axes:
        raise UsageError(f"x has {len(shape)} axes, but the grid has {axes}")
    for axis, length in enumerate(shape[:axes]):
        least = width * (3 if any(flow.steps[axis] for flow in plan.own + plan.flows) else 2)
        if length < least:
            raise UsageError(
                f"x has {length} cells along axis {axis}, but halos of width {width} and the cells that fill "
                f"the neighbours' take {least}"
            )
    edges = {-1: slice(width, 2 * width), 1: slice(-2 * width, -width)}
    halos = {-1: slice(-width, None if width else 0), 1: slice(width)}

    def place(flow: _Flow) -> _Flow:
        across = [slice(None) if axis in wrapped else slice(width, -width or None) for axis in range(axes)]
        edge, halo = (tuple(map(sides.get, flow.steps, across)) for sides in (edges, halos))
        return flow._replace(edge=edge, halo=halo)

    flows = list(map(place, plan.flows))
    longest = max((np.broadcast_to(0, shape)[flow.edge].size for flow in flows), default=0)
    return _Plan(list(map(place, plan.own)), flows, longest)
