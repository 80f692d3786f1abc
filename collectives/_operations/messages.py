"""send, recv, send_recv and probe."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from collectives._arrays import wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._base.arguments import checked_rank, checked_tag, checked_timeout
from collectives.comm._base.buffer import Buffer
from collectives.comm._base.counters import Entry, running
from collectives.comm._base.errors import MismatchError
from collectives.comm._group.agreement import format_tensor
from collectives.comm._group.work_queue import WorkQueue, named
from collectives.comm.protocol import Communicator, Envelope, Timeout

from .header import ON_DEVICE, Header
from .placement import DEVICE, placement
from .runner import queue_of


def send(comm: Communicator, x: Any, dest: int, tag: int = 0) -> None:
    """Send `x` with its shape, dtype and library. It may be reused on return."""
    _counted("send", _send, comm, x, dest, tag)


def recv(comm: Communicator, source: int, tag: int = 0, *, out: Any = None, timeout: Timeout = ...) -> Any:
    """The oldest message from `source` with this tag: as a new tensor, or in `out`, which must match it."""
    return _counted("recv", _recv, comm, source, tag, out, timeout)


def send_recv(comm: Communicator, x: Any, dest: int, source: int, tag: int = 0, *, out: Any = None) -> Any:
    """Send `x` to `dest` while receiving from `source`, as rings and halos do. `out` may be `x`."""
    return _counted("send_recv", _send_recv, comm, x, dest, source, tag, out)


def probe(
    comm: Communicator, source: int | None = None, tag: int | None = None, *, timeout: Timeout = ...
) -> tuple[int, int]:
    """Wait for a message and return its (source, tag), without receiving it. None matches any."""
    found: tuple[int, int] = _counted("probe", _probe, comm, source, tag, timeout)
    return found


def _counted(call: str, body: Callable[..., tuple[Any, int]], comm: Communicator, *args: Any) -> Any:
    queue = queue_of(comm, call)
    counters = queue.counters
    recorder = counters.recorder
    entry = Entry(call) if recorder else None
    running.operation = counters, entry
    try:
        result, nbytes = body(comm, queue, entry, *args)
        counters.count(call, nbytes)
        counters.paths[queue.message_path] += 1
        if entry:
            entry.nbytes, entry.path = nbytes, queue.message_path
        return result
    except Exception as error:
        counters.failures[type(error).__name__] += 1
        if entry:
            entry.failed = True
        raise named(call, error) from error.__cause__
    finally:
        if entry and recorder:
            entry.end = perf_counter()
            recorder(entry)


def _outgoing(queue: WorkQueue, tensor: Tensor) -> Buffer:
    return tensor.read(placement(queue, tensor) == DEVICE)


def _send(
    comm: Communicator, queue: WorkQueue, entry: Entry | None, x: Any, dest: Any, tag: Any
) -> tuple[None, int]:
    tensor, dest, tag = wrap(x), checked_rank("dest", dest, comm.size), checked_tag(tag)
    data = _outgoing(queue, tensor)
    comm.send(Header.pack(tensor), data, dest, tag, None)
    return None, data.nbytes


def _target(queue: WorkQueue, out: Any) -> Tensor | None:
    if out is None:
        return None
    tensor = wrap(out, "out")
    tensor.check_writable("out")
    placement(queue, tensor)
    return tensor


def _receive(
    comm: Communicator,
    queue: WorkQueue,
    entry: Entry | None,
    source: int,
    tag: int,
    out: Tensor | None,
    timeout: Timeout,
) -> tuple[Any, int]:
    target: Tensor
    buffer: Buffer

    def accept(envelope: Envelope) -> Buffer:
        nonlocal target, buffer
        if entry:
            entry.met = perf_counter()
        header = Header.unpack(envelope.header)
        if header.nbytes != envelope.nbytes:
            raise MismatchError(
                f"recv: rank {source} sent {envelope.nbytes} bytes under a header of {header.nbytes}"
            )
        if out and (out.shape != header.shape or out.dtype is not header.dtype):
            raise MismatchError(
                f"recv: rank {source} sent {format_tensor(header.dtype, header.shape)} (tag {tag}), but rank "
                f"{comm.rank}'s out is {out}. The message is still there: pass an out that matches, or none"
            )
        target = out or header.allocate(comm)
        buffer = target.reserve(header.device_kind == ON_DEVICE and placement(queue, target) == DEVICE)
        return buffer

    nbytes = comm.recv(source, tag, accept, timeout).nbytes
    target.commit(buffer)
    return target.source, nbytes


def _recv(
    comm: Communicator, queue: WorkQueue, entry: Entry | None, source: Any, tag: Any, out: Any, timeout: Any
) -> tuple[Any, int]:
    source, tag = checked_rank("source", source, comm.size), checked_tag(tag)
    timeout = timeout if timeout is ... else checked_timeout(timeout)
    return _receive(comm, queue, entry, source, tag, _target(queue, out), timeout)


def _send_recv(
    comm: Communicator,
    queue: WorkQueue,
    entry: Entry | None,
    x: Any,
    dest: Any,
    source: Any,
    tag: Any,
    out: Any,
) -> tuple[Any, int]:
    tensor, target, tag = wrap(x), _target(queue, out), checked_tag(tag)
    dest, source = checked_rank("dest", dest, comm.size), checked_rank("source", source, comm.size)
    if target is None:
        tensor.check_detached()
    data = _outgoing(queue, tensor)
    if target and target.may_overlap(tensor):
        data = data.copy()
    received: list[tuple[Any, int]] = []

    def receive() -> None:
        received.append(_receive(comm, queue, entry, source, tag, target, ...))

    comm.send(Header.pack(tensor), data, dest, tag, receive)
    result, nbytes = received[0]
    return result, nbytes + data.nbytes


def _probe(
    comm: Communicator, queue: WorkQueue, entry: Entry | None, source: Any, tag: Any, timeout: Any
) -> tuple[tuple[int, int], int]:
    source = None if source is None else checked_rank("source", source, comm.size)
    tag = None if tag is None else checked_tag(tag)
    envelope = comm.recv(source, tag, lambda _: None, timeout if timeout is ... else checked_timeout(timeout))
    if entry:
        entry.met = perf_counter()
    return (envelope.source, envelope.tag), 0
