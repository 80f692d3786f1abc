"""SyncBatchNorm.

It is written in differentiable steps round one differentiable all_gather, so autograd supplies derivatives
of every order, and backward makes one collective.
"""

from collections.abc import Iterable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from collectives._dynamo import shield
from collectives._operations.runner import refuse
from collectives._operations.shards import all_gather
from collectives.comm._api.base import Communicator, MismatchError, UsageError
from collectives.comm._api.group import queue_of

M = TypeVar("M", bound=nn.Module)

_CALL = "SyncBatchNorm"
EVERY_RANK = f"With {_CALL}, every rank runs forward and backward, even with no rows."

#: The layers that have run, by their id, for callers who are given only parameters.
_in_use: "WeakValueDictionary[int, SyncBatchNorm]" = WeakValueDictionary()


class _Link:
    """A layer's communicator, and its place among the model's BatchNorm layers.

    A copy of the model shares it, and a pickle leaves it out.
    """

    def __init__(self, comm: Communicator | None = None, number: int = 0) -> None:
        self.comm, self.number = comm, number

    def __deepcopy__(self, memo: object) -> "_Link":
        return self

    def __reduce__(self) -> Any:
        return _Link, ()


class SyncBatchNorm(_BatchNorm):
    """Batch normalisation over all ranks' rows, on any device. The other arguments are `BatchNorm1d`'s.

    Every rank runs forward and backward, even with no rows. Backward mixes the ranks' gradients, so average
    them with summed losses and `count=`.
    """

    def __init__(self, comm: Communicator, num_features: int, *args: Any, **options: Any) -> None:
        queue_of(comm, _CALL)
        super().__init__(num_features, *args, **options)
        self._link = _Link(comm)

    @classmethod
    def convert(cls, comm: Communicator, model: M) -> M:
        """Turn every BatchNorm layer of `model` into a SyncBatchNorm, in place, and return the model.

        Parameters, buffers, hooks and `state_dict` keys stay as they are. It does not communicate.
        """
        queue_of(comm, f"{_CALL}.convert")
        if not isinstance(model, nn.Module):
            raise UsageError(f"{_CALL}.convert: model must be a torch.nn.Module, not {type(model).__name__}")
        layers: dict[str, Any] = {name: each for name, each in model.named_modules() if is_batch_norm(each)}
        for name, layer in layers.items():
            if reason := _why_not_convertible(layer):
                raise UsageError(f"{_CALL}.convert: layer {name or type(layer).__name__} {reason}")
        for number, layer in enumerate(layers.values()):
            layer.__class__, layer._link = cls, _Link(comm, number)
        return model

    def _check_input_dim(self, input: Tensor) -> None:
        # A lazy layer that was loaded from a state has never learnt its number of features.
        if input.ndim < 2 or self.num_features not in (0, input.shape[1]) or not input.is_floating_point():
            raise UsageError(
                f"the input must be floats of shape [rows, {self.num_features}, ...], even with no rows, "
                f"not {input.dtype} of shape {list(input.shape)}"
            )

    @shield
    def forward(self, input: Tensor) -> Tensor:
        if not uses_batch_statistics(self):
            return super().forward(input)
        comm, _in_use[id(self)] = self._link.comm, self
        if comm is None:
            raise UsageError(
                f"{_CALL}: a pickle has no communicator. Call {_CALL}.convert(comm, model) again"
            )
        try:
            self._check_input_dim(input)
        except UsageError as error:
            refuse(_CALL, comm, error)

        axes, by_channel = (0, *range(2, input.ndim)), (-1, *[1] * (input.ndim - 2))
        wide = torch.promote_types(input.dtype, torch.float32)
        count = input.numel() // input.shape[1]
        # Sums of squares about this rank's own mean lose nothing to a mean that is far from zero.
        centre = input.detach().sum(axes, dtype=wide) / max(count, 1)
        centred = input - centre.view(by_channel)
        sums = torch.stack([centre, centred.sum(axes), (centred * centred).sum(axes)])
        total, mean, variance = _pool(comm, self._link.number, count, sums)
        self._track(total, mean, variance)

        scale = (variance + self.eps).rsqrt()
        shift = (centre.cpu() - mean) * scale
        scale, shift = scale.to(centre), shift.to(centre)
        if self.weight is not None:
            scale, shift = scale * self.weight, shift * self.weight
        if self.bias is not None:
            shift = shift + self.bias
        # torch.batch_norm would be faster, but its CPU backward misreads some strides of an axis of length 1.
        return (centred * scale.view(by_channel)).add_(shift.view(by_channel)).to(input.dtype)

    @torch.no_grad()
    def _track(self, total: int, mean: Tensor, variance: Tensor) -> None:
        """Update the running statistics as one process would, with all the rows."""
        batches, means, variances = self.num_batches_tracked, self.running_mean, self.running_var
        if not (self.training and self.track_running_stats) or means is None or variances is None:
            return
        step = self.momentum or 0.0
        if batches is not None:
            batches.add_(1)
            step = 1 / int(batches) if self.momentum is None else step
        if total:
            means.lerp_(mean.to(means), step)
            variances.lerp_((variance * (total / (total - 1))).to(variances), step)


