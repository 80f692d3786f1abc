"""The pretended machine, which the CUDA runtime and NVML both describe.

Cards are numbered as NVML numbers them. Seen from card 0 over PCIe, card 1 is PIX, 2 is PXB, 3 is PHB,
4 is NODE and the rest are SYS. The layouts differ in NVLink and in peer-to-peer access:

pcie          No NVLink; peer-to-peer within a NUMA node.
nvlink-pairs  The same, with two links between cards 0 and 1, 2 and 3, and so on.
nvswitch      Twelve links from each card to switches; peer-to-peer everywhere.
"""

import os
import uuid
from dataclasses import dataclass

LAYOUTS = ("pcie", "nvlink-pairs", "nvswitch")
NAME = "Stand-in GPU"
MEMORY = 4 << 30
CPUS_PER_NODE = 48

# Where each card sits: NUMA node, host bridge, tree of PCIe switches, switch.
_PLACES = [
    (0, 0, 0, 0),
    (0, 0, 0, 0),
    (0, 0, 0, 1),
    (0, 0, 1, 0),
    (0, 1, 0, 0),
    (1, 0, 0, 0),
    (1, 0, 0, 0),
    (1, 1, 0, 0),
]


@dataclass(frozen=True)
class Card:
    number: int

    @property
    def uuid(self):
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'card {self.number}')}"

    @property
    def bus(self):
        return 0x1A + 0x10 * self.number

    @property
    def pci_id(self):
        """As CUDA spells it. NVML gives the domain eight digits."""
        return f"0000:{self.bus:02X}:00.0"

    @property
    def place(self):
        return _PLACES[self.number]

    @property
    def numa_node(self):
        return self.place[0]

    @property
    def cpus(self):
        return range(self.numa_node * CPUS_PER_NODE, (self.numa_node + 1) * CPUS_PER_NODE)

    @property
    def utilization(self):
        return 10 * self.number + 5


class Machine:
    """`cards` is in NVML's order; `visible` is what CUDA shows this process, in CUDA's order."""

    def __init__(self, devices, layout="pcie"):
        if not 0 <= devices <= len(_PLACES) or layout not in LAYOUTS:
            raise ValueError(f"a machine has 0 to {len(_PLACES)} GPUs, and a layout among {LAYOUTS}")
        self.layout = layout
        self.cards = [Card(number) for number in range(devices)]
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        self.visible = _select(self.cards[:: 1 if by_bus else -1], os.environ.get("CUDA_VISIBLE_DEVICES"))

    def nvlinks(self, card):
        """The far end of each of the card's links: a card, or None for a switch."""
        if self.layout == "nvswitch":
            return [None] * 12
        partner = card.number ^ 1
        if self.layout == "nvlink-pairs" and partner < len(self.cards):
            return [self.cards[partner]] * 2
        return []

    def joined_by_nvlink(self, a, b):
        return self.layout == "nvswitch" or b in self.nvlinks(a)

    def peer_to_peer(self, a, b):
        return self.joined_by_nvlink(a, b) or a.numa_node == b.numa_node


def _select(cards, setting):
    """CUDA's rule: the list ends at the first entry that names no GPU, and a repeat voids it all."""
    if setting is None:
        return cards
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            card
            for index, card in enumerate(cards)
            if entry == str(index) or (entry.startswith("GPU-") and card.uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen if len(set(chosen)) == len(chosen) else []
