"""A model's buffers, which GradientSync broadcasts at the end of each step."""

from torch import Tensor, nn

from collectives._arrays import wrap
from collectives._operations.copies import broadcast
from collectives._operations.objects import all_gather_object
from collectives.comm._api.base import Communicator, MismatchError, UsageError
from collectives.comm._api.group import Signature

from .batch_norm import is_batch_norm
from .tensors import describe, overwrite, same_values, unexpanded

_REMEDY = "Pass broadcast_buffers=False to leave each rank's buffers alone"


class Buffers:
    """Looks them up at each step, since a forward pass may make or replace them."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        self._places = {
            f"{path}.{key}".lstrip("."): (layer, key)
            for path, layer in layers.items()
            for key in layer._buffers.keys()  # noqa: SIM118 (a ScriptModule's table is not iterable)
        }
        self._statistics = {name for name, (layer, _) in self._places.items() if is_batch_norm(layer)}

    def signature(self) -> Signature:
        """Checks that they can be sent."""
        found = self._current()
        for name, buffer in found.items():
            try:
                wrap(buffer)
            except UsageError as error:
                raise UsageError(f"buffer {name}: {error}. {_REMEDY}") from None
        return {f"buffer {name}": describe(found[name]) if name in found else None for name in self._places}

    def _current(self) -> dict[str, Tensor]:
        return {
            name: unexpanded(buffer)
            for name, (layer, key) in self._places.items()
            if (buffer := layer._buffers[key]) is not None
        }

    def broadcast(self, comm: Communicator, root: int) -> list[str]:
        """Returns the names of the buffers that this changed, apart from BatchNorm's.

        A graph that awaits its backward pass may hold a buffer, and autograd refuses to go on once that has
        been written. So a buffer travels as a copy, and is written only if it differs. BatchNorm's running
        statistics play no part in backward, and are written without telling autograd, as the layer does.
        """
        if not self._places:
            return []
        found, statistics = self._current(), self._statistics
        sent = {name: each.data if name in statistics else each.data.clone() for name, each in found.items()}
        try:
            broadcast(comm, sent, root)
        except (MismatchError, UsageError) as error:  # one or the other on every rank
            if not self._forget_uneven_caches(comm):
                error.add_note(f"x is the model's buffers. {_REMEDY}")
                raise
            return self.broadcast(comm, root)
        if comm.rank == root:
            return []
        changed = [
            name for name in found if name not in statistics and not same_values(found[name], sent[name])
        ]
        for name in changed:
            overwrite(found[name], sent[name])
        return changed

    def _forget_uneven_caches(self, comm: Communicator) -> bool:
        """A buffer outside the state whose shape follows a rank's own data stays that rank's own."""
        found = self._current()
        caches = {
            name: describe(found[name]) if name in found else None
            for name, (layer, key) in self._places.items()
            if key in layer._non_persistent_buffers_set
        }
        everyones = all_gather_object(comm, caches)
        uneven = {name for theirs in everyones for name, _ in theirs.items() ^ everyones[0].items()}
        for name in uneven:
            self._places.pop(name, None)
        return bool(uneven)
