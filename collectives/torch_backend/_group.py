"""The process group: torch's method names, and the choice of the thread that runs a call."""

# torch's stubs overload each method with forms that `torch.distributed` itself never calls.
# mypy: disable-error-code="override, assignment"

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions, HashStore, PrefixStore, Store
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from collectives._arrays.torch_streams import stream_of
from collectives._dynamo import shield
from collectives._operations import copies
from collectives.comm._api.base import DistributedError, GpuWork, UsageError
from collectives.comm._api.group import Backend, communicator_for, wait_for_stream

from . import _copies, _lightning, _messages, _reductions
from ._checks import agree
from ._dispatcher import attach_backend
from ._identity import Identity
from ._options import Options, read_options
from ._reductions import all_reduce_plain
from ._tracers import is_observed, refuse_tracers
from ._work import Background, Finished, QuicklyFinished, in_backward, profiled, seconds_of

Tensors = list[Tensor]

_NO_TIMEOUT = timedelta(0)  # or less


def _listed(*values: Any) -> Tensors:
    """The tensors among the values, however deep in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _listed(*value)
    return found


def _awaited(value: Any) -> Any:
    """The result of a functional collective is a wrapper round a tensor that may not be filled yet."""
    if isinstance(value, list):
        return [_awaited(item) for item in value]
    if isinstance(value, AsyncCollectiveTensor):
        return value.trigger_wait()  # type: ignore[no-untyped-call]
    return value


def _barrier_behind_gpu(comm: Backend, on_gpu: Tensor) -> None:
    """As on torch's NCCL, no rank leaves before every rank's current stream has caught up."""
    stream = stream_of(on_gpu)
    assert stream
    wait_for_stream(stream)
    copies.barrier(comm)


class Group(Identity):
    def __init__(
        self, comm: Backend, store: Store, owns_comm: bool, name: str = "", description: str = ""
    ) -> None:
        super().__init__(comm, store, name, description)
        self._owns_comm = owns_comm
        self._backend = attach_backend(self)
        self._receives: WeakSet[Any] = WeakSet()  # handles; the communicator keeps the open ones alive
        self._background_thread: threading.Thread | None = None

    @shield
    def _run(
        self, call: str, results: Any, options: Options, body: Callable[..., object], *args: Any
    ) -> dist.Work:
        """Run `body(comm, *args)`, which fills `results`."""
        refuse_tracers(call)
        comm, tensors, seconds = self._comm, _listed(results), seconds_of(options.timeout)
        queue = self._rank_group.queue
        self._collectives_started += 1
        if any(isinstance(x, FakeTensor) for x in tensors):  # a dry run, which one rank may make alone
            return Finished(tensors)
        if tensors and all(x.is_meta for x in tensors):  # nothing moves, if no rank has data
            body, args = agree, (f"{call} on the meta device", {})
        arguments = _awaited(list(args))
        with profiled(call, used := _listed(arguments)):
            on_devices = [x for x in used if not (x.is_cpu or x.is_meta)] if options.async_op else []
            if options.async_op and self._overlaps(on_devices):
                self._rank_group.check(call)
                gpu_work = GpuWork()
                for x in on_devices:
                    gpu_work.take_over(stream_of(x), x)  # type: ignore[type-var]
                shares_core = in_backward()  # which goes on computing, so this call must not spin

                def later() -> None:
                    self._background_thread = threading.current_thread()
                    self._rank_group.share_core(shares_core)
                    try:
                        queue.within(seconds or ..., body, comm, *arguments)
                    finally:
                        self._rank_group.share_core(False)

                submit = partial(queue.submit, gpu_work=gpu_work)
                return Background(tensors, submit, partial(queue.errors.watch, later), gpu_work)
            if not queue.idle:
                queue.drain()
            queue.within(seconds or ..., body, comm, *arguments)
        return Finished(tensors)

    def _overlaps(self, on_devices: Tensors) -> bool:
        """Whether a call that may run in the background should."""
        comm = self._comm
        if threading.current_thread() is self._background_thread:
            return False
        if streams := [stream_of(x) for x in on_devices]:
            # mps has no streams. During a graph's capture, the blocking form makes all ranks raise.
            return all(stream and not stream.is_capturing() for stream in streams)
        if comm.size == 1:
            return False
        # On one host a reduction is all CPU work, which a second thread only slows. Backward can afford
        # to wait for its peers; other code may have to move on before they can come.
        return not (comm.local_size == comm.size and in_backward())

    @shield
    def allreduce(self, tensors: Tensors, opts: Any = None, *args: Any, **named: Any) -> dist.Work:
        # The commonest call needs none of `_run`, which takes many times as long as a short all_reduce.
        if (
            type(opts) is AllreduceOptions
            and not (getattr(opts, "asyncOp", True) or opts.timeout > _NO_TIMEOUT or is_observed())
            and type(tensors) is list
            and len(tensors) == 1
            and all_reduce_plain(self._comm, tensors[0], hash(opts.reduceOp)) is not None
        ):
            self._collectives_started += 1
            work: Finished = QuicklyFinished()
            work._tensors = tensors
            return work
        options = read_options(opts, *args, **named)
        return self._run("all_reduce", tensors, options, _reductions.all_reduce, tensors, options.op)

    def allreduce_coalesced(self, tensors: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run(
            "all_reduce", tensors, options, _reductions.all_reduce_coalesced, tensors, options.op
        )

    def reduce(self, tensors: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("reduce", tensors, options, _reductions.reduce, tensors, options.op, options.root)

    def reduce_scatter(self, outs: Tensors, parts: list[Tensors], *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run(
            "reduce_scatter", outs, options, _reductions.reduce_scatter, outs, _listed(parts), options.op
        )

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run(
            "reduce_scatter", out, options, _reductions.reduce_scatter_single, out, x, options.op
        )

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, *args: Any, **named: Any
    ) -> dist.Work:
        options = read_options(*args, **named)
        return self._run(
            "reduce_scatter", outs, options, _reductions.reduce_scatter_coalesced, outs, xs, options.op
        )

    def broadcast(self, tensors: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("broadcast", tensors, options, _copies.broadcast, tensors, options.root)

    def allgather(self, outs: list[Tensors], tensors: Tensors, *args: Any, **named: Any) -> dist.Work:
        _lightning.check_strategy()  # DDP's constructor begins with this call
        options = read_options(*args, **named)
        return self._run("all_gather", outs, options, _copies.all_gather, _listed(outs), tensors)

    def allgather_coalesced(self, outs: list[Tensors], xs: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("all_gather", outs, options, _copies.all_gather_coalesced, outs, xs)

    def all_gather_single(self, out: Tensor, x: Tensor, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("all_gather", out, options, _copies.all_gather_single, out, x)

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("all_gather", outs, options, _copies.all_gather_single_coalesced, outs, xs)

    def gather(self, outs: list[Tensors], tensors: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run(
            "gather", outs or tensors, options, _copies.gather, _listed(outs), tensors, options.root
        )

    def gather_single(self, out: Tensor, x: Tensor, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("gather", out, options, _copies.gather_single, out, x, options.root)

    def scatter(self, outs: Tensors, parts: list[Tensors], *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("scatter", outs, options, _copies.scatter, outs, _listed(parts), options.root)

    def alltoall(self, outs: Tensors, xs: Tensors, *args: Any, **named: Any) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("all_to_all", outs, options, _copies.all_to_all, outs, xs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_splits: list[int], splits: list[int], *args: Any, **named: Any
    ) -> dist.Work:
        options = read_options(*args, **named)
        return self._run("all_to_all", out, options, _copies.all_to_all_single, out, x, out_splits, splits)

    # The names in other versions of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single

    def barrier(self, *args: Any, **named: Any) -> dist.Work:
        _lightning.check_strategy()
        options, device = read_options(*args, **named), self._comm.device
        if device == "cpu" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return self._run("barrier", [], options, copies.barrier)
        # Without NCCL, the program may have moved to another GPU since the group was made.
        on_gpu = torch.empty(0, device=device if self._comm.backend == "nccl" else "cuda")
        return self._run("barrier", [], options, _barrier_behind_gpu, on_gpu)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier here names all the missing ranks."""
        self._run("barrier", [], Options(timeout=timeout, async_op=False), copies.barrier)

    def send(self, tensors: Tensors, dest: int, tag: int) -> dist.Work:
        refuse_tracers("send")
        with profiled("send", tensors):
            return _messages.send(self._comm, _awaited(tensors), dest, tag)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> dist.Work:
        refuse_tracers("recv")
        with profiled("recv", tensors):
            receive = _messages.recv(self._comm, _awaited(tensors), source, tag)
        self._receives.add(receive.handle)
        return receive

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def subgroup(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        **for_other_backends: object,
    ) -> "Group | None":
        """The group of `ranks`, or None on any other rank."""
        comm, name = self._comm, group_name or ""
        if comm.rank not in ranks:
            return None
        given = None if timeout == dist.default_pg_timeout else seconds_of(timeout)
        group = self._rank_group.subgroup([int(rank) for rank in ranks], given or self._rank_group.timeout)
        child = communicator_for(type(comm), group)
        return Group(child, PrefixStore(f"{name}/", self._store), True, name, group_desc or "undefined")

    # From 2.13, torch hands every `new_group` to the default group's method of that name.
    new_group = split_group = subgroup

    def set_timeout(self, timeout: timedelta) -> None:
        self._rank_group.queue.drain()
        self._rank_group.timeout = seconds_of(timeout)

    def shutdown(self) -> None:
        if self._owns_comm:
            self._store = HashStore()  # the group may live on, and torch's store holds a port or a file
            self._comm.close()
        else:
            self._rank_group.finish_background_calls()
        for receive in list(self._receives):
            receive.cancel(UsageError("recv: its process group has been destroyed"))

    def abort(self) -> None:
        error = DistributedError("the process group was aborted")
        self._rank_group.drop_background_calls(error)
        self._rank_group.fail(error)
        self.shutdown()
