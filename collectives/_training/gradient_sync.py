"""GradientSync.

A step ends with a round in which the ranks say how much they weigh and which gradients they have. The
gradients that no bucket holds are then reduced where they lie. On one host that is all of them, since
copying a fresh gradient into shared memory costs as much as streaming it through the slots.
"""

import warnings
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from collectives._dynamo import shield
from collectives._operations.objects import all_gather_object
from collectives._operations.runner import collective, refuse_in_background
from collectives._operations.shards import all_gather
from collectives._operations.shared import shared_zeros
from collectives.comm._api.base import (
    Communicator,
    DistributedError,
    MismatchError,
    UsageError,
    checked_int,
    in_call,
    may_be_loss,
    named,
)
from collectives.comm._api.group import (
    Backend,
    Signature,
    WorkItem,
    WorkQueue,
    follows_membership,
    group_of,
    queue_of,
)

from .buckets import Bucket, group
from .gradients import (
    ABSENT,
    DENSE,
    average,
    average_in_place,
    gradient_kinds,
    kinds_in,
    kinds_of_result,
    reducer,
)
from .hosts import ByHost
from .model import Model, changed_error
from .overlap import CALL, Overlap
from .replicas import Replicas
from .watch import Watch
from .weighting import ALREADY_MIXED, AMOUNT_BYTES, MEAN, Scaling, is_count, pack_amount, scaling_of

_SUSPECT = 0x80  # added to a gradient's kind if the block may have changed the parameter itself


