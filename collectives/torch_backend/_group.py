"""The process group: torch's method names and options, and the choice of the thread that runs a call."""

# torch's stubs overload each method with forms that `torch.distributed` itself never calls.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

import collectives as cc
from collectives.comm._backend import Backend
from collectives.comm._errors import DistributedError
from collectives.comm._subgroup import subgroup

from . import _copies, _reductions
from ._messages import Messages
from ._work import Background, Finished, in_backward, seconds_of

NAME = "collectives"

Tensors = list[Tensor]


def _listed(tensors: Any) -> Tensors:
    """The tensors of one tensor, a list, or a list of lists."""
    if isinstance(tensors, Tensor):
        return [tensors]
    return [x for item in tensors for x in (item if isinstance(item, list) else [item])]


def _op(opts: Any) -> Any:
    """In torch's short forms, the op or the root stands in place of the options."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> Any:
    return 0 if opts is None else getattr(opts, "rootRank", opts)


class Group(dist.ProcessGroup):
    def __init__(self, comm: Backend, owns_comm: bool, name: str = "", description: str = "") -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._comm, self._owns_comm = comm, owns_comm
        self._name, self._description = name, description
        self._messages = Messages(comm)
        self._background_thread: threading.Thread | None = None

    def _run(self, results: Any, opts: Any, body: Callable[..., object], *args: Any) -> dist.Work:
        """Run `body(comm, *args)`, which fills `results`."""
        comm, tensors = self._comm, _listed(results)
        seconds = seconds_of(getattr(opts, "timeout", None))
        if getattr(opts, "asyncOp", True) and self._overlaps(tensors):
            comm._presence.check(body.__name__)

            def later() -> None:
                self._background_thread = threading.current_thread()
                self._within(seconds, body, args)

            return Background(tensors, comm._calls.submit, later)
        if not comm._calls.idle:
            comm.sync()
        self._within(seconds, body, args)
        return Finished(tensors)

    def _overlaps(self, tensors: Tensors) -> bool:
        """Whether a call that may run in the background should."""
        comm = self._comm
        if comm.size == 1 or threading.current_thread() is self._background_thread:
            return False
        if any(x.is_cuda for x in tensors):  # it belongs on the caller's stream
            return False
        # On one host a reduction is all CPU work, which a second thread only slows. Backward can afford
        # to wait for its peers; other code may have to move on before they can come.
        return not (comm.local_size == comm.size and in_backward())

    def _within(self, seconds: float | None, body: Callable[..., object], args: Sequence[Any]) -> None:
        rounds = self._comm._rounds
        usual, rounds.timeout = rounds.timeout, seconds or rounds.timeout
        try:
            body(self._comm, *args)
        finally:
            rounds.timeout = usual

    def allreduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run(tensors, opts, _reductions.all_reduce, tensors, _op(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run(tensors, opts, _reductions.all_reduce_coalesced, tensors, _op(opts))

    def reduce(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
        return self._run(tensors, opts, _reductions.reduce, tensors, op, _root(opts))

    def reduce_scatter(self, outs: Tensors, parts: list[Tensors], opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _reductions.reduce_scatter, outs, _listed(parts), _op(opts))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> dist.Work:
        return self._run(out, opts, _reductions.reduce_scatter_single, out, x, _op(opts))

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _reductions.reduce_scatter_coalesced, outs, xs, _op(opts))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run(tensors, opts, _copies.broadcast, tensors, _root(opts))

    def allgather(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _copies.all_gather, _listed(outs), tensors)

    def allgather_coalesced(self, outs: list[Tensors], xs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _copies.all_gather_coalesced, outs, xs)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> dist.Work:
        return self._run(out, opts, _copies.all_gather_single, out, x)

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _copies.all_gather_single_coalesced, outs, xs)

    def gather(self, outs: list[Tensors], tensors: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs or tensors, opts, _copies.gather, _listed(outs), tensors, _root(opts))

    def scatter(self, outs: Tensors, parts: list[Tensors], opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _copies.scatter, outs, _listed(parts), _root(opts))

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(outs, opts, _copies.all_to_all, outs, xs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], opts: Any = None
    ) -> dist.Work:
        return self._run(out, opts, _copies.all_to_all_single, out, x, out_splits, splits)

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run([], opts, cc.barrier)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier here names all the missing ranks."""
        cc.barrier(self._comm, timeout=... if timeout is None else timeout.total_seconds())

    def send(self, tensors: Tensors, dest: int, tag: int) -> dist.Work:
        return self._messages.send(tensors, dest, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> dist.Work:
        return self._messages.recv(tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._messages.recv(tensors, None, tag)

    def new_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        pg_options: object = None,
        group_name: str = "",
        group_desc: str | None = None,
    ) -> "Group | None":
        """torch hands every `new_group` to the default group's method of this name, whatever its back end."""
        comm = self._comm
        if comm.rank not in ranks:
            return None
        given = None if timeout == dist.default_pg_timeout else seconds_of(timeout)
        child = subgroup(comm, [int(rank) for rank in ranks], given or comm._presence.timeout)
        return Group(child, True, group_name, group_desc or "undefined")

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.sync()
        self._comm._presence.timeout = self._comm._rounds.timeout = seconds_of(timeout)

    def shutdown(self) -> None:
        self._messages.close()
        if self._owns_comm:
            self._comm.close()
        else:
            self._comm.sync()

    def abort(self) -> None:
        self._comm._presence.fail(DistributedError("the process group was aborted"))
        self.shutdown()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
