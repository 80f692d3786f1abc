"""What the machine and its launcher say."""

from collectives.comm._system import inventory, launchers
from collectives.comm._system.inventory import DeviceInfo, default_device, devices
from collectives.comm._system.rank_info import (
    RankInfo,
    cores_per_rank,
    is_oversubscribed,
    numa_node,
    usable_cores,
)
from collectives.comm._system.routes import route