class GradientSync:
    """Collective: averages the gradients of `model` over the ranks, in every `with sync(...):` block.

    `overlap` reduces buckets of about `bucket_bytes` while backward runs; by default it is on across
    hosts and on GPUs. `compress="bfloat16"` rounds what travels between hosts. With `broadcast_buffers`,
    each block ends by giving all ranks the buffers of the first rank that had data.
    """

    def __init__(
        self,
        comm: Communicator,
        model: torch.nn.Module,
        *,
        overlap: bool | None = None,
        bucket_bytes: int | None = None,
        compress: Literal["bfloat16"] | None = None,
        broadcast_buffers: bool = True,
    ) -> None:
        self._users_comm, self._module = comm, model
        self._options = overlap, bucket_bytes, compress, broadcast_buffers
        self._cleanup = ExitStack()  # of the hooks, which would otherwise outlive this object
        weakref.finalize(self, self._cleanup.close)
        self._users_queue: WorkQueue | None = None  # the one that it has been set up for
        self._overlap: Overlap | None = None
        self._amount: bytes | None = None  # set inside a block
        self._backward_calls = 0  # on the user's communicator, when the block began
        self._closed = self._forgotten = self._told_of_buffers = False
        if follows_membership(comm):  # a newcomer makes it while the other ranks are between two steps
            try:
                self._model = _checked(model, *self._options)[0]
            except UsageError as error:
                raise named(CALL, error) from None
        else:
            self._set_up()
        if comm.rank == 0 and comm.size > 1:
            _warn(self._model.norms.per_rank_warning())
            _warn(self._model.per_rank_warning())

    def _set_up(self) -> None:
        """Collective. It is done again whenever the user's communicator has other ranks."""
        self._unhook()
        comm, (overlap, self._bucket_bytes, compress, _) = self._users_comm, self._options
        self._model, self._on_gpu = collective(CALL, False, _agree, comm, self._module, *self._options)
        private = comm.split(0, comm.rank)
        assert private is not None
        self._comm, self._reduce = private, reducer(private)
        self._comms: list[Communicator | ByHost] = [private]

        hosts = len(group_of(private).ranks.hosts) if isinstance(private, Backend) else 1
        if (
            isinstance(private, Backend)
            and hosts > 1
            and (compress or (hosts < comm.size and not self._on_gpu))
        ):
            self._reduce = by_host = ByHost(private, bool(compress), self._on_gpu)
            self._comms.append(by_host)
        self._wants_buckets = comm.size > 1 and (hosts > 1 or self._on_gpu if overlap is None else overlap)
        if self._on_gpu and self._wants_buckets:
            self._wants_buckets = all(all_gather_object(private, _allows_threads(private, self._model)))

        self._watch = Watch(self._model)
        self._hook((p, self._watch.hook) for p in self._model.parameters if p.requires_grad)
        self._replicas = Replicas(private, self._model.names, self._model.parameters)
        self._users_queue = queue_of(comm)

    def _is_set_up(self) -> bool:
        return self._users_queue is queue_of(self._users_comm)

    def _unhook(self) -> None:
        self._cleanup.close()
        if self._overlap:
            self._overlap.interrupt()
        self._overlap = None

    @shield
    def __call__(self, *, weight: float | None = None, count: float | None = None) -> "_Block":
        """The block for a step's last backward pass. When it ends, every `.grad` is the mean over the ranks.

        With `weight`, it is sum(weight * grad) / sum(weight); with `count`, sum(grad) / sum(count).
        """
        if self._forgotten:
            _warn("the last sync() averaged nothing. Write `with sync():` round the backward pass")
        if not (self._is_set_up() or self._closed):
            self._set_up()
        try:
            block = _Block(self, pack_amount(weight, count, self._model.norms.mix_gradients()))
        except UsageError as error:
            self._model.norms.refuse(CALL, error)
            self._refuse(error)
        self._forgotten = True
        return block

    def close(self) -> None:
        """Remove the hooks and release the private communicator. The model keeps its gradients."""
        self._closed = True
        self._unhook()
        if self._is_set_up():  # a change of ranks closes all communicators
            for each in self._comms:
                each.close()

    def __reduce__(self) -> Any:
        raise UsageError(f"a {CALL} cannot be pickled or copied. It has no state to save: make a new one")

    def _hook(self, hooks: Iterable[tuple[Any, Any]]) -> None:
        for parameter, hook in hooks:
            self._cleanup.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def _begin(self, amount: bytes) -> None:
        self._forgotten = False
        if self._closed:
            raise UsageError(f"{CALL}: it has been closed")
        if self._amount:
            raise UsageError(f"{CALL}: its blocks cannot be nested")
        self._watch.begin()
        self._backward_calls = queue_of(self._users_comm).backward_calls
        if self._overlap:
            self._overlap.begin(amount)
        self._amount = amount

    def _end(self, error: BaseException | None) -> list[str | None]:
        """Returns the warnings, which are issued last so that one that is raised leaves the ranks in step."""
        amount, self._amount = self._amount, None
        assert amount
        if error:
            self._leave_after(error)
            return []
        try:
            self._model.norms.meet(CALL)
        except MismatchError as mismatch:
            self._leave_after(mismatch)
            raise
        gradients: list[Any] = [parameter.grad for parameter in self._model.parameters]
        watch, counted, several = self._watch, is_count(amount), self._comm.size > 1
        try:
            kinds = self._checked_kinds(gradients, several or counted)
        except UsageError as local_error:
            self._refuse(local_error)
        doubts = [watch.edited_gradient() if several else None, watch.divided_again() if counted else None]
        try:
            scaling, suspects = self._average(amount + kinds, gradients)
            if several:
                doubts += self._compare_ranks(scaling, suspects)
            if self._wants_buckets and not self._overlap:
                self._make_buckets()
        except DistributedError as failure:
            in_call(CALL, failure)
            raise
        watch.after_block(counted)
        return doubts

    def _leave_after(self, error: BaseException) -> None:
        will_repeat = follows_membership(self._users_comm) and may_be_loss(error)
        if isinstance(error, Exception) and not will_repeat:
            local_error = UsageError(f"{CALL}: the block raised {type(error).__name__}: {error}")
            if not isinstance(error, DistributedError):  # all ranks meet one of those in the same call
                self._model.norms.refuse(CALL, local_error)
            self._give_up(local_error)
            return
        if self._overlap:
            self._overlap.interrupt()
        if isinstance(self._comm, Backend):  # a process is ending, so nobody may wait for a last word
            group_of(self._comm).close_after(error)

    def _checked_kinds(self, gradients: list[Tensor | None], averaged: bool) -> bytes:
        """The rest of this rank's piggyback, if nothing in the block stands in the way of averaging."""
        model = self._model
        model.check_unchanged()
        self._watch.check_once_each()
        if self._comm.size > 1:
            model.norms.check_torchs_layers()
        kinds = gradient_kinds(model.names, gradients, averaged)
        if self._overlap:
            kinds = self._with_buckets(self._overlap, kinds)
        if averaged and (suspects := self._watch.suspects(kinds)):
            return bytes(kind + _SUSPECT * (index in suspects) for index, kind in enumerate(kinds))
        return kinds

    def _with_buckets(self, overlap: Overlap, kinds: bytes) -> bytes:
        held = bytearray(kinds)
        for index in overlap.views:
            if kinds[index] and not overlap.fits(index):
                raise changed_error(self._model.names[index])
        for index in overlap.taken():
            if kinds[index]:
                name = self._model.names[index]
                raise UsageError(f"the gradient of {name} was set inside the block. Change it afterwards")
            held[index] = DENSE
        return bytes(held)

    def _average(self, note: bytes, gradients: list[Tensor]) -> tuple[Scaling, list[int]]:
        """Returns the scaling, and the parameters that the block may have changed on any rank."""
        comm, overlap = self._comm, self._overlap
        if overlap:
            overlap.finish()
        joined = all_gather(comm, np.frombuffer(note, np.uint8)).tobytes()
        notes = [joined[at : at + len(note)] for at in range(0, len(joined), len(note))]
        scaling = scaling_of(CALL, notes, comm.rank)
        alike, all_dense = joined == note * comm.size, note.count(DENSE, AMOUNT_BYTES) == len(gradients)
        if alike and all_dense and scaling == MEAN and not overlap:
            average(self._reduce, gradients, scaling)
            return scaling, []
        is_suspect, kinds = np.divmod(kinds_in(notes), _SUSPECT)
        wanted = kinds_of_result(kinds)
        if overlap:
            mine = kinds[comm.rank].tolist()
            overlap.hand_out({index for index in overlap.views if wanted[index] and not mine[index]})
            wanted = [ABSENT if index in overlap.views else kind for index, kind in enumerate(wanted)]
        average_in_place(comm, self._reduce, self._model.parameters, wanted, scaling)
        return scaling, np.flatnonzero(is_suspect.any(0)).tolist()

    def _compare_ranks(self, scaling: Scaling, suspects: list[int]) -> list[str | None]:
        """Make the ranks' buffers equal, and check that their parameters are. Returns the warnings."""
        changed = self._model.buffers.broadcast(self._comm, scaling.first_rank)
        if suspects:
            self._replicas.check_changed(suspects)
        doubts = [self._replicas.after_block()]
        if changed and scaling.factor and not self._told_of_buffers:
            self._told_of_buffers = True
            doubts.append(
                f"buffer {changed[0]} differed between ranks, and now has the values of rank "
                f"{scaling.first_rank}. If it follows the data, results depend on the number of ranks"
            )
        if scaling.uneven and queue_of(self._users_comm).backward_calls > self._backward_calls:
            doubts.append(f"the ranks are weighted unequally, but a differentiable call has {ALREADY_MIXED}")
        return doubts

    def _make_buckets(self) -> None:
        """Bucket the dense gradients in the order in which they arrived, on the rank that had the most."""
        parameters = self._model.parameters
        order = max(all_gather_object(self._comm, self._model.indices(self._watch.arrivals)), key=len)
        if order := [index for index in order if _suits_a_bucket(parameters[index])]:
            groups = group(parameters, order, self._bucket_bytes)
            buckets = [Bucket({i: parameters[i] for i in members}, self._zeros) for members in groups]
            self._overlap = Overlap(self._comm, self._reduce, parameters, buckets)
            self._hook(hook for hook in self._overlap.hooks() if hook[0].requires_grad)

    def _zeros(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._on_gpu:
            return torch.zeros(count, dtype=dtype, device=device)
        zeros: Tensor = shared_zeros(getattr(self._comm, "host", self._comm), count, dtype)
        return zeros

    def _refuse(self, error: UsageError) -> NoReturn:
        self._give_up(error)
        raise named(CALL, error) from None

    def _give_up(self, error: UsageError) -> None:
        """End the other ranks' step with a MismatchError that quotes `error`, without waiting for them."""
        if not (self._overlap and self._overlap.abandon(UsageError(str(error)))):
            refuse_in_background(CALL, self._comm, error)


class _Block:
    __slots__ = ("_amount", "_sync")

    def __init__(self, sync: GradientSync, amount: bytes) -> None:
        self._sync, self._amount = sync, amount

    @shield
    def __enter__(self) -> None:
        self._sync._begin(self._amount)

    @shield
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for text in self._sync._end(error):
            _warn(text)


def _warn(text: str | None) -> None:
    if text:
        warnings.warn(f"{CALL}: {text}", UserWarning, stacklevel=3)


def _allows_threads(comm: Communicator, model: Model) -> bool:
    """Two threads can crash torch on mps, and MPI may have been started for one thread only."""
    is_thread_safe = not isinstance(comm, Backend) or group_of(comm).engines.transport.thread_safe
    return is_thread_safe and not any(parameter.is_mps for parameter in model.parameters)


def _suits_a_bucket(parameter: Tensor) -> bool:
    return parameter.numel() > 0 and not (parameter.grad is not None and parameter.grad.is_sparse)


def _agree(comm: Communicator, queue: WorkQueue, module: Any, *options: Any) -> WorkItem:
    model, signature = _checked(module, *options)
    return WorkItem(signature, lambda notes: (model, any(notes)), b"gpu" if model.on_gpu else b"")


def _checked(
    module: Any, overlap: Any, bucket_bytes: Any, compress: Any, buffers: Any
) -> tuple[Model, Signature]:
    if overlap is not None and not isinstance(overlap, bool):
        raise UsageError(f"overlap must be True, False or None, not {overlap!r}")
    if compress not in (None, "bfloat16"):
        raise UsageError(f'compress must be None or "bfloat16", not {compress!r}')
    if not isinstance(buffers, bool):
        raise UsageError(f"broadcast_buffers must be True or False, not {buffers!r}")
    limit = None if bucket_bytes is None else checked_int("bucket_bytes", bucket_bytes, 1)
    model = Model(module, buffers)
    signature = {
        "overlap": overlap,
        "bucket_bytes": limit,
        "compress": compress,
        "broadcast_buffers": buffers,
    }
    return model, signature | model.signature
