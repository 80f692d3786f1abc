"""Checks of plain arguments. Each returns the value in a form that compares equal across ranks."""

import operator
from numbers import Real
from typing import Any

from .errors import UsageError

ALGORITHMS = ("ring", "tree", "all_to_all", "native")
DEFAULT_TIMEOUT = 1800.0
DEFAULT_HEARTBEAT_TIMEOUT = 10.0
LAST_TAG = 32767  # of users; the package's own messages use higher ones


def checked_int(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (low is not None and number < low) or (high is not None and number > high):
        bounds = "" if low is None else f" of at least {low}" if high is None else f" from {low} to {high}"
        raise UsageError(f"{name} must be an integer{bounds}, not {value!r}")
    return number


def checked_rank(name: str, value: Any, size: int) -> int:
    return value if type(value) is int and 0 <= value < size else checked_int(name, value, 0, size - 1)


def checked_tag(value: Any) -> int:
    return checked_rank("tag", value, LAST_TAG + 1)


def checked_timeout(value: Any, name: str = "timeout") -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise UsageError(f"{name} must be seconds, or None to wait for ever, not {value!r}")
    return float(value)


def initial_timeout(value: Any) -> float | None:
    """The deadline to start with. A bad one is refused later, in a way that reaches the other ranks."""
    try:
        return checked_timeout(value)
    except UsageError:
        return DEFAULT_TIMEOUT


def timeout_to_meet(value: Any) -> float | None:
    """The deadline for all ranks to call `init`. Processes start at different speeds."""
    timeout = initial_timeout(value)
    return timeout if timeout is None else max(timeout, 10)


def checked_algorithm(value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or value not in ALGORITHMS:
        raise UsageError(f"algorithm must be None or one of {', '.join(ALGORITHMS)}, not {value!r}")
    return str(value)
