"""Makes torch's objects identical to the root's, which `load_state_dict` alone does not.

It leaves parameters in their own layout, skips non-persistent buffers, converts the other buffers to this
rank's dtype, and converts an optimizer's state to the dtype of its parameters.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from collectives._arrays import wrap
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import Signature

from .state_target import Layout, Target
from .tensors import dense_strides, describe, overwrite, same_values

#: By a layer's path and a buffer's key in it: the buffer, and whether it is persistent.
Buffers = dict[tuple[str, str], tuple[Tensor | None, bool]]


def torch_targets(objects: Sequence[Any]) -> list[Target]:
    """Models come first, since an optimizer's parameters may get their shape from them."""
    models = [ModelTarget(n, each) for n, each in enumerate(objects) if isinstance(each, nn.Module)]
    others = [TorchTarget(n, each) for n, each in enumerate(objects) if not isinstance(each, nn.Module)]
    filled = {id(parameter) for model in models for parameter in model.parameters.values()}
    for target in others:
        for subject, parameter in target.parameters.items():
            if is_lazy(parameter) and id(parameter) not in filled:
                raise UsageError(f"{subject} of {target.title} has no shape yet. Pass its model too")
    return [*models, *others]


class TorchTarget(Target):
    """An optimizer, or any other object whose state may hold torch tensors."""

    def __init__(self, number: int, source: Any) -> None:
        super().__init__(number, source)
        self.parameters = parameters_of(source)

    def layouts(self) -> dict[str, Layout]:
        return {subject: (tuple(p.shape), dense_strides(p)) for subject, p in self.parameters.items()}

    def signature(self) -> Signature:
        signature = {}
        for subject, parameter in self.parameters.items():
            if is_lazy(parameter):
                shape, _ = self.root_layouts.get(subject, (["?"], None))
                signature[subject] = describe(parameter, shape)
                continue
            try:
                signature[subject] = str(wrap(parameter))
            except UsageError as error:
                raise UsageError(f"{subject} of {self.title}: {error}") from None
        return signature

    def unshaped(self) -> list[str]:
        return [subject for subject, parameter in self.parameters.items() if is_lazy(parameter)]

    def mode(self) -> AbstractContextManager[object]:
        """Tensors made in inference mode cannot be trained, so only an object that has some stays in it."""
        if not (self.parameters and torch.is_inference_mode_enabled()):
            return super().mode()
        buffers = self.source.buffers() if isinstance(self.source, nn.Module) else ()
        tensors = (*self.parameters.values(), *buffers)
        return torch.inference_mode(any(not is_lazy(x) and x.is_inference() for x in tensors))

    def state(self) -> Any:
        for subject, parameter in self.parameters.items():
            if is_lazy(parameter):
                raise UsageError(f"{subject} has no shape yet. On the root, load it or run a forward pass")
        return super().state()

    def load(self, build_state: Callable[[], Any]) -> str | None:
        self._lay_out_parameters()
        super().load(build_state)
        return self._restore_dtypes(build_state())  # built again, since loading may take a state apart

    def _restore_dtypes(self, state: Any) -> str | None:
        """Returns how the object still differs from `state`, if it does."""
        try:
            loaded = self.source.state_dict()
        except Exception:  # a sharded optimizer shows its state on one rank only
            return None
        # An optimizer hands out the very tensors that it works with, even from inside another object.
        for _, mine, theirs in _pairs(loaded, state):
            if mine.dtype != theirs.dtype:
                mine.data = theirs.to(mine.device)
        for path, mine, theirs in _pairs(self.source.state_dict(), state):
            if _form(mine) != _form(theirs):
                return f"{path} is {_form(mine)}, not {_form(theirs)}. Pass the models inside it one by one"
        return None

    def _lay_out_parameters(self) -> None:
        """A fused optimizer pairs a parameter's elements with its state's in memory order."""
        for subject, parameter in self.parameters.items():
            shape, strides = self.root_layouts[subject]
            if is_lazy(parameter):
                parameter.materialize(shape)
            for tensor in (parameter, parameter.grad):
                if tensor is not None and tensor.layout is torch.strided and dense_strides(tensor) != strides:
                    tensor.data = tensor.data.new_empty_strided(shape, strides).copy_(tensor.data)


