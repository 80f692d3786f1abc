"""What GradientSync knows about a model."""

from collections.abc import Iterable
from operator import getitem, is_
from typing import Any

import torch
from torch import Tensor, nn

from collectives._arrays import wrap
from collectives.comm._agreement import Terms
from collectives.comm._errors import UsageError

from .gradients import describe, in_fusing_order, sparse_error


class Model:
    """`names` and `parameters` list each parameter once, frozen ones too, in the same order on every rank."""

    def __init__(self, module: Any, with_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"model must be a torch.nn.Module, not {type(module).__name__}. Put several in a ModuleList, "
                "or pass loose parameters to average_gradients"
            )
        named: dict[str, Tensor] = dict(module.named_parameters())
        if not named:
            raise UsageError(f"the {type(module).__name__} has no parameters")
        _check(module, named)
        self.names = in_fusing_order(named)
        self.parameters = [named[name] for name in self.names]
        self.on_gpu = any(parameter.device.type != "cpu" for parameter in self.parameters)
        self.batch_norms = [
            name or type(layer).__name__
            for name, layer in module.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not isinstance(layer, nn.SyncBatchNorm)
        ]
        # Reading the modules' own tables costs a hundredth of a walk through the model.
        places = [name.rpartition(".") for name in self.names]
        layers = dict(module.named_modules())
        self._tables = [layers[path]._parameters for path, _, _ in places]
        self._keys = [key for _, _, key in places]
        self._buffers = [
            (f"{path}.{key}".lstrip("."), layer._buffers, key)
            for path, layer in (layers.items() if with_buffers else ())
            for key in layer._buffers.keys()  # noqa: SIM118 (a ScriptModule's table is not iterable)
        ]
        self.terms = _terms(named) | {f"buffer {name}": describe(b) for name, b in self.buffers().items()}

    def buffers(self) -> dict[str, Tensor]:
        """As they are now: a forward pass may replace them."""
        return {name: found for name, table, key in self._buffers if (found := table[key]) is not None}

    def check_unchanged(self) -> None:
        try:
            if all(map(is_, map(getitem, self._tables, self._keys), self.parameters)):
                return
        except KeyError:
            pass
        for name, table, key, parameter in zip(
            self.names, self._tables, self._keys, self.parameters, strict=True
        ):
            if key not in table or table[key] is not parameter:
                raise changed_error(name)

    def indices(self, parameters: Iterable[Tensor]) -> list[int]:
        places = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        return [places[id(parameter)] for parameter in parameters]


def changed_error(name: str) -> UsageError:
    return UsageError(
        f"parameter {name} has been replaced, moved or converted since this GradientSync was made. "
        "Make a new one after changing the model"
    )


def _check(module: nn.Module, named: dict[str, Tensor]) -> None:
    for name, parameter in named.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UsageError(f"parameter {name} has no shape yet. Run one forward pass first")
        try:
            if parameter.requires_grad:
                wrap(parameter)
        except UsageError as error:
            raise UsageError(f"parameter {name}: {error}") from None
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise sparse_error(f"{path}.weight".lstrip("."))


def _terms(named: dict[str, Tensor]) -> Terms:
    """All that decides how gradients are laid out in buckets. The kind of device may differ between ranks."""
    devices = list(dict.fromkeys(parameter.device for parameter in named.values()))
    terms = {}
    for name, parameter in named.items():
        words = [describe(parameter)]
        if not parameter.requires_grad:
            words.append("frozen")
        if not parameter.is_contiguous():
            words.append(f"strides {torch.empty_like(parameter, device='meta').stride()}")
        if place := devices.index(parameter.device):
            words.append(f"on device {place + 1} of the model's {len(devices)}")
        terms[f"parameter {name}"] = ", ".join(words)
    return terms
