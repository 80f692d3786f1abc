"""Replaces pynvml's functions with answers about a `Machine`. Its constants, structures and errors stay."""

import ctypes
import functools

from .machine import MEMORY, NAME

_SWITCH_PCI_ID = "0000:F0:00.0"


def install(machine, patch=setattr):
    """NVML alone needs neither CuPy nor a compiler. Pass `monkeypatch.setattr` to have it undone."""
    import pynvml

    library = _Library(machine, pynvml)
    for name in vars(_Library):
        if name.startswith("nvml"):
            patch(pynvml, name, functools.partial(library.call, name))


class _Library:
    """Methods have the names of pynvml's functions. A handle is a `Card`."""

    def __init__(self, machine, pynvml):
        self.machine = machine
        self.api = pynvml
        self.users = 0

    def call(self, name, *arguments):
        if not self.users and name != "nvmlInit":
            raise self.api.NVMLError_Uninitialized()
        return getattr(self, name)(*arguments)

    def find(self, matches):
        for card in filter(matches, self.machine.cards):
            return card
        raise self.api.NVMLError_NotFound()

    def pci_info(self, pci_id):
        info = self.api.nvmlPciInfo_t()
        info.busId, info.busIdLegacy, info.bus = f"0000{pci_id}", pci_id, int(pci_id[5:7], 16)
        return info

    def far_end(self, card, link):
        links = self.machine.nvlinks(card)
        if link >= len(links):
            raise self.api.NVMLError_InvalidArgument() if links else self.api.NVMLError_NotSupported()
        return links[link]

    def nvmlInit(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount(self):
        return len(self.machine.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        if not 0 <= index < len(self.machine.cards):
            raise self.api.NVMLError_InvalidArgument()
        return self.machine.cards[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.find(lambda card: card.uuid == uuid)

    def nvmlDeviceGetHandleByPciBusId(self, pci_id):
        return self.find(lambda card: pci_id.upper() in (card.pci_id, f"0000{card.pci_id}"))

    def nvmlDeviceGetIndex(self, card):
        return card.number

    def nvmlDeviceGetName(self, card):
        return NAME

    def nvmlDeviceGetUUID(self, card):
        return card.uuid

    def nvmlDeviceGetPciInfo(self, card):
        return self.pci_info(card.pci_id)

    def nvmlDeviceGetMemoryInfo(self, card):
        used = (card.number + 1) << 20
        return self.api.c_nvmlMemory_t(total=MEMORY, free=MEMORY - used, used=used)

    def nvmlDeviceGetUtilizationRates(self, card):
        return self.api.c_nvmlUtilization_t(gpu=card.utilization, memory=0)

    def nvmlDeviceGetCpuAffinity(self, card, words):
        return _bit_mask(card.cpus, words)

    def nvmlDeviceGetMemoryAffinity(self, card, words, scope):
        return _bit_mask([card.numa_node], words)

    def nvmlDeviceGetNumaNodeId(self, card):
        raise self.api.NVMLError_NotSupported()  # it is for GPUs that are NUMA nodes themselves

    def nvmlDeviceGetTopologyCommonAncestor(self, a, b):
        api = self.api
        levels = (
            api.NVML_TOPOLOGY_SYSTEM,
            api.NVML_TOPOLOGY_NODE,
            api.NVML_TOPOLOGY_HOSTBRIDGE,
            api.NVML_TOPOLOGY_MULTIPLE,
        )
        for level, here, there in zip(levels, a.place, b.place, strict=True):
            if here != there:
                return level
        return api.NVML_TOPOLOGY_INTERNAL if a == b else api.NVML_TOPOLOGY_SINGLE

    def nvmlDeviceGetP2PStatus(self, a, b, capability):
        if ctypes.c_uint(capability).value == self.api.NVML_P2P_CAPS_INDEX_NVLINK:
            works = self.machine.joined_by_nvlink(a, b)
        else:
            works = self.machine.peer_to_peer(a, b)
        return self.api.NVML_P2P_STATUS_OK if works else self.api.NVML_P2P_STATUS_NOT_SUPPORTED

    def nvmlDeviceGetNvLinkState(self, card, link):
        self.far_end(card, link)
        return self.api.NVML_FEATURE_ENABLED

    def nvmlDeviceGetNvLinkVersion(self, card, link):
        self.far_end(card, link)
        return 3

    def nvmlDeviceGetNvLinkRemoteDeviceType(self, card, link):
        peer = self.far_end(card, link)
        return self.api.NVML_NVLINK_DEVICE_TYPE_GPU if peer else self.api.NVML_NVLINK_DEVICE_TYPE_SWITCH

    def nvmlDeviceGetNvLinkRemotePciInfo(self, card, link):
        peer = self.far_end(card, link)
        return self.pci_info(peer.pci_id if peer else _SWITCH_PCI_ID)

    def nvmlDeviceGetMaxPcieLinkGeneration(self, card):
        return 4

    def nvmlDeviceGetCurrPcieLinkGeneration(self, card):
        return 1  # an idle card slows its link down

    def nvmlDeviceGetMaxPcieLinkWidth(self, card):
        return 16

    def nvmlDeviceGetCurrPcieLinkWidth(self, card):
        return 16


def _bit_mask(members, words):
    mask = sum(1 << member for member in members)
    return (ctypes.c_ulonglong * words)(*(mask >> 64 * word & (1 << 64) - 1 for word in range(words)))
