"""Device names, the inventory of devices, and the links that NVML reports."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import standin

from collectives.comm._base.device import Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError
from collectives.comm._system import nvml
from collectives.comm._system.inventory import default_device, devices, gpus, require

CARDS = standin.Machine(8).cards


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def install_nvml(monkeypatch):
    pynvml = pytest.importorskip("pynvml")

    def install(count, layout="pcie"):
        standin.nvml.install(standin.Machine(count, layout), monkeypatch.setattr)
        return pynvml

    return install


def run(body, **settings):
    prelude = "import os, sys, pytest\nfrom collectives.comm._system.inventory import *\n"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STANDIN_", "CUDA_"))}
    environment = inherited | settings | {"PYTHONPATH": str(Path(standin.__file__).parents[1])}
    command = [sys.executable, "-c", prelude + textwrap.dedent(body)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr


needs_standin = pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or "")


@pytest.mark.parametrize("text", ["cpu", "cuda", "cuda:1", "hip:0", "metal", "wgpu", "opencl", "opencl:12"])
def test_a_device_prints_as_it_was_parsed(text):
    device = Device(text)
    assert str(device) == text
    assert repr(device) == f"Device('{text}')"
    assert {device, Device(device), pickle.loads(pickle.dumps(device))} == {Device(text)}


def test_a_device_is_an_immutable_kind_and_index():
    device = Device("cuda", 1)
    assert (device.kind, device.index) == ("cuda", 1)
    assert len({device, Device("cuda:1"), Device("cuda:0"), Device("cuda"), Device("hip:1")}) == 4
    with pytest.raises(AttributeError):
        device.index = 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpu:0"], "unknown kind in 'gpu:0'. The kinds are cpu, cuda"),
        ([""], "unknown kind"),
        (["cuda:"], "index of 0 or more"),
        (["cuda:²"], "index of 0 or more"),
        (["cuda", -1], "index of 0 or more"),
        (["cuda:0", 1], "got 'cuda:0:1'"),
        (["cuda", 1.0], "must be an integer"),
        (["cpu:0"], "takes no index"),
        ([0], "expected a name"),
    ],
)
def test_bad_names_are_explained(arguments, message):
    with pytest.raises(UsageError, match=message):
        Device(*arguments)


def test_without_gpu_packages_there_is_the_cpu(no_cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    (cpu,) = devices()
    assert cpu.device == default_device() == require("cpu") == Device("cpu")
    assert cpu.name
    assert 0 < cpu.free_memory <= cpu.total_memory == psutil.virtual_memory().total
    assert 0 <= cpu.utilization <= 100
    assert cpu.cpu_affinity
    with pytest.raises(BackendUnavailableError, match="pip install nvidia-ml-py"):
        nvml.links([CARDS[0].uuid])


@pytest.mark.parametrize("name", ["cuda:0", "hip:0", "metal", "wgpu", "opencl"])
def test_a_missing_runtime_is_named(no_cupy, name):
    with pytest.raises(BackendUnavailableError, match=f"the {Device(name).kind} runtime is not installed"):
        require(name)


def test_nvml_describes_gpus_without_cupy(no_cupy, install_nvml):
    install_nvml(6)
    assert [str(info.device) for info in devices()] == ["cpu", *(f"cuda:{index}" for index in range(6))]
    assert gpus()[5]._asdict() == {
        "device": Device("cuda:5"),
        "name": "Stand-in GPU",
        "total_memory": 4 << 30,
        "free_memory": (4 << 30) - (6 << 20),
        "utilization": 55,
        "numa_node": 1,
        "cpu_affinity": tuple(range(48, 96)),
        "uuid": CARDS[5].uuid,
        "pci_id": "0000:6A:00.0",
    }
    assert default_device() == Device("cpu")


@pytest.mark.parametrize(
    ("setting", "numbers"),
    [
        ("2, 0", [2, 0]),
        (f"{CARDS[3].uuid},{CARDS[1].uuid[:10]}", [3, 1]),
        ("1,7,2", [1]),
        ("1,1", []),
        ("GPU-", []),
        ("-1", []),
        ("", []),
    ],
)
def test_visible_devices_without_cupy(no_cupy, install_nvml, monkeypatch, setting, numbers):
    install_nvml(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    expected = [(index, CARDS[number].uuid) for index, number in enumerate(numbers)]
    assert [(info.device.index, info.uuid) for info in gpus()] == expected


def test_refused_queries_leave_gaps(no_cupy, install_nvml, monkeypatch):
    pynvml = install_nvml(2)

    def refuse(*_):
        raise pynvml.NVMLError_NotSupported()

    for query in "UtilizationRates", "CpuAffinity", "MemoryAffinity", "TopologyCommonAncestor", "P2PStatus":
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", refuse)
    first, second = gpus()
    assert (first.utilization, first.numa_node, first.cpu_affinity) == (None, None, ())
    assert nvml.links([first.uuid, second.uuid])[0][1] == ("SYS", False)


@pytest.mark.parametrize(
    ("layout", "labels", "reachable"),
    [
        ("pcie", "X PIX PXB PHB NODE SYS", [True] * 5 + [False]),
        ("nvlink-pairs", "X NV2 PXB PHB NODE SYS", [True] * 5 + [False]),
        ("nvswitch", "X NV12 NV12 NV12 NV12 NV12", [True] * 6),
    ],
)
def test_links(install_nvml, layout, labels, reachable):
    install_nvml(6, layout)
    matrix = nvml.links([card.uuid for card in CARDS[:6]])
    assert matrix[0] == [row[0] for row in matrix] == list(zip(labels.split(), reachable, strict=True))
    backwards = nvml.links([card.pci_id.lower() for card in CARDS[5::-1]])
    assert backwards == [row[::-1] for row in matrix[::-1]]
    with pytest.raises(UsageError, match=CARDS[7].uuid):
        nvml.links([CARDS[7].uuid])


@needs_standin
def test_cuda_decides_the_numbering():
    run(
        """
        import standin
        cards = standin.install(4).cards
        assert [info.uuid for info in gpus()] == [cards[2].uuid, cards[3].uuid]
        assert default_device() == require("cuda") == Device("cuda:0")
        assert require("cuda:1") == Device("cuda:1")
        with pytest.raises(UsageError, match="no such device; 2 are present .CUDA_VISIBLE_DEVICES='1,0'"):
            require("cuda:2")
        with pytest.raises(BackendUnavailableError, match="hip runtime is not installed"):
            require("hip:0")

        for local_rank, index in (1, 1), (2, 0):
            os.environ.update(PMI_RANK="4", PMI_SIZE="6", MPI_LOCALRANKID=str(local_rank))
            assert default_device() == require("cuda") == Device("cuda", index)

        sys.modules["pynvml"] = None
        assert [(info.name, info.pci_id, info.uuid) for info in gpus()] == [
            ("Stand-in GPU", card.pci_id, None) for card in cards[2:]
        ]
        """,
        CUDA_VISIBLE_DEVICES="1,0",
    )


@needs_standin
def test_a_runtime_with_no_gpus():
    run("""
        import standin
        standin.install(0)
        assert gpus() == [] and default_device() == Device("cpu")
        with pytest.raises(UsageError, match="no such device; 0 are present"):
            require("cuda")
    """)


@needs_standin
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine with no NVIDIA driver")
def test_cupy_with_no_driver():
    run("""
        assert not {"cupy_backends", "pynvml", "psutil"} & set(sys.modules)
        assert gpus() == [] and default_device() == Device("cpu")
        with pytest.raises(BackendUnavailableError, match="GPU driver"):
            require("cuda:0")
        assert not {"cupy", "torch"} & set(sys.modules)
    """)
