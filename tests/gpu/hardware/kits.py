"""What the checks need of an array library and a machine.

Work goes on the current stream, and `with kit.on(stream):` changes that. In every library, `x[...] = y`
enqueues a copy, and `kit.numpy(x)` waits for the current stream alone.
"""

import ctypes
import time
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from importlib import import_module

import numpy as np
from support.libraries import LIBRARIES

CYCLES_PER_SECOND = 2_000_000_000  # near enough, for any GPU

CUDA_SOURCE = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
extern "C" __global__ void require(int condition) { assert(condition); }
"""


def rehearsed(check):
    """Runs it first with no long kernels. CUDA may wait for the GPU when it loads a kernel or takes memory,
    and NCCL when it connects, which would hide a missing wait or look like a needless one."""

    @wraps(check)
    def twice(comm, kit, **others):
        for kit.rehearsing in (True, False):
            check(comm, kit, **others)
            kit.synchronize()

    return twice


class Kit:
    rehearsing = False

    def __init__(self, comm):
        self.comm = comm
        self.numpy = self.library.numpy

    @classmethod
    @cache
    def streams(cls):
        """Two that wait for no other. They are always the same, since allocators cache by stream."""
        return cls.new_stream(), cls.new_stream()

    def array(self, values):
        """Ready for use on any stream."""
        array = self.library.tensor(values)
        self.synchronize()
        return array

    def zeros(self, count, dtype="float64"):
        return self.array(np.zeros(count, dtype))

    def long_kernel(self, seconds=0.3):
        """Returns a function that says whether it has ended."""
        self.spin(0 if self.rehearsing else seconds)
        return self.mark()

    @contextmanager
    def held(self):
        """The block begins behind a long kernel. On NCCL it must not wait for that; staging has to."""
        if self.rehearsing or self.comm.backend != "nccl":
            self.long_kernel()
            yield
            return
        with self.outlasting_kernel() as ended:
            yield
            time.sleep(0.05)  # so that work which fails to wait has its chance to run
            assert not ended(), "the host waited for the GPU"

    def outlasting_kernel(self):
        return nullcontext(self.long_kernel(1.5))

    def gpus_with_a_context(self):
        driver, found = ctypes.CDLL("libcuda.so.1"), set()
        count, device, flags, active = (ctypes.c_int() for _ in range(4))
        assert driver.cuDeviceGetCount(ctypes.byref(count)) == 0
        for index in range(count.value):
            assert driver.cuDeviceGet(ctypes.byref(device), index) == 0
            assert driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0
            if active.value:
                found.add(index)
        return found


class Torch(Kit):
    library = LIBRARIES["torch-cuda"]

    @classmethod
    def load(cls):
        cls.torch = import_module("torch")  # before CuPy, so that torch's NCCL is the one loaded

    @classmethod
    def new_stream(cls):
        return cls.torch.cuda.Stream()

    def on(self, stream):
        return self.torch.cuda.stream(stream)

    def handle(self, stream):
        return stream.cuda_stream

    def copy_of(self, x):
        return x.clone()

    def follow(self, stream):
        """The current stream waits for that one."""
        self.torch.cuda.current_stream().wait_stream(stream)

    def spin(self, seconds):
        self.torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

    def mark(self):
        return self.torch.cuda.current_stream().record_event().query

    def synchronize(self):
        self.torch.cuda.synchronize()

    def capture(self, work, meanwhile):
        """Returns what replays `work`. `torch.cuda.graph` would first wait for all pending work."""
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="global")
        try:
            work()
            meanwhile()
        finally:
            graph.capture_end()
        return graph.replay

    def assert_on_device(self, condition):
        self.torch._assert_async(self.torch.full((), condition, device="cuda"))

    def reserved_bytes(self):
        return self.torch.cuda.memory_reserved()

    def empty_cache(self):
        self.torch.cuda.empty_cache()

    def name_and_memory(self):
        properties = self.torch.cuda.get_device_properties(self.comm.device)
        return properties.name, properties.total_memory


class CuPy(Kit):
    library = LIBRARIES["cupy"]

    @classmethod
    def load(cls):
        cls.cupy = import_module("cupy")

    @classmethod
    def new_stream(cls):
        return cls.cupy.cuda.Stream(non_blocking=True)

    @classmethod
    @cache
    def kernel(cls, name):
        return cls.cupy.RawKernel(CUDA_SOURCE, name)

    def on(self, stream):
        return stream

    def handle(self, stream):
        return stream.ptr

    def copy_of(self, x):
        return x.copy()

    def spin(self, seconds):
        self.kernel("spin")((1,), (1,), (np.int64(seconds * CYCLES_PER_SECOND),))

    def mark(self):
        event = self.cupy.cuda.get_current_stream().record(self.cupy.cuda.Event(disable_timing=True))
        return lambda: event.done

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def capture(self, work, meanwhile):
        stream = self.cupy.cuda.get_current_stream()
        stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            work()
            meanwhile()
        finally:
            graph = stream.end_capture()
        return graph.launch

    def assert_on_device(self, condition):
        self.kernel("require")((1,), (1,), (np.int32(condition),))

    def reserved_bytes(self):
        return self.cupy.get_default_memory_pool().total_bytes()

    def empty_cache(self):
        self.cupy.get_default_memory_pool().free_all_blocks()

    def name_and_memory(self):
        properties = self.cupy.cuda.runtime.getDeviceProperties(self.cupy.cuda.get_device_id())
        return properties["name"].decode(), properties["totalGlobalMem"]


class CuPyOnTheStandIn(CuPy):
    @classmethod
    def load(cls):
        cls.standin = import_module("standin")
        cls.standin.install()
        super().load()

    def spin(self, seconds):
        self.standin.kernels.launch(lambda: time.sleep(seconds), self.cupy.cuda.get_current_stream())

    @contextmanager
    def outlasting_kernel(self):
        """It ends with the block, however busy the machine is."""
        with self.standin.hold(self.cupy.cuda.get_current_stream(), timeout=10):
            yield self.mark()

    def capture(self, work, meanwhile):
        """The stand-in refuses to end a capture that was spoilt, but it cannot launch a graph."""
        super().capture(work, meanwhile)
        return work

    def assert_on_device(self, condition):
        if not condition:
            self.standin.device_side_assert(self.cupy.cuda.get_current_stream())

    def gpus_with_a_context(self):
        return self.standin.contexts()


class TorchOnTheCpu(Torch):
    library = LIBRARIES["torch"]

    @classmethod
    def new_stream(cls):
        return None

    def on(self, stream):
        return nullcontext()

    def mark(self):
        return lambda: True

    def nothing(self, *arguments):
        pass

    follow = spin = synchronize = nothing


KITS = {"torch": Torch, "cupy": CuPy, "cupy-stand-in": CuPyOnTheStandIn, "torch-cpu": TorchOnTheCpu}