def _pool(comm: Communicator, number: int, count: int, sums: Tensor) -> tuple[int, Tensor, Tensor]:
    """Collective: the number of values in each channel, with their mean and variance.

    The rows of `sums` are a centre, and the sums of this rank's deviations from it and of their squares. The
    results are in float64, and so on the CPU, since not every device has that.
    """
    sums = sums.cpu().double()
    mine = torch.cat([torch.full_like(sums[:1], number), torch.full_like(sums[:1], count), sums])
    try:
        gathered = all_gather(comm, mine[None], differentiable=True)
    except MismatchError as error:
        error.add_note(EVERY_RANK)
        raise
    numbers, counts, centres, deviations, squares = gathered.unbind(1)
    if len(set(places := numbers[:, 0].int().tolist())) > 1:
        raise MismatchError(
            f"{_CALL}: the ranks are in different layers. By rank, they are the model's BatchNorm layers "
            f"{places}. Every rank must run the same layers in the same order"
        )
    counts, centres = counts.detach(), centres.detach()
    total = int(counts[:, 0].sum())
    if total == 1:
        raise UsageError(f"{_CALL}: the ranks have one value per channel between them, which has no variance")
    mean = (counts * centres + deviations).sum(0) / max(total, 1)
    offsets = centres - mean
    variance = (squares + offsets * (2 * deviations + counts * offsets)).sum(0) / max(total, 1)
    return total, mean, variance.clamp(min=0)


def is_batch_norm(layer: nn.Module) -> bool:
    scripted = "BatchNorm" in getattr(layer, "original_name", "")
    return scripted or isinstance(
        layer, _BatchNorm | nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d
    )


def _why_not_convertible(layer: nn.Module) -> str | None:
    if isinstance(layer, LazyModuleMixin):
        return "is lazy. Run one forward pass first"
    if isinstance(layer, torch.jit.ScriptModule):
        return "is scripted, and a script cannot communicate"
    if is_parametrized(layer):
        return "is parametrized. Convert the model first"
    if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward):
        return (
            f"is a {type(layer).__name__}, whose own forward would be lost. Build it from a plain BatchNorm"
        )
    return None


def uses_batch_statistics(layer: _BatchNorm) -> bool:
    return layer.training or layer.running_mean is None


def communicator_of(layer: SyncBatchNorm) -> Communicator | None:
    return layer._link.comm


def mixes_gradients(comm: Communicator, owner: object, parameters: Iterable[Tensor]) -> bool:
    """Whether a SyncBatchNorm is at work in `owner`, which is a model or only its `parameters`."""
    if not _in_use:
        return False
    if isinstance(owner, nn.Module):
        layers = [layer for layer in owner.modules() if isinstance(layer, SyncBatchNorm)]
    else:  # a layer with no weight cannot be told from another model's, so any on this communicator counts
        given = set(map(id, parameters))
        layers = [
            layer
            for reference in _in_use.valuerefs()
            if (layer := reference())
            and (communicator_of(layer) is comm if layer.weight is None else id(layer.weight) in given)
        ]
    return any(map(uses_batch_statistics, layers))
