"""Undoes what an unfinished step has done to torch's objects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from collectives._training.state_torch import parameters_of
from collectives._training.tensors import overwrite, unexpanded


class Rollback:
    """It copies the models' buffers before each step. Parameters change only once a step has committed."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self.note_layers()

    def note_layers(self) -> None:
        """Walking a model takes too long to do it in every step."""
        models = [each for each in self._objects if isinstance(each, nn.Module)]
        self._tables = [layer._buffers for model in models for layer in model.modules()]
        self._saved: list[tuple[Any, str, Tensor | None]] = []
        self._layouts: list[object] = []
        self._sources: list[Tensor] = []
        self._copies: list[Tensor] = []

    def save(self) -> None:
        self._saved = [(table, *entry) for table in self._tables if table for entry in table.items()]
        buffers = [buffer for _, _, buffer in self._saved if buffer is not None and _has_values(buffer)]
        layouts: list[object] = [(buffer.data_ptr(), buffer.shape) for buffer in buffers]
        if layouts != self._layouts:
            self._layouts, self._sources = layouts, [unexpanded(buffer.data) for buffer in buffers]
            with torch.inference_mode(False):
                self._copies = [source.clone() for source in self._sources]
        elif buffers:
            torch._foreach_copy_(self._copies, self._sources)

    def restore(self) -> None:
        """Gradients are dropped, since they may be half averaged."""
        for table, key, buffer in self._saved:
            table[key] = buffer
        for source, copy in zip(self._sources, self._copies, strict=True):
            overwrite(source, copy)
        for each in self._objects:
            for parameter in parameters_of(each).values():
                parameter.grad = None


def _has_values(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and not (is_lazy(buffer) or buffer.is_meta)
