"""The ways to run a case: with this package, with the MPI library's own calls, and with torch's Gloo."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import collectives as cc
from collectives.comm._api.group import Backend

from .workloads import Array, Case, spoiled

LIBRARIES = ("numpy", "shared", "torch", "cupy")


class Trial(NamedTuple):
    """`read` turns what `call` returns into the result, in host memory."""

    call: Callable[[], Any]
    read: Callable[[Any], Array | None]


#: Makes a trial from an input and an output buffer, which are the same for an operation in place.
Contender = Callable[[Array, Array], Trial]


class Unsupported(Exception):
    """A rival cannot run this case. Every rank raises it."""


def prepare(contender: Contender, case: Case, count: int, expected: Array) -> Trial:
    x = case.input(count)
    return contender(x, x if case.workload.in_place else spoiled(expected))


def count_wrong(comm: cc.Communicator, contender: Contender, case: Case, count: int) -> int:
    """Collective: run the case once on fresh buffers, and count the wrong elements on all ranks."""
    expected = case.expected(count)
    call, read = prepare(contender, case, count, expected)
    wrong = case.wrong(read(call()), expected)
    return sum(cc.all_gather_object(comm, wrong))  # not by a reduction, which is what is in doubt


def require(comm: cc.Communicator, module: str, option: str, extra: str) -> None:
    """Collective: import a module on every rank, or refuse on all."""
    problem = None
    try:
        import_module(module)
    except ImportError as error:
        problem = f"{error} on rank {comm.rank}"
    if problem := next(filter(None, cc.all_gather_object(comm, problem)), None):
        raise cc.UsageError(
            f"{option} needs {module} ({problem}): pip install 'tensor-collectives[{extra}]'."
        )


def ours(comm: Backend, case: Case, library: str, algorithm: str | None = None) -> Contender:
    operation = case.operation
    options: dict[str, Any] = {"algorithm": algorithm} if algorithm else {}
    arguments: list[Any] = [case.op] * case.workload.reduces + [case.root] * case.workload.rooted
    if operation == "send_recv":
        arguments = [case.dest, case.source]

    def bind(x: Array, out: Array) -> Trial:
        if operation == "barrier":
            return Trial(partial(cc.barrier, comm), _to_host)
        data = None if operation == "scatter" and comm.rank != case.root else _place(comm, library, x)
        takes_out = operation in ("reduce_scatter", "all_gather", "send_recv")
        keywords = options | ({"out": _place(comm, library, out)} if takes_out else {})
        return Trial(partial(getattr(cc, operation), comm, data, *arguments, **keywords), _to_host)

    return bind


def _place(comm: Backend, library: str, array: Array) -> Any:
    if library == "shared":
        shared = cc.shared_zeros(comm, array.shape, array.dtype)
        shared[...] = array
        return shared
    if library == "torch":
        from collectives._arrays.torch_common import from_array

        return from_array(array).to(comm.device)
    if library == "cupy":
        import cupy

        return cupy.asarray(array.view(np.uint8)).view(array.dtype)
    return array


def _to_host(result: Any) -> Array | None:
    if result is None or isinstance(result, np.ndarray):
        return result
    if hasattr(result, "cpu"):
        from collectives._arrays.torch import as_array
        from collectives._arrays.torch_common import dtype_of_torch

        return as_array(result.cpu(), dtype_of_torch(result.dtype))
    array: Array = result.view(np.uint8).get().view(result.dtype)
    return array


@contextmanager
def mpi(comm: Backend, case: Case) -> Iterator[Contender]:
    from collectives.comm._api.backends import facts, raw_call

    if reason := next(filter(None, cc.all_gather_object(comm, facts.why_not_mpi_world(comm))), None):
        raise Unsupported(reason)
    if case.op == "mean":
        raise Unsupported("MPI has no mean")
    if case.op and case.dtype.narrow:
        raise Unsupported(f"MPI does not reduce {case.dtype}")
    yield lambda x, out: Trial(raw_call(case.operation, x, out, case.op, case.root), lambda _: out)


@contextmanager
def gloo(comm: Backend, case: Case) -> Iterator[Contender]:
    require(comm, "torch", "--compare gloo", "torch")
    import torch.distributed as dist
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    name = cc.broadcast_object(comm, socket.gethostname() if comm.local_size < comm.size else "localhost")
    if not all(cc.all_gather_object(comm, _resolves(name))):
        raise Unsupported(f"Gloo meets at {name}, a name that not every host can resolve")
    store = TCPStore(name, 0, comm.size, True, wait_for_workers=False) if comm.rank == 0 else None
    port = cc.broadcast_object(comm, store.port if store else None)
    store = store or TCPStore(name, port, comm.size, False)
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)
    try:
        contender = partial(_gloo_trial, case)
        try:
            count_wrong(comm, contender, case, case.count(1))
        except (RuntimeError, TypeError, ValueError) as error:  # torch has no list of what Gloo takes
            raise Unsupported(f"Gloo refuses it ({str(error).splitlines()[0]})") from None
        yield contender
    finally:
        dist.destroy_process_group()


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except OSError:
        return False


def _gloo_trial(case: Case, x: Array, out: Array) -> Trial:
    import torch.distributed as dist

    from collectives._arrays.torch_common import from_array

    # As bytes, Gloo moves every dtype.
    data, result = (from_array(array if case.op else array.view(np.uint8)) for array in (x, out))
    op = getattr(
        dist.ReduceOp, {"prod": "PRODUCT", "mean": "AVG"}.get(case.op or "", case.op or "sum").upper()
    )
    root, is_root = case.root, case.rank == case.root
    whole = result if case.operation == "gather" else data
    shares = list(whole.chunk(case.size)) if is_root else None

    def send_recv() -> None:
        if case.size == 1:
            raise ValueError("a rank cannot send to itself")
        for request in (dist.irecv(result, case.source), dist.isend(data, case.dest)):
            assert request
            request.wait()

    # Older versions of torch have only the second names, which newer ones deprecate.
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    calls: dict[str, Callable[[], Any]] = {
        "all_reduce": partial(dist.all_reduce, data, op),
        "broadcast": partial(dist.broadcast, data, root),
        "reduce_scatter": partial(reduce_scatter, result, data, op),
        "all_gather": partial(all_gather, result, data),
        "all_to_all": partial(dist.all_to_all_single, result, data),
        "reduce": partial(dist.reduce, data, root, op),
        "gather": partial(dist.gather, data, shares, root),
        "scatter": partial(dist.scatter, result, shares, root),
        "send_recv": send_recv,
        "barrier": dist.barrier,
    }
    return Trial(calls[case.operation], lambda _: x if case.operation == "reduce" and is_root else out)


RIVALS = {"mpi": mpi, "gloo": gloo}
