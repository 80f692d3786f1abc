"""Where ranks sit, what links join them, and the schedules that suit those links.

Pure data and arithmetic. Names load on first use, so importing the package costs almost nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "ALGORITHMS",
    "ESTIMATES",
    "OPERATIONS",
    "Place",
    "Plan",
    "Recv",
    "Schedule",
    "Send",
    "Step",
    "Topology",
    "candidates",
    "check",
    "plan",
]

if TYPE_CHECKING:
    from ._check import check
    from ._estimates import ESTIMATES
    from ._links import Place
    from ._model import Topology
    from ._plan import ALGORITHMS, OPERATIONS, Plan, candidates, plan
    from ._schedule import Recv, Schedule, Send, Step
else:
    _HOMES = {
        "_check": ("check",),
        "_estimates": ("ESTIMATES",),
        "_links": ("Place",),
        "_model": ("Topology",),
        "_plan": ("ALGORITHMS", "OPERATIONS", "Plan", "candidates", "plan"),
        "_schedule": ("Recv", "Schedule", "Send", "Step"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(f".{module}", __name__), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
