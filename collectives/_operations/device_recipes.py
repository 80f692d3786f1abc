"""The fast path of collectives on a GPU's tensors. `comm/csrc/fast_path/device.c` is its other half.

It takes the calls in which all ranks have tensors of one shape, and all get a result. The agreement round
then settles every length, and the work can be enqueued at once.
"""

from typing import Any

from collectives._arrays import wrapper_for
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Communicator, is_from_signal_handler
from collectives.comm._api.group import Pattern

from .outs import target_for
from .placement import apart_from
from .rows import with_length

#: A digest of the shape, the bytes to count, the source and the target.
_Checked = tuple[int, int, Tensor, Tensor]


def recipe_for(
    call: str, x: object, pattern: Pattern, size: int, keeps_version: bool
) -> "DeviceRecipe | None":
    wrap, dtype = wrapper_for(type(x)), pattern.dtype
    if not (wrap and dtype) or (pattern.op and dtype.name.startswith("float8")):  # that one is staged
        return None
    all_get_results = pattern.in_place or pattern.sender is pattern.receiver is None
    return DeviceRecipe(call, wrap, pattern, size, keeps_version) if all_get_results else None


class DeviceRecipe:
    """It must not refer to its communicator, which would then never be freed. The `hooks` keep what does."""

    def __init__(self, call: str, wrap: Any, pattern: Pattern, size: int, keeps_version: bool) -> None:
        self._call, self._wrap, self._pattern, self._size = call, wrap, pattern, size
        self._dtype, self._op, _, _, self._is_cut, self._in_place = pattern
        self._keeps_version = keeps_version

    def check(self, hooks: Any, x: Any, out: Any) -> _Checked | None:
        """None declines the call. The general path then raises whatever is wrong."""
        queue = hooks.queue
        try:
            target = source = self._wrap(x.data if self._keeps_version else x)
            if source.device != queue.device or source.dtype is not self._dtype:
                return None
            if self._in_place:
                source.check_writable("x")
            elif (target := self._target_for(source, out)) is None:
                return None
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return None
        if queue.gpu_work:
            queue.join_gpu_work()
        return hash(source.shape), (x if self._op or self._is_cut else target.source).nbytes, source, target

    def _target_for(self, source: Tensor, out: Any) -> Tensor | None:
        """None unless the rows make equal parts, and `out` is on the same stream."""
        shape, size = source.shape, self._size
        source.check_detached()
        if self._is_cut or not self._op:
            if not shape or (self._is_cut and shape[0] % size):
                return None
            rows = shape[0] // size if self._is_cut else shape[0]
            shape = with_length(shape, 0, rows if self._op else rows * size)
        target = target_for(out, source, shape)
        return target if target.device == source.device and target.library == source.library else None

    def run(self, comm: Communicator, hooks: Any, source: Tensor, target: Tensor) -> Any:
        result = data = source.read(True)
        if target is not source:
            result = target.reserve(True)
            # The one overlap that needs no copy is that of a rank's share, lying in its place in the whole.
            offset = comm.rank * (data.count if data.count < result.count else -result.count)
            data = apart_from(result, data, None if data.count == result.count else offset)
        direct = hooks.direct.get(self) or hooks.find_direct(self, self._call, self._pattern, data)
        if direct and data.count:
            direct(data, result)
        else:
            size = self._size
            sent, received = [data.count // size] * size, [result.count // size] * size
            hooks.move_buffers(comm, self._call, self._pattern, data, result, sent, received)
        target.commit(result)
        return target.source
