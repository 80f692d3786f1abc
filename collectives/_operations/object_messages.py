"""send_object and recv_object. On the fast path, a pickle is a tensor of bytes with an object's header."""

from typing import Any, Literal, overload

import numpy as np

from collectives.comm._api.base import Bytes, Communicator, Timeout, UsageError, named
from collectives.comm._api.group import EndedHandle, Handle, WorkQueue, queue_of

from . import messages, parcels, pickling
from .header import OBJECT, Header
from .messages import NO_RANK, Peer
from .receiving import Status
from .recipes import Fields, fast_path_of

_HEADER = Header.of_parcel((), OBJECT, b"")


@overload
def send_object(
    comm: Communicator, obj: object, dest: Peer, tag: int = 0, *, async_op: Literal[False] = False
) -> None: ...
@overload
def send_object(
    comm: Communicator, obj: object, dest: Peer, tag: int = 0, *, async_op: Literal[True]
) -> Handle[None]: ...
def send_object(comm: Communicator, obj: object, dest: Peer, tag: int = 0, *, async_op: bool = False) -> Any:
    """Send `obj` as a pickle. Its long NumPy arrays are not copied into that, and may be reused on return,
    or once the handle is done."""
    queue = queue_of(comm, "send_object")
    if dest is NO_RANK:
        return EndedHandle() if async_op else None
    try:
        data, arrays = parcels.pickle_of(obj, queue)
    except UsageError as error:
        named("send_object", error)
        raise
    if arrays:
        return _send_parcel(comm, data, arrays, dest, tag, async_op)
    return _send_pickle(comm, np.frombuffer(data, np.uint8), dest, tag, async_op)


def _send_parcel(
    comm: Communicator, data: Any, arrays: list[memoryview], dest: Any, tag: Any, async_op: bool
) -> Any:
    return messages.send_pieces(
        "send_object", comm, lambda queue, tag: parcels.pieces_of(data, arrays, tag), dest, tag, async_op
    )


def _sending(comm: Communicator, queue: WorkQueue) -> Fields:
    return {"header": _HEADER}


@fast_path_of("send_object", _sending)
def _send_pickle(comm: Communicator, x: Bytes, dest: Any, tag: Any, async_op: bool) -> Any:
    return _send_parcel(comm, x, [], dest, tag, async_op)


def recv_object(
    comm: Communicator,
    source: Peer | None,
    tag: int | None = 0,
    *,
    timeout: Timeout = ...,
    async_op: bool = False,
    return_status: bool = False,
) -> Any:
    """The oldest object from `source` with this tag. The options are those of `recv`."""
    taken = None
    try:
        if not async_op and (taken := _take_pickle(comm, source, tag, timeout)):
            data, status = taken
            obj = pickling.loads(data, status.source)
            return (obj, status) if return_status else obj
    except BaseException as error:
        if taken and not pickling.is_from_unpickling(error):  # an interrupt has lost the message
            queue_of(comm).fail(error)
        raise
    return messages.receive("recv_object", comm, source, tag, None, timeout, async_op, return_status)


def _receiving(comm: Communicator, queue: WorkQueue, timeout: Any) -> Fields | None:
    prototypes = {_HEADER: np.empty((), np.uint8)}
    return {"prototype": prototypes.get, "status_type": Status} if timeout in (..., None) else None


@fast_path_of("recv_object", _receiving)
def _take_pickle(
    comm: Communicator, source: Any, tag: Any, timeout: Any, return_status: bool = True
) -> tuple[Bytes, Status] | None:
    return None
