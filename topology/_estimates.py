"""Every figure that the planners assume until something is measured."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class Estimate(NamedTuple):
    """One direction of a link, in bytes per second and seconds."""

    bandwidth: float
    latency: float


# The NVLink and PCIe figures are those of NCCL's tuning model, with the middle of its per-hop latencies.
ESTIMATES: Mapping[str, Estimate] = MappingProxyType(
    {
        "shared_memory": Estimate(8e9, 1e-6),
        "cross_numa": Estimate(5e9, 2e-6),  # shared memory between NUMA nodes
        "nvlink": Estimate(20e9, 2e-6),  # per bonded link; wired to one peer
        "nvswitch": Estimate(20e9, 2e-6),  # per bonded link; shared by all peers
        "pcie": Estimate(12e9, 3.35e-6),
        "cross_pcie": Estimate(6e9, 5.7e-6),  # PCIe, then the link between sockets
        "network": Estimate(1.25e9, 30e-6),  # TCP over 10 Gb/s Ethernet
    }
)
KINDS = tuple(ESTIMATES)


class Overheads(NamedTuple):
    """What a rank spends besides waiting for links, in seconds."""

    call: float
    step: float
    message: float  # sent or received
    fold: float  # per byte received for reduction


# `message` was measured over TCP, where every message costs system calls at both ends.
CPU = Overheads(call=0.0, step=15e-6, message=12e-6, fold=1 / 5e9)
# A GPU's steps are queued ahead on its stream. `call` is the middle of NCCL's base latency for a ring.
GPU = Overheads(call=7.5e-6, step=0.0, message=0.0, fold=1 / 500e9)

# How much longer a NIC takes to receive the same bytes from several hosts at once than from one.
INCAST = 1.1
# The same for several hosts in turn, whose turns overlap when they drift out of step. A ring pays neither.
DRIFT = 1.03

# Over TCP, exchanges of several MiB per message fall well short of the link's rate. Messages between hosts
# are cut down towards this size, until starting their steps takes about this share of their transfer time.
NETWORK_PIECE_BYTES = 512 << 10
NETWORK_START_UP_SHARE = 0.05

# The most that a rank receives for reduction in one step, which bounds an executor's scratch space.
MAX_FOLD_BYTES = 4 << 20
