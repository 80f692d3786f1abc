"""Poisons memory as it returns to CuPy's pools, which may hand it out again at once."""

import ctypes

from . import build

POISON = 0xA5


class _PinnedBlock:
    """Pinned memory from the pool, overwritten as soon as nothing refers to it."""

    def __init__(self, pooled):
        self.pooled = pooled
        self.ptr = pooled.ptr
        self.size = pooled.size()

    def __del__(self, memset=ctypes.memset, poison=POISON):  # globals may be gone at exit
        memset(self.ptr, poison, self.size)


def install():
    import cupy

    address = stream_handle = ctypes.c_ssize_t
    poison = build.function(
        "standin_poison", ctypes.py_object, address, ctypes.c_size_t, ctypes.c_int, stream_handle
    )
    pool, pinned_pool = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    in_use = {}

    class Block:
        """Not a `PythonFunctionAllocator`, whose memory cannot be freed from a reference cycle."""

        def __init__(self, size):
            pooled, stream = pool.malloc(size), cupy.cuda.get_current_stream()
            self.place = pooled.ptr, size, pooled.device_id, stream.ptr
            in_use[id(self)] = pooled, stream  # out of the garbage collector's reach

        def __del__(self):
            # The next array on the allocating stream could overwrite the block this early, and no earlier.
            if id(self) in in_use:
                poison(*self.place)
                del in_use[id(self)]

    def allocate(size):
        if not size:
            return pool.malloc(0)
        block = Block(size)
        pointer, _, device, _ = block.place
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, size, block, device), 0)

    def allocate_pinned(size):
        return cupy.cuda.PinnedMemoryPointer(_PinnedBlock(pinned_pool.malloc(size)), 0)

    cupy.cuda.set_allocator(allocate)
    cupy.cuda.set_pinned_memory_allocator(allocate_pinned)
