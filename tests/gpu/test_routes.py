"""The route between two devices, by what NVML says of the stand-in's machine."""

import sys

import pytest
import standin

from collectives.comm._base.device import Device
from collectives.comm._base.errors import BackendUnavailableError
from collectives.comm._system.routes import route


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Without CuPy, GPUs have NVML's numbers."""
    pytest.importorskip("pynvml")
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    standin.nvml.install(standin.Machine(8, "nvlink-pairs"), monkeypatch.setattr)


def test_nearer_gpus_are_quicker():
    routes = [route(Device("cuda:0"), Device("cuda", index), 1 << 26) for index in (0, 1, 2, 7)]
    assert [kind for kind, _ in routes] == ["copy", "peer-to-peer", "peer-to-peer", "pinned staging"]
    seconds = [seconds for _, seconds in routes]
    assert seconds == sorted(set(seconds))


@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [("cpu", "cpu", "copy"), ("cpu", "cuda:3", "pinned staging"), ("cuda:3", "cpu", "pinned staging")],
)
def test_the_host(source, target, kind):
    short, long = (route(Device(source), Device(target), nbytes) for nbytes in (0, 1 << 20))
    assert short.kind == long.kind == kind
    assert 0 < short.seconds < long.seconds


def test_a_missing_runtime_is_named():
    with pytest.raises(BackendUnavailableError, match="metal runtime is not installed"):
        route(Device("cpu"), Device("metal"), 1)
