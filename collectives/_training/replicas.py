"""Checks that the ranks' copies of a model are still the same."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from collectives._operations.shards import all_gather
from collectives.comm._api.base import Communicator, UsageError, name_ranks

from .tensors import SAMPLE, checksum

_LONGEST_GAP = 1024  # blocks


class Replicas:
    """Compares whole parameters after the first block, and a sample after blocks 2, 4, 8 and so on."""

    def __init__(self, comm: Communicator, names: Sequence[str], parameters: Sequence[Tensor]) -> None:
        self._comm, self._names, self._parameters = comm, names, parameters
        self._blocks = 0
        self._reported = False

    def check_changed(self, indices: Sequence[int]) -> None:
        """Collective: a block may change parameters, as clamping in forward does, if all ranks do alike."""
        if difference := self._difference(indices, None):
            raise UsageError(
                f"{difference}, after it was changed inside the block. Step the optimizer after the block, "
                "and avoid layers that change their weights to suit the data, as Embedding(max_norm=) does"
            )

    def after_block(self) -> str | None:
        """Collective: a warning, the first time that the ranks are found to differ."""
        self._blocks = blocks = self._blocks + 1
        if self._reported or (blocks.bit_count() > 1 and blocks % _LONGEST_GAP):
            return None
        difference = self._difference(range(len(self._names)), None if blocks == 1 else SAMPLE)
        if not difference:
            return None
        self._reported = True
        advice = "Call cc.broadcast_state(comm, model, optimizer) before training"
        if blocks > 1:
            difference += f" by block {blocks}"
            advice += " and after loading a checkpoint, give all ranks the same optimizer settings"
        return (
            f"{difference}, so the ranks train different models. "
            f"{advice}, and step the optimizer only after a block"
        )

    def _difference(self, indices: Sequence[int], sample: int | None) -> str | None:
        mine = np.array([[checksum(self._parameters[index], sample) for index in indices]], np.uint32)
        table = all_gather(self._comm, mine)
        for index, column in zip(indices, (table != table[0]).T, strict=True):
            if column.any():
                ranks = name_ranks(np.flatnonzero(column).tolist())
                return f"parameter {self._names[index]} differs between rank 0 and {ranks}"
        return None
