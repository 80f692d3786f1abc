"""The memory in which ranks gather their bytes when they do not all share a segment.

It holds a frame for each rank, one after another: this rank's first, and then the others' as they arrive. So
what a rank passes on is always a prefix of it, and needs no packing. The fast path writes and reads frames
here too.
"""

import struct
from collections.abc import Iterator

from collectives.comm._base.pool import sparse_memory

_HEAD = struct.Struct("<II")  # the frame's length, without the padding to a whole word; and its mark
LAST, MORE, FROM_FAST_PATH = range(3)  # the marks; MORE says that the rank has more bytes than fit

#: How much of a tensor may travel with its fingerprint, in all frames together. Every rank gets every frame,
#: which wastes nothing between two ranks.
_INLINE_BYTES, _INLINE_BYTES_OF_A_PAIR = 1 << 18, 1 << 21
_POST_BYTES = 2048  # more than the rest of a post, besides a word for each rank


class Frames:
    def __init__(self, size: int) -> None:
        self.size = size
        self.inline_bytes = (_INLINE_BYTES_OF_A_PAIR if size == 2 else _INLINE_BYTES) // size // 8 * 8
        self.longest = self.inline_bytes + _POST_BYTES + 8 * size  # of a frame's content
        self.memory = sparse_memory(size * (_HEAD.size + self.longest))
        self._words = self.memory.cast("I")

    def limit_to(self, nbytes: int) -> None:
        """Let no more than that travel with the fingerprints. Ranks need not agree on it."""
        self.inline_bytes = min(self.inline_bytes, nbytes // self.size)

    def end_of(self, count: int) -> int:
        """Where the first `count` frames end."""
        end = 0
        while count:
            end += (self._words[end // 4] + 7) & -8
            count -= 1
        return end

    def put_own(self, content: bytes, mark: int) -> None:
        _HEAD.pack_into(self.memory, 0, _HEAD.size + len(content), mark)
        self.memory[_HEAD.size : _HEAD.size + len(content)] = content

    def __iter__(self) -> Iterator[tuple[int, memoryview]]:
        """Each frame's mark and content."""
        start = 0
        for _ in range(self.size):
            length, mark = _HEAD.unpack_from(self.memory, start)
            yield mark, self.memory[start + _HEAD.size : start + length]
            start += (length + 7) & -8
