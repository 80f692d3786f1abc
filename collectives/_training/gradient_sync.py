"""GradientSync.

A step ends with a round in which the ranks say how much they weigh and which gradients they have. The
gradients that no bucket holds are then reduced where they lie. On one host that is all of them, since
copying a fresh gradient into shared memory costs as much as streaming it through the slots.
"""

import re
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from collectives._operations.copies import all_gather
from collectives._operations.objects import all_gather_object
from collectives._operations.runner import calls_of, collective
from collectives._operations.shared import shared_zeros
from collectives.comm._arguments import checked_int
from collectives.comm._backend import Backend
from collectives.comm._calls import Calls, Job, named
from collectives.comm._errors import DistributedError, UsageError
from collectives.comm._protocol import Communicator

from .buckets import Bucket, group
from .gradients import average, fill_in, presence, present_anywhere, reducer
from .hosts import ByHost
from .model import Model, changed_error
from .overlap import CALL, Overlap
from .weighting import AMOUNT_BYTES, MEAN, pack_amount, scaling_of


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
        options = overlap, bucket_bytes, compress, broadcast_buffers
        agreed: tuple[Model, bool] = collective(CALL, False, _agree, comm, model, *options)
        self._model, self._on_gpu = agreed
        private = comm.split(0, comm.rank)
        assert private is not None
        self._comm, self._reduce = private, reducer(private)
        self._cleanup = ExitStack()  # of the hooks, which would otherwise outlive this object
        weakref.finalize(self, self._cleanup.close)

        hosts = len(private._hosts) if isinstance(private, Backend) else 1
        self._by_host: ByHost | None = None
        if (
            isinstance(private, Backend)
            and hosts > 1
            and (compress or (hosts < comm.size and not self._on_gpu))
        ):
            self._reduce = self._by_host = ByHost(private, bool(compress), self._on_gpu)
        self._wants_buckets = comm.size > 1 and (hosts > 1 or self._on_gpu if overlap is None else overlap)
        self._bucket_bytes = bucket_bytes
        self._overlap: Overlap | None = None
        self._amount: bytes | None = None  # set inside a block
        self._closed = self._forgotten = False

        # A built-in method makes the cheapest hook. One more arrival than parameters proves a repeat.
        self._arrivals: deque[Tensor] = deque(maxlen=len(self._model.parameters) + 1)
        self._hook((p, self._arrivals.append) for p in self._model.parameters if p.requires_grad)
        if self._model.batch_norms and comm.rank == 0 and comm.size > 1:
            text = (
                f"{CALL}: BatchNorm statistics are per rank (first in {self._model.batch_norms[0]}), "
                "so results depend on the number of ranks. GroupNorm and LayerNorm do not have this effect"
            )
            warnings.warn(text, UserWarning, stacklevel=2)

    def __call__(self, *, weight: float | None = None, count: float | None = None) -> "_Block":
        """The block for a step's last backward pass. When it ends, every `.grad` is the mean over the ranks.

        With `weight`, it is sum(weight * grad) / sum(weight); with `count`, sum(grad) / sum(count).
        """
        if self._forgotten:
            text = f"{CALL}: the last sync() averaged nothing. Write `with sync():` round the backward pass"
            warnings.warn(text, UserWarning, stacklevel=2)
        try:
            block = _Block(self, pack_amount(weight, count))
        except UsageError as error:
            self._refuse(error)
        self._forgotten = True
        return block

    def close(self) -> None:
        """Remove the hooks and release the private communicator. The model keeps its gradients."""
        self._cleanup.close()
        self._closed, self._overlap = True, None
        self._comm.close()
        if self._by_host:
            self._by_host.close()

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
        self._arrivals.clear()
        if self._overlap:
            self._overlap.begin(amount)
        self._amount = amount

    def _end(self, error: BaseException | None) -> None:
        amount, self._amount = self._amount, None
        assert amount
        if isinstance(error, Exception):
            return self._give_up(UsageError(f"{CALL}: the block raised {type(error).__name__}: {error}"))
        if error:  # the process is ending, and must not stay for a last word with the others
            if isinstance(self._comm, Backend):
                self._comm.__exit__(type(error), error, None)
            return None
        model = self._model
        gradients: list[Any] = [parameter.grad for parameter in model.parameters]
        try:
            model.check_unchanged()
            if len(set(map(id, self._arrivals))) < len(self._arrivals):
                raise self._second_gradient()
            flags = presence(model.names, gradients)
            if self._overlap:
                flags = self._with_buckets(self._overlap, flags)
        except UsageError as refusal:
            self._refuse(refusal)
        try:
            self._average(amount + flags, gradients)
        except DistributedError as failure:
            failure.args = (re.sub(r"^\w+( \(collective #\d+\))?:", f"{CALL}:", str(failure)),)
            raise

    def _with_buckets(self, overlap: Overlap, flags: bytes) -> bytes:
        held = bytearray(flags)
        for index in overlap.views:
            if flags[index] and not overlap.fits(index):
                raise changed_error(self._model.names[index])
        for index in overlap.taken():
            if flags[index]:
                name = self._model.names[index]
                raise UsageError(f"the gradient of {name} was set inside the block. Change it afterwards")
            held[index] = 1
        return bytes(held)

    def _average(self, note: bytes, gradients: list[Tensor]) -> None:
        comm, model, overlap = self._comm, self._model, self._overlap
        if overlap:
            overlap.finish()
        joined = all_gather(comm, np.frombuffer(note, np.uint8)).tobytes()
        alike = joined == note * comm.size
        width = len(note)
        notes = (
            [note] * comm.size if alike else [joined[at : at + width] for at in range(0, len(joined), width)]
        )
        scaling = scaling_of(CALL, notes, comm.rank)
        if overlap or not alike or scaling != MEAN or note.find(0, AMOUNT_BYTES) >= 0:
            wanted = present_anywhere(notes)
            if overlap:
                overlap.hand_out({i for i in overlap.views if wanted[i] and not note[AMOUNT_BYTES + i]})
                wanted = [flag and index not in overlap.views for index, flag in enumerate(wanted)]
            gradients = fill_in(model.parameters, wanted)
        if gradients:
            average(self._reduce, gradients, scaling)
        if comm.size > 1:
            model.buffers.broadcast(comm, scaling.first_rank)
        if self._wants_buckets and not overlap:
            self._make_buckets()

    def _make_buckets(self) -> None:
        """Bucket the gradients in the order in which they arrived, on the rank that had the most."""
        parameters = self._model.parameters
        order = max(all_gather_object(self._comm, self._model.indices(self._arrivals)), key=len)
        if order := [index for index in order if parameters[index].numel()]:
            groups = group(parameters, order, self._bucket_bytes)
            buckets = [Bucket({i: parameters[i] for i in members}, self._zeros) for members in groups]
            self._overlap = Overlap(self._comm, self._reduce, parameters, buckets)
            self._hook(hook for hook in self._overlap.hooks() if hook[0].requires_grad)

    def _zeros(self, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._on_gpu:
            return torch.zeros(count, dtype=dtype, device=device)
        zeros: Tensor = shared_zeros(getattr(self._comm, "host", self._comm), count, dtype)
        return zeros

    def _second_gradient(self) -> UsageError:
        [(index, _)] = Counter(self._model.indices(self._arrivals)).most_common(1)
        return UsageError(
            f"parameter {self._model.names[index]} got a second gradient inside one block. To accumulate, "
            "run all but the last backward() before the block. To checkpoint activations, pass "
            "use_reentrant=False"
        )

    def _refuse(self, error: UsageError) -> NoReturn:
        self._give_up(error)
        raise named(CALL, error) from None

    def _give_up(self, error: UsageError) -> None:
        """End the other ranks' step with a MismatchError that quotes `error`, without waiting for them."""

        def prepare() -> Job:
            raise copy

        copy = UsageError(str(error))
        if not (self._overlap and self._overlap.abandon(copy)):
            with suppress(DistributedError):
                calls_of(self._comm).start(CALL, prepare)


class _Block:
    __slots__ = ("_amount", "_sync")

    def __init__(self, sync: GradientSync, amount: bytes) -> None:
        self._sync, self._amount = sync, amount

    def __enter__(self) -> None:
        self._sync._begin(self._amount)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._sync._end(error)


def _agree(
    comm: Communicator,
    calls: Calls,
    module: Any,
    overlap: Any,
    bucket_bytes: Any,
    compress: Any,
    buffers: Any,
) -> Job:
    if overlap is not None and not isinstance(overlap, bool):
        raise UsageError(f"overlap must be True, False or None, not {overlap!r}")
    if compress not in (None, "bfloat16"):
        raise UsageError(f'compress must be None or "bfloat16", not {compress!r}')
    if not isinstance(buffers, bool):
        raise UsageError(f"broadcast_buffers must be True or False, not {buffers!r}")
    limit = None if bucket_bytes is None else checked_int("bucket_bytes", bucket_bytes, 1)
    model = Model(module, buffers)
    terms = {"overlap": overlap, "bucket_bytes": limit, "compress": compress, "broadcast_buffers": buffers}
    return Job(terms | model.terms, lambda notes: (model, any(notes)), b"gpu" if model.on_gpu else b"")
