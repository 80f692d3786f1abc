"""Undoes what an unfinished step has done to torch's objects."""

from collections.abc import Sequence
from operator import is_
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
        self._note_buffers()

    def _note_buffers(self) -> None:
        self._entries = [(table, key, buffer) for table in self._tables for key, buffer in table.items()]
        self._buffers = [buffer for _, _, buffer in self._entries]
        self._has_lazy = any(buffer is not None and is_lazy(buffer) for buffer in self._buffers)
        self._plain = [buffer for buffer in self._buffers if buffer is not None and _has_values(buffer)]
        self._memories = [buffer.data for buffer in self._plain]
        self._sources = list(map(unexpanded, self._memories))
        with torch.inference_mode(False):
            self._copies = [source.clone() for source in self._sources]

    def save(self) -> None:
        buffers = [buffer for table in self._tables if table for buffer in table.values()]
        are_same = len(buffers) == len(self._buffers) and all(map(is_, buffers, self._buffers))
        if self._has_lazy or not are_same or not all(map(Tensor.is_set_to, self._plain, self._memories)):
            self._note_buffers()
        elif self._sources:
            torch._foreach_copy_(self._copies, self._sources)

    def restore(self) -> None:
        """Gradients are dropped, since they may be half averaged."""
        for table, key, buffer in self._entries:
            table[key] = buffer
        for source, copy in zip(self._sources, self._copies, strict=True):
            overwrite(source, copy)
        for buffer, memory in zip(self._plain, self._memories, strict=True):
            if not buffer.is_set_to(memory):
                buffer.data = memory
        for each in self._objects:
            for parameter in parameters_of(each).values():
                parameter.grad = None


def _has_values(buffer: Tensor) -> bool:
    return buffer.layout is torch.strided and not (is_lazy(buffer) or buffer.is_meta)
