"""How data gets from one of this host's devices to another, and how long that should take."""

from typing import NamedTuple

from collectives.comm._base.arguments import checked_int
from collectives.comm._base.device import CPU, Device
from collectives.comm._base.errors import BackendUnavailableError, UsageError
from collectives.topology import Place, Topology
from collectives.topology._estimates import ESTIMATES, GPU

from . import inventory, nvml

COPY, PEER_TO_PEER, STAGING = "copy", "peer-to-peer", "pinned staging"


class Route(NamedTuple):
    """`seconds` is a prediction from the default link figures, not a measurement."""

    kind: str
    seconds: float


def route(source: Device, target: Device, nbytes: int) -> Route:
    """The way that `nbytes` take between two of `devices()`."""
    nbytes = checked_int("nbytes", nbytes, 0)
    source, target = Device(source), Device(target)
    pci_ids = _pci_ids([device for device in (source, target) if device != CPU])
    if not pci_ids:
        return Route(COPY, _crossing("shared_memory", nbytes))
    if len(pci_ids) == 1:
        return Route(STAGING, _crossing("shared_memory", nbytes) + _crossing("pcie", nbytes))
    if pci_ids[0] == pci_ids[1]:
        return Route(COPY, GPU.call + nbytes * GPU.fold)
    try:
        link = nvml.links(pci_ids)[0][1]
    except (BackendUnavailableError, UsageError):  # NVML does not know them, so assume the worst
        link = nvml.Link("SYS", peer_to_peer=False)
    places = [Place("here", None, f"cuda:{index}") for index in range(2)]
    pair = Topology.from_places(places, gpu_links={"here": [["X", link.label], [link.label, "X"]]})
    seconds = pair.latency(0, 1) + nbytes / pair.bandwidth(0, 1)
    if link.peer_to_peer:
        return Route(PEER_TO_PEER, seconds)
    return Route(STAGING, _crossing("pcie", nbytes) + max(seconds, _crossing("pcie", nbytes)))


def _crossing(kind: str, nbytes: int) -> float:
    return ESTIMATES[kind].latency + nbytes / ESTIMATES[kind].bandwidth


def _pci_ids(devices: list[Device]) -> list[str]:
    present = {gpu.device: gpu.pci_id or "" for gpu in inventory.gpus()} if devices else {}
    return [present[device if device in present else inventory.require(device)] for device in devices]