class ModelTarget(TorchTarget):
    def homes(self) -> dict[str, Any]:
        """The plain parameters that have memory of their own, laid out as the root's. A model that loads in
        a way of its own has none, since it may write to them before it reads the state."""
        if not all(map(_loads_plainly, self.source.modules())):
            return {}
        plain = {
            subject: each.data
            for subject, each in self.parameters.items()
            if type(each) is nn.Parameter and not (each.is_conj() or each.is_inference())
        }
        owners = Counter(each.untyped_storage().data_ptr() for each in plain.values())
        return {
            subject: each.as_strided([each.numel()], [1])
            for subject, each in plain.items()
            if owners[each.untyped_storage().data_ptr()] == 1
            and each.stride() == self.root_layouts[subject][1]
        }

    def state(self) -> Any:
        """Beside its `state_dict`, all its parameters and buffers. What is in both travels once."""
        saved = super().state()
        parameters = {name: parameter.detach() for name, parameter in self.source.named_parameters()}
        buffers: Buffers = {
            (path, key): (_uncounted(buffer), key not in layer._non_persistent_buffers_set)
            for path, layer in self.source.named_modules()
            for key, buffer in layer._buffers.items()
            if buffer is None or not (buffer.is_meta or buffer.is_nested or buffer.is_mkldnn)
        }
        return saved, parameters, buffers

    def load(self, build_state: Callable[[], Any]) -> str | None:
        saved, parameters, buffers = build_state()
        self._lay_out_parameters()
        layers = dict(self.source.named_modules())
        for (path, key), (buffer, persistent) in buffers.items():
            if path in layers:  # if the state needs that layer, loading it says so
                _take_buffer(layers[path], key, buffer, persistent)
        for name, parameter in self.source.named_parameters():
            if name not in saved:
                overwrite(parameter, parameters[name])
        self.source.load_state_dict(saved)
        if name := next(_unlike_buffers(layers, buffers), None):
            return f"buffer {name} cannot take the root's values. That is harmless only if it is a cache"
        return None


def _loads_plainly(layer: nn.Module) -> bool:
    loaders = layer.load_state_dict, layer._load_from_state_dict
    are_torchs = all(getattr(each, "__module__", "").startswith("torch.nn.") for each in loaders)
    return are_torchs and not layer._load_state_dict_pre_hooks


def parameters_of(source: Any) -> dict[str, Tensor]:
    if hasattr(source, "named_parameters"):
        return {f"parameter {name}": parameter for name, parameter in source.named_parameters()}
    return {
        f"parameter {index} in group {number}": parameter
        for number, group in enumerate(getattr(source, "param_groups", ()))
        for index, parameter in enumerate(group["params"])
    }


def _uncounted(buffer: Tensor | None) -> Tensor | None:
    """The same memory, such that sending it does not count as a change for a pending backward pass."""
    return buffer if buffer is None or buffer.requires_grad else buffer.data


def _take_buffer(layer: nn.Module, key: str, theirs: Tensor | None, persistent: bool) -> None:
    if key not in layer._buffers:
        if hasattr(layer, key):
            delattr(layer, key)
        layer.register_buffer(key, theirs, persistent)
    elif (mine := layer._buffers[key]) is None:
        layer._buffers[key] = theirs
    elif not persistent and mine.numel() and (theirs is None or theirs.shape != mine.shape):
        pass  # a cache that has grown with this rank's data, and whose size the layer may remember
    elif theirs is None or mine.is_meta:
        layer._buffers[key] = theirs
    elif not _can_take(mine, theirs):
        layer._buffers[key] = theirs.to(mine.device)
    elif not same_values(mine, theirs.to(mine.device)):
        overwrite(mine, theirs)  # in place, since it may be a view of another, or the user may hold it


def _unlike_buffers(layers: Mapping[str, nn.Module], roots: Buffers) -> Iterator[str]:
    """The names of those that differ from the root's after loading."""
    for path, layer in layers.items():
        for key, mine in layer._buffers.items():
            if mine is None or mine.is_meta:
                continue
            theirs, _ = roots.get((path, key), (None, None))
            if theirs is None:
                differs = key in layer._non_persistent_buffers_set
            elif _can_take(mine, theirs):
                differs = not same_values(mine, theirs.to(mine.device))
            else:
                differs = mine.shape != theirs.shape
            if differs:
                yield f"{path}.{key}".lstrip(".")


def _can_take(mine: Tensor, theirs: Tensor) -> bool:
    if any(
        is_lazy(x) or x.layout is not torch.strided or x.is_quantized or x.is_meta for x in (mine, theirs)
    ):
        return False
    expanded = any(
        length > 1 and not stride for length, stride in zip(mine.shape, mine.stride(), strict=True)
    )
    return not expanded and (describe(mine), mine.stride()) == (describe(theirs), theirs.stride())


def _form(tensor: Tensor) -> str:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_contiguous():
        return describe(tensor)
    strides = dense_strides(tensor)
    in_order = strides == torch.empty(tensor.shape, device="meta").stride()
    return describe(tensor) if in_order else f"{describe(tensor)} with strides {strides}"


def _pairs(mine: Any, theirs: Any, path: str = "state") -> Iterator[tuple[str, Tensor, Tensor]]:
    """The tensors that two states have in the same place."""
    if isinstance(mine, Tensor) and isinstance(theirs, Tensor):
        yield path, mine, theirs
    elif isinstance(mine, Mapping) and isinstance(theirs, Mapping):
        for key in filter(theirs.__contains__, mine):
            yield from _pairs(mine[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(mine, list | tuple) and isinstance(theirs, list | tuple):
        for index, pair in enumerate(zip(mine, theirs, strict=False)):
            yield from _pairs(*pair, f"{path}[{index}]")
