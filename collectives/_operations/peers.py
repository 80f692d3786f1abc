"""NO_RANK."""

from enum import Enum
from typing import Final, TypeAlias


class _Nobody(Enum):
    """As a `dest` or a `source`: nobody. Sending to it does nothing, and receiving gives `out`, or None."""

    NO_RANK = "nobody"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


NO_RANK: Final = _Nobody.NO_RANK
Peer: TypeAlias = int | _Nobody
