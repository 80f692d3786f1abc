"""Sizes, rates and times: as people type them, and as tables show them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from fractions import Fraction

from collectives.topology._units import count as count
from collectives.topology._units import figure as figure
from collectives.topology._units import rate as rate
from collectives.topology._units import size as size
from collectives.topology._units import time as time

_QUANTITY = re.compile(r"((?:[0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})(?:[eE][-+]?[0-9]{1,2})?) ?(\D*)")
_POWERS = tuple(enumerate("kmgt", 1))
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in _POWERS
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_RATES = {"": Fraction(1)} | {
    spelling + suffix: Fraction(1000**power, divisor)
    for power, prefix in ((0, ""), *_POWERS)
    for spelling in (prefix, prefix.upper())
    for suffix, divisor in (("B/s", 1), ("b/s", 8), ("bit", 8), ("bit/s", 8), ("bps", 8))
}
_SECONDS = {"": 1, "s": 1} | {f"{prefix}s": Fraction(1, 1000**power) for power, prefix in enumerate("mun", 1)}


def _quantity(text: str, units: Mapping[str, int | Fraction], expected: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip())
    if not match or match[2] not in units:
        raise ArgumentTypeError(f"expected {expected}, not {text!r}")
    return Fraction(match[1]) * units[match[2]]


def parse_size(text: str) -> int:
    nbytes = _quantity(text.lower(), _BYTES, "a size such as 4096, 64K or 1.5MiB")
    if not 1 <= nbytes <= 1 << 50:
        raise ArgumentTypeError(f"expected a size from 1 byte to 1024T, not {text!r}")
    return int(nbytes)


def parse_sizes(text: str) -> list[int]:
    return sorted({parse_size(word) for word in text.split(",")})


def parse_rate(text: str) -> float:
    speed = _quantity(text, _RATES, "a rate such as 100Gbit, 1.25GB/s or 1e9 (bytes per second)")
    if not speed:
        raise ArgumentTypeError(f"expected a rate above 0, not {text!r}")
    return float(speed)


def parse_time(text: str) -> float:
    return float(_quantity(text, _SECONDS, "a time such as 5us, 0.2ms or 30 (seconds)"))


def parse_count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
            raise ArgumentTypeError(f"expected a whole number from {least} to 999999999, not {text!r}")
        return int(text)

    return parse
