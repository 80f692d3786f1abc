"""What this machine has. Children find out, since a process that has loaded CuPy cannot use the stand-in."""

import ctypes
import json
from functools import cache
from typing import NamedTuple

from . import runner

_QUESTIONS = {
    "torch": """
import torch
assert torch.cuda.is_available(), "it was built without CUDA, or for a newer driver"
found = torch.cuda.device_count(), torch.cuda.get_device_name(0), f"torch {torch.__version__}"
""",
    "cupy": """
import cupy
runtime = cupy.cuda.runtime
found = runtime.getDeviceCount(), runtime.getDeviceProperties(0)["name"].decode(), f"CuPy {cupy.__version__}"
""",
    "nccl": """
import cupy.cuda.nccl as nccl, cupy
assert nccl.available, "CuPy finds no NCCL library"
found = cupy.cuda.runtime.getDeviceCount(), "", f"NCCL {nccl.get_version()}"
""",
}


class Found(NamedTuple):
    gpus: int
    name: str
    words: str  # the library's version, or why it has no GPUs


@cache
def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@cache
def ask(library):
    if not has_driver():
        return Found(0, "", "there is no NVIDIA driver")
    source = f"{_QUESTIONS[library]}import json; print(json.dumps(found))"
    status, output = runner.python(None, "-c", source, timeout=120)
    last = output.strip().rpartition("\n")[2]
    return Found(*json.loads(last)) if status == 0 else Found(0, "", f"{library} can use no GPU: {last}")


def describe():
    found = [ask(library) for library in _QUESTIONS]
    best = max(found, key=lambda each: each.gpus)
    words = dict.fromkeys(each.words for each in found)
    return "; ".join([f"{best.gpus} × {best.name}" if best.gpus else "No GPU", *words])
