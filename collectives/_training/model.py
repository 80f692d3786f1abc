"""What GradientSync knows about a model."""

from collections.abc import Iterable
from operator import getitem, is_
from typing import Any

from torch import Tensor, nn

from collectives._arrays import wrap
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import Signature

from .buffers import Buffers
from .gradients import in_fusing_order
from .norms import Norms
from .tensors import dense_strides, describe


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
        _check(named)
        self.names = in_fusing_order(named)
        self.parameters = [named[name] for name in self.names]
        self._places = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.on_gpu = any(parameter.device.type != "cpu" for parameter in self.parameters)
        self.buffers = Buffers(dict(module.named_modules()) if with_buffers else {})
        self.signature = _signature(named) | self.buffers.signature()
        self._module = module
        self._note_structure()

    def _note_structure(self) -> None:
        """Reading the modules' own tables costs a small part of a walk through the model."""
        tables: list[Any] = [t for each in self._module.modules() for t in (each._parameters, each._modules)]
        entries = [(table, key, value) for table in tables for key, value in table.items()]
        self._tables, self.norms = tables, Norms(self._module.named_modules())
        self._homes, self._keys, self._values = zip(*entries, strict=True)

    def check_unchanged(self) -> None:
        """Layers may come and go, as long as the model has the same parameters."""
        try:
            if sum(map(len, self._tables)) == len(self._keys) and all(
                map(is_, map(getitem, self._homes, self._keys), self._values)
            ):
                return
        except KeyError:
            pass
        now = {id(parameter): name for name, parameter in self._module.named_parameters()}
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if now.pop(id(parameter), None) is None:
                raise changed_error(name)
        if now:
            raise changed_error(next(iter(now.values())), "added")
        self._note_structure()

    def per_rank_warning(self) -> str | None:
        """A warning if a layer's result for one row depends on the rank's other rows."""
        for name, layer in self._module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.scale_grad_by_freq:
                return (
                    f"layer {name or type(layer).__name__} counts only this rank's words for "
                    "scale_grad_by_freq, so results depend on the number of ranks"
                )
        return None

    def indices(self, parameters: Iterable[Tensor]) -> list[int]:
        return [self._places[id(parameter)] for parameter in parameters]


def changed_error(name: str, how: str = "replaced, moved or converted") -> UsageError:
    return UsageError(
        f"parameter {name} has been {how} since this GradientSync was made. "
        "Make a new one after changing the model"
    )


def _check(named: dict[str, Tensor]) -> None:
    for name, parameter in named.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UsageError(f"parameter {name} has no shape yet. Run one forward pass first")
        try:
            if parameter.requires_grad:
                wrap(parameter)
        except UsageError as error:
            raise UsageError(f"parameter {name}: {error}") from None


def _signature(named: dict[str, Tensor]) -> Signature:
    """All that decides how gradients are laid out in buckets. The kind of device may differ between ranks."""
    devices = list(dict.fromkeys(parameter.device for parameter in named.values()))
    signature = {}
    for name, parameter in named.items():
        words = [describe(parameter)]
        if not parameter.requires_grad:
            words.append("frozen")
        if not parameter.is_contiguous():
            words.append(f"strides {dense_strides(parameter)}")
        if place := devices.index(parameter.device):
            words.append(f"on device {place + 1} of the model's {len(devices)}")
        signature[f"parameter {name}"] = ", ".join(words)
    return signature
