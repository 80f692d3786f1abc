"""A CUDA 12 build of torch and no CuPy, as far as the choice of a device can tell. No tensor can go there."""

import sys
from types import SimpleNamespace

import pytest


def install(count, monkeypatch=None):
    """Returns the state, whose `current` is None until a GPU has been chosen."""
    import torch

    patch, state = monkeypatch or pytest.MonkeyPatch(), SimpleNamespace(current=None)
    card = {"name": "Pretended GPU", "total_memory": 1 << 30, "pci_domain_id": 0, "pci_device_id": 0}
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "is_initialized": lambda: state.current is not None,
        "current_device": lambda: state.current,
        "set_device": lambda index: setattr(state, "current", index),
        "get_device_properties": lambda index: SimpleNamespace(**card, pci_bus_id=0x1A + index),
    }
    for name, function in cuda.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch.version, "cuda", "12.8")
    for name in ("cupy", "cupy_backends.cuda.api.runtime"):
        patch.setitem(sys.modules, name, None)
    return state
