"""Text that came from a file or a caller, cut to a length that a message or a table can hold."""

import reprlib

_BRIEF = reprlib.Repr()  # it does not spell out a long list only to throw most of it away
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 80


def clip(text: str, most: int = 80) -> str:
    """The text, or its start and its end if it has more than `most` characters."""
    keep = (most - 3) // 2
    return text if len(text) <= most else f"{text[:keep]}...{text[-keep:]}"


def clip_path(path: str) -> str:
    return clip(path, 255)


def quote(value: object) -> str:
    """A clipped `repr`."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"  # Python refuses to print thousands of digits
    return clip(_BRIEF.repr(value))
