"""Sizes, rates and times: as people type them, and as tables show them."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from fractions import Fraction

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
    size = _quantity(text.lower(), _BYTES, "a size such as 4096, 64K or 1.5MiB")
    if not 1 <= size <= 1 << 50:
        raise ArgumentTypeError(f"expected a size from 1 byte to 1024T, not {text!r}")
    return int(size)


def parse_sizes(text: str) -> list[int]:
    return sorted({parse_size(word) for word in text.split(",")})


def parse_rate(text: str) -> float:
    rate = _quantity(text, _RATES, "a rate such as 100Gbit, 1.25GB/s or 1e9 (bytes per second)")
    if not rate:
        raise ArgumentTypeError(f"expected a rate above 0, not {text!r}")
    return float(rate)


def parse_time(text: str) -> float:
    return float(_quantity(text, _SECONDS, "a time such as 5us, 0.2ms or 30 (seconds)"))


def parse_count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or int(text) < least:
            raise ArgumentTypeError(f"expected a whole number from {least} to 999999999, not {text!r}")
        return int(text)

    return parse


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:.0f}" if value >= 999.5 else f"{value:.3g}"


def size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{figure(nbytes / 1024**power)} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def rate(bytes_per_second: float) -> str:
    scale, unit = (1e9, "GB/s") if bytes_per_second >= 1e9 else (1e6, "MB/s")
    return f"{figure(bytes_per_second / scale)} {unit}"


def time(seconds: float) -> str:
    scale, unit = (1.0, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds * scale)} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
