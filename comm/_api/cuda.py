"""Device buffers and streams. It imports CuPy."""

from collectives.comm._cuda.buffer import GpuBuffer, gpu_scratch, pinned_buffer
from collectives.comm._cuda.streams import DeviceStream, cupy_stream, current_index, foreign_stream
