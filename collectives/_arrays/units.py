"""The physical unit of an array, as astropy and unyt attach one."""

from typing import Any


class Unit:
    """Equal, in every process, for units that mean the same, such as N and kg m / s2."""

    def __init__(self, unit: Any) -> None:
        self._name = str(unit)
        self._meaning = str(unit.decompose() if hasattr(unit, "decompose") else unit)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unit) and self._meaning == other._meaning

    def __hash__(self) -> int:
        return hash(self._meaning)

    def __repr__(self) -> str:
        """What goes into the fingerprint of a call."""
        return f"Unit({self._meaning!r})"

    def __str__(self) -> str:
        return self._name


def unit_of(array: Any) -> Unit | None:
    """None for plain numbers."""
    unit = getattr(array, "unit", getattr(array, "units", None))
    return None if unit is None or callable(unit) or str(unit) in ("", "dimensionless") else Unit(unit)
