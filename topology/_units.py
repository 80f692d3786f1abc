"""Sizes, rates, times and counts, as tables and sentences show them."""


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
