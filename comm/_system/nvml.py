"""What NVIDIA's management library says about this host's GPUs and the links between them.

NVML sees every GPU, whatever CUDA_VISIBLE_DEVICES says, and numbers them in its own order. So GPUs
are named here by UUID or PCI id, never by index.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from collectives.comm._base.errors import BackendUnavailableError, UsageError

_MASK_WORDS = 64  # of 64 bits each: room for 4096 CPUs
_P2P_READ = 0  # pynvml's own constant is a tuple, by a typo
_SWITCH = "switch"

# By NVML's level of the nearest common PCIe ancestor. Two GPUs on one board (0) share a switch.
_PCIE_LABELS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


class Gpu(NamedTuple):
    """Memory is in bytes and utilisation in percent. What the driver does not report is None or empty."""

    uuid: str
    pci_id: str
    name: str
    total_memory: int | None
    free_memory: int | None
    utilization: float | None
    numa_node: int | None
    cpu_affinity: tuple[int, ...]


class Link(NamedTuple):
    """`label` is spelt as by `nvidia-smi topo -m`: X (the same GPU), NV<links>, PIX, PXB, PHB, NODE, SYS."""

    label: str
    peer_to_peer: bool


def gpus() -> list[Gpu]:
    """Every GPU that this process may query, in PCI order. `BackendUnavailableError` without NVML."""
    with _library() as nvml:
        indices = range(nvml.nvmlDeviceGetCount())
        handles = [_ask(nvml, nvml.nvmlDeviceGetHandleByIndex, index) for index in indices]
        found = [_describe(nvml, handle) for handle in handles if handle is not None]
    return sorted(found, key=lambda gpu: gpu.pci_id)


def links(identifiers: Sequence[str]) -> list[list[Link]]:
    """The link from each GPU to each, as `[source][destination]`, for GPUs named by UUID or PCI id."""
    with _library() as nvml:
        ends = [_end(nvml, identifier) for identifier in identifiers]
        return [[_link(nvml, source, destination) for destination in ends] for source in ends]


def normal_pci_id(pci_id: str) -> str:
    """One spelling for CUDA's "0000:1a:00.0" and NVML's "00000000:1A:00.0"."""
    domain, _, rest = pci_id.upper().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"


@contextmanager
def _library() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError as error:
        raise BackendUnavailableError("NVML is not installed: pip install nvidia-ml-py.") from error
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()  # counted, so other users of NVML are not disturbed
    except pynvml.NVMLError as error:
        raise BackendUnavailableError(f"NVML cannot query the NVIDIA driver: {error}.") from error


def _ask(nvml: Any, query: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None: virtual machines, MIG and older drivers each refuse some queries."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def _members(mask: Sequence[int] | None) -> tuple[int, ...]:
    return tuple(
        64 * i + bit for i, word in enumerate(mask or ()) if word for bit in range(64) if word >> bit & 1
    )


def _describe(nvml: Any, handle: object) -> Gpu:
    memory = _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    load = _ask(nvml, nvml.nvmlDeviceGetUtilizationRates, handle)
    nodes = _members(
        _ask(nvml, nvml.nvmlDeviceGetMemoryAffinity, handle, _MASK_WORDS, nvml.NVML_AFFINITY_SCOPE_NODE)
    )
    return Gpu(
        uuid=nvml.nvmlDeviceGetUUID(handle),
        pci_id=normal_pci_id(nvml.nvmlDeviceGetPciInfo(handle).busId),
        name=nvml.nvmlDeviceGetName(handle),
        total_memory=None if memory is None else memory.total,
        free_memory=None if memory is None else memory.free,
        utilization=None if load is None else float(load.gpu),
        numa_node=nodes[0] if len(nodes) == 1 else None,
        cpu_affinity=_members(_ask(nvml, nvml.nvmlDeviceGetCpuAffinity, handle, _MASK_WORDS)),
    )


class _End(NamedTuple):
    """A GPU, with its active NVLinks counted by where they lead: a PCI id, or `_SWITCH`."""

    handle: object
    pci_id: str
    nvlinks: Counter[str]


def _end(nvml: Any, identifier: str) -> _End:
    find = nvml.nvmlDeviceGetHandleByPciBusId if ":" in identifier else nvml.nvmlDeviceGetHandleByUUID
    handle = _ask(nvml, find, identifier)
    if handle is None:
        raise UsageError(f"No GPU on this host has the UUID or PCI id {identifier!r}.")
    nvlinks: Counter[str] = Counter()
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if not _ask(nvml, nvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _ask(nvml, nvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        remote = _ask(nvml, nvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        # A virtual machine hides its switches, so an active link to nowhere leads to one.
        to_switch = kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH or remote is None
        nvlinks[_SWITCH if to_switch else normal_pci_id(remote.busId)] += 1
    return _End(handle, normal_pci_id(nvml.nvmlDeviceGetPciInfo(handle).busId), nvlinks)


def _link(nvml: Any, a: _End, b: _End) -> Link:
    if a.pci_id == b.pci_id:
        return Link("X", True)
    status = _ask(nvml, nvml.nvmlDeviceGetP2PStatus, a.handle, b.handle, _P2P_READ)
    peer_to_peer = status == nvml.NVML_P2P_STATUS_OK
    if count := a.nvlinks[b.pci_id] + min(a.nvlinks[_SWITCH], b.nvlinks[_SWITCH]):
        return Link(f"NV{count}", peer_to_peer)
    level = _ask(nvml, nvml.nvmlDeviceGetTopologyCommonAncestor, a.handle, b.handle)
    return Link(_PCIE_LABELS.get(level, "SYS"), peer_to_peer)
