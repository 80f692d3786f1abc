"""send_object and recv_object."""

from functools import partial
from pickle import PickleBuffer, dumps
from typing import Any, Literal, overload

from collectives.comm._api.base import Communicator, Timeout, is_from_signal_handler
from collectives.comm._api.group import EndedHandle, Handle, WorkQueue

from . import pickling
from .general_messages import receive, send_pieces
from .header import OBJECT, Header
from .parcels import LONG_BYTES, pieces_of_object, pieces_of_pickle
from .peers import NO_RANK, Peer
from .receiving import Status
from .recipes import DECLINED, Fields, fast_path_of, with_fast_path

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
    if dest is NO_RANK:
        return EndedHandle() if async_op else None
    try:
        data = dumps(obj, 5, buffer_callback=_refuse_if_long)
    except Exception as error:  # the general path pickles again, and says if something is wrong
        if not isinstance(error, BufferError) and is_from_signal_handler(error):
            raise
        return send_pieces("send_object", comm, partial(pieces_of_object, obj), dest, tag, async_op)
    if (sent := _send_short(comm, data, dest, tag, async_op)) is not DECLINED:
        return sent
    return send_pieces(
        "send_object", comm, lambda queue, tag: pieces_of_pickle(data, [], tag), dest, tag, async_op
    )


def _refuse_if_long(buffer: PickleBuffer) -> bool:
    if buffer.raw().nbytes >= LONG_BYTES:
        raise BufferError("the array is better sent from where it lies")
    return True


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
    return receive("recv_object", comm, source, tag, None, timeout, async_op, return_status)


# To the fast path, a pickle that leaves no array out is a tensor of bytes.


@fast_path_of("send_object", lambda comm, queue: {"header": _HEADER})
def _send_short(comm: Communicator, x: bytes, dest: Any, tag: Any, async_op: bool) -> Any:
    return DECLINED


def _receiving(comm: Communicator, queue: WorkQueue, timeout: Any) -> Fields | None:
    fields = {"prototype": {_HEADER: b""}.get, "status_type": Status, **pickling.FOR_RECIPES}
    return fields if timeout in (..., None) else None


recv_object = with_fast_path(recv_object, _receiving)
