"""The name of a device, whether or not this machine has it."""

import operator
from dataclasses import dataclass
from typing import SupportsIndex

from .errors import UsageError

KINDS = ("cpu", "cuda", "hip", "metal", "wgpu", "opencl")


@dataclass(frozen=True, init=False, repr=False)
class Device:
    """A kind of device and, optionally, which one: `Device("cuda:1")`, `Device("cuda", 1)`, `Device("cpu")`.

    Without an index, a GPU kind means whichever GPU is this rank's.
    """

    kind: str
    index: int | None

    def __init__(self, name: "str | Device", index: SupportsIndex | None = None) -> None:
        if not isinstance(name, str | Device):
            raise UsageError(f"Device: expected a name such as 'cpu' or 'cuda:0', got {name!r}.")
        text = str(name) if index is None else f"{name}:{_integer(index)}"
        kind, colon, digits = text.partition(":")
        if kind not in KINDS:
            raise UsageError(f"Device: unknown kind in {text!r}. The kinds are {', '.join(KINDS)}.")
        if colon and kind == "cpu":
            raise UsageError(f"Device: 'cpu' takes no index, got {text!r}.")
        if colon and not (digits.isascii() and digits.isdigit()):
            raise UsageError(f"Device: expected an index of 0 or more, as in '{kind}:0', got {text!r}.")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "index", int(digits) if colon else None)

    def __str__(self) -> str:
        return self.kind if self.index is None else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device('{self}')"


def _integer(index: SupportsIndex) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise UsageError(f"Device: the index must be an integer, got {index!r}.") from None


CPU = Device("cpu")
