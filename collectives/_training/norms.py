"""What a model's batch normalisation layers mean for GradientSync."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn

from collectives._operations.runner import meet, refuse_in_background
from collectives.comm._api.base import Communicator, MismatchError, UsageError

from .batch_norm import EVERY_RANK, SyncBatchNorm, communicator_of, is_batch_norm, uses_batch_statistics

_REMEDY = "Call cc.SyncBatchNorm.convert(comm, model)"


class Norms:
    """Looks at the layers' classes at each step, since `SyncBatchNorm.convert` changes them in place."""

    def __init__(self, layers: Iterable[tuple[str, nn.Module]]) -> None:
        self._layers = {name or type(each).__name__: each for name, each in layers if is_batch_norm(each)}
        self._torchs = {name: each for name, each in self._layers.items() if type(each) is nn.SyncBatchNorm}

    def per_rank_warning(self) -> str | None:
        for name, layer in self._layers.items():
            if not isinstance(layer, nn.SyncBatchNorm | SyncBatchNorm):
                return (
                    f"BatchNorm statistics are per rank (first in {name}), so results depend on the number "
                    f"of ranks. {_REMEDY}, or use GroupNorm or LayerNorm"
                )
        return None

    def check_torchs_layers(self) -> None:
        """Without a process group, torch's SyncBatchNorm quietly acts as a plain BatchNorm."""
        for name, layer in self._torchs.items():
            active = isinstance(layer, nn.SyncBatchNorm) and layer.training
            if active and not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
                raise UsageError(
                    f"layer {name} is torch's SyncBatchNorm, which without torch.distributed uses only this "
                    f"rank's rows. {_REMEDY}"
                )

    def mix_gradients(self) -> bool:
        return any(map(uses_batch_statistics, self._ours())) if self._layers else False

    def meet(self, call: str) -> None:
        """A rank that skipped forward comes here while the others wait in a layer, and all of them raise."""
        try:
            for comm in self._communicators():
                meet(call, comm)
        except MismatchError as error:
            error.add_note(EVERY_RANK)
            raise

    def refuse(self, call: str, error: UsageError) -> None:
        """In place of `meet`: release the other ranks from the layer or the meeting that they wait in."""
        for comm in self._communicators():
            refuse_in_background(call, comm, error)

    def _ours(self) -> list[SyncBatchNorm]:
        return [layer for layer in self._layers.values() if isinstance(layer, SyncBatchNorm)]

    def _communicators(self) -> Iterable[Communicator]:
        if not self._layers:
            return ()
        return {
            id(comm): comm for comm in map(communicator_of, self._ours()) if comm and comm.size > 1
        }.values()
