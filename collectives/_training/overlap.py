"""Reduces buckets on the communicator's thread, in a fixed order, while backward fills the later ones."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from collectives._arrays.torch_streams import TorchStream, stream_of
from collectives._dynamo import shield
from collectives._operations.objects import all_gather_object
from collectives._operations.runner import refuse
from collectives.comm._api.base import Communicator, GpuWork, UsageError
from collectives.comm._api.group import Backend, group_of, queue_of

from .buckets import Bucket
from .gradients import Reduce, average
from .hosts import ByHost
from .tensors import gradient_dtype
from .weighting import Scaling, scaling_of

CALL = "GradientSync"


class _Step:
    """What the threads share during one step."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self.awaited = [set(bucket.views) for bucket in buckets]
        #: For each bucket on a GPU, the streams that have filled it. A model may use several.
        self.streams: list[set[TorchStream]] = [set() for _ in buckets]
        self.started = 0  # buckets
        self.taken: set[int] = set()  # the parameters whose gradients the buckets hold
        self.scaling: Scaling | None = None
        self.error: BaseException | None = None


class Overlap:
    """A parameter's `.grad` is None while its bucket has the gradient, so nothing races with the thread."""

    def __init__(
        self, comm: Communicator, reduce: Reduce, parameters: Sequence[Tensor], buckets: list[Bucket]
    ) -> None:
        self._comm, self._queue, self._reduce = comm, queue_of(comm), reduce
        self._parameters, self._buckets = parameters, buckets
        self._step: _Step | None = None
        _guard_optimizers()
        self._lock = Lock()  # autograd has a thread for each device
        senders = [comm, reduce.leaders] if isinstance(reduce, ByHost) else [comm]
        on_cpu = any(bucket.flat.is_cpu for bucket in buckets)
        self._groups = [group_of(c) for c in senders if on_cpu and isinstance(c, Backend)]
        self.views = {index: view for bucket in buckets for index, view in bucket.views.items()}

    def hooks(self) -> list[tuple[Tensor, Callable[[Tensor], None]]]:
        return [
            (self._parameters[index], partial(self._arrive, number, index))
            for number, bucket in enumerate(self._buckets)
            for index in bucket.views
        ]

    def fits(self, index: int) -> bool:
        """Whether the parameter still is what its bucket was made for."""
        parameter, view = self._parameters[index], self.views[index]
        return (gradient_dtype(parameter), parameter.device, parameter.shape) == (
            view.dtype,
            view.device,
            view.shape,
        )

    def begin(self, amount: bytes) -> None:
        self._queue.drain()  # an abandoned step may still be using the buckets
        step = _Step(self._buckets)
        self._switch_to(step)
        self._submit(step, GpuWork(), self._weigh, step, amount)

    def _switch_to(self, step: _Step | None) -> _Step | None:
        """Returns the step that was under way."""
        for group in self._groups:
            group.share_core(step is not None)
        (_under_way.add if step else _under_way.discard)(self)
        previous, self._step = self._step, step
        return previous

    def _weigh(self, step: _Step, amount: bytes) -> None:
        step.scaling = scaling_of(CALL, all_gather_object(self._comm, amount), self._comm.rank)

    @shield
    def _arrive(self, number: int, index: int, parameter: Tensor) -> None:
        step = self._step
        if step is None or index not in step.awaited[number] or not self._take(step, index):
            return  # whatever is wrong is reported when the block ends
        with self._lock:
            self._note_stream(step, number)
            step.awaited[number].remove(index)
            while step.started < len(self._buckets) and not step.awaited[step.started]:
                self._start_next(step)

    def _take(self, step: _Step, index: int) -> bool:
        parameter, view = self._parameters[index], self.views[index]
        gradient = parameter.grad
        if gradient is None or gradient.requires_grad or not self.fits(index):
            return False
        if gradient.is_sparse:
            view.zero_().add_(gradient)
        elif not gradient.is_set_to(view):
            view.copy_(gradient)
        parameter.grad = None
        step.taken.add(index)
        return True

    def _start_next(self, step: _Step) -> None:
        flat, gpu_work = self._buckets[step.started].flat, GpuWork()
        for stream in step.streams[step.started]:
            gpu_work.take_over(stream)
        step.started += 1
        self._submit(step, gpu_work, self._average, step, flat)

    def _note_stream(self, step: _Step, number: int) -> None:
        flat = self._buckets[number].flat
        if not flat.is_cpu and (stream := stream_of(flat)):
            step.streams[number].add(stream)

    def _average(self, step: _Step, flat: Tensor) -> None:
        assert step.scaling
        average(self._reduce, flat, step.scaling)

    def _submit(self, step: _Step, gpu_work: GpuWork, function: Callable[..., object], *args: Any) -> None:
        """After an error, which all ranks meet in the same collective, the rest of the step is skipped."""

        def run() -> None:
            try:
                with gpu_work.running():
                    if step.error is None:
                        function(*args)
            except BaseException as error:
                step.error = step.error or error

        self._queue.submit(run, gpu_work=gpu_work)

    def taken(self) -> set[int]:
        return self._step.taken if self._step else set()

    def holds_gradient_for(self, optimizer: torch.optim.Optimizer) -> bool:
        held = {id(self._parameters[index]) for index in self.taken().copy()}
        return any(id(parameter) in held for group in optimizer.param_groups for parameter in group["params"])

    def finish(self) -> None:
        """Start the remaining buckets, wait for all, and hand this rank's gradients back."""
        step = self._switch_to(None)
        assert step
        for awaited in step.awaited[step.started :]:
            for index in awaited:
                if not self._take(step, index):
                    self.views[index].zero_()
            self._note_stream(step, step.started)
            self._start_next(step)
        self._queue.drain()
        if step.error is None or step.scaling is None:  # they are all averaged, or none is
            self.hand_out(step.taken)
        if step.error:
            raise step.error

    def hand_out(self, indices: set[int]) -> None:
        """Each gets an alias of its view, so that `.grad.data = ...` cannot part a view from its bucket."""
        for index in indices:
            parameter, gradient = self._parameters[index], self.views[index].data
            if gradient.stride() != parameter.stride():  # as after a change of memory format
                gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
            parameter.grad = gradient

    def interrupt(self) -> None:
        """End the step without a word to the other ranks."""
        self._switch_to(None)

    def abandon(self, error: UsageError) -> bool:
        """Tell the other ranks, behind the buckets that have started. False if no step is under way."""
        step = self._switch_to(None)
        if step:
            self._submit(step, GpuWork(), refuse, CALL, self._comm, error)
        return step is not None


_under_way: set[Overlap] = set()


@cache
def _guard_optimizers() -> None:
    """An optimizer that steps inside a block would find no gradients, and quietly do nothing.

    One hook serves the whole process and is never removed, since another thread may be running torch's hooks.
    """

    def refuse_inside_block(optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        if any(overlap.holds_gradient_for(optimizer) for overlap in _under_way.copy()):
            raise UsageError(
                f"{CALL}: the ranks have not yet averaged these gradients. Step the optimizer after the block"
            )

    register_optimizer_step_pre_hook(refuse_inside_block)
