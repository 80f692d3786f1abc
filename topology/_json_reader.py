"""Reads JSON of any size and shape in little time and memory.

`json.loads` builds the whole document before anything can be checked, and 60 MB of `[]` become 1.5 GiB of
lists. Here the outer levels are walked under limits that every topology keeps to. A *flat list*, which has
no list or object inside, is only located, so that a matrix's rows can be decoded one at a time, once its
shape is known to be right.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ._errors import UsageError
from ._links import MAX_HOSTS, MAX_RANKS
from ._quoting import clip

MAX_DEPTH = 16
# In the whole file. A rank has a place, and a row in each of three matrices; a host has two rows.
MAX_ITEMS = 4 * MAX_RANKS + 2 * MAX_HOSTS
MAX_KEYS = 3 * MAX_RANKS + 4 * MAX_HOSTS + 16

_SPACE = re.compile(r"[ \t\r\n]+")
# Most of a file's values are one of these, and need no closer look.
_SHORT_FLAT_LIST = re.compile(r'\[[^][{"]{0,256}\]')
_SHORT_FLAT_OBJECT = re.compile(r'\{(?:[^}[{"]{0,32}"[^"\\]{0,256}"){0,6}[^}[{"]{0,32}\}')


class FlatList:
    """A list that is still text. Its numbers come out as floats."""

    __slots__ = ("_end", "_start", "_text")
    _DECODER = json.JSONDecoder(parse_int=float)

    def __init__(self, text: str, start: int, end: int) -> None:
        self._text, self._start, self._end = text, start, end

    def __len__(self) -> int:
        """Going by its commas, so too many if a string holds one."""
        commas = self._text.count(",", self._start, self._end)
        return commas + 1 if commas or self._text[self._start + 1 : self._end - 1].strip() else 0

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = self._DECODER.raw_decode(self._text, self._start)[0]
        return iter(items)

    @property
    def only_numbers(self) -> bool:
        """Any other value has a quote, the u of true and null, or the s of false. NaN and Infinity do not."""
        return all(self._text.find(mark, self._start, self._end) < 0 for mark in '"us')

    def __repr__(self) -> str:
        return clip(self._text[self._start : self._end])


def read(text: str) -> Any:
    """Bad syntax raises `JSONDecodeError`: here, or when the flat list that holds it is decoded."""
    reader = _Reader(text)
    document = reader.value(0)
    if reader.peek():
        raise reader.malformed("Extra data")
    return document


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UsageError(f'the key "{clip(key)}" appears twice in one object.')
    return found


def _integer(digits: str) -> int | float:
    """Python refuses to make an int of thousands of digits."""
    return int(digits) if len(digits) < 20 else float(digits)


class _Reader:
    _DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_int=_integer)

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = self._items = self._keys = 0

    def peek(self) -> str:
        """Move to the next character that is not white space, and give it. At the end, give nothing."""
        mark = self._text[self._at : self._at + 1]
        if mark.isspace() and (space := _SPACE.match(self._text, self._at)):
            self._at = space.end()
            return self._text[self._at : self._at + 1]
        return mark

    def malformed(self, cause: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(cause, self._text, self._at)

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self.malformed(f"Nested more than {MAX_DEPTH} deep")
        if self._items > MAX_ITEMS or self._keys > MAX_KEYS:
            raise UsageError(f"the file has more entries than a topology of {MAX_RANKS} ranks, the limit.")
        opener = self.peek()
        if opener == "[":
            return self._list(depth)
        if opener == "{":
            return self._object(depth)
        return self._decode()

    def _decode(self) -> Any:
        value, self._at = self._DECODER.raw_decode(self._text, self._at)
        return value

    def _list(self, depth: int) -> FlatList | list[Any]:
        start = self._at
        if end := self._end_of_flat_list():
            self._at = end
            return FlatList(self._text, start, end)
        items = []
        for _ in self._members("]"):
            self._items += 1
            items.append(self.value(depth + 1))
            if len(items) > MAX_RANKS:
                raise UsageError(f"a list has over {MAX_RANKS} items, the limit on the number of ranks.")
        return items

    def _end_of_flat_list(self) -> int | None:
        text, start = self._text, self._at
        if short := _SHORT_FLAT_LIST.match(text, start):
            return short.end()
        end = text.find("]", start) + 1
        if not end or any(text.find(mark, start + 1, end) >= 0 for mark in "[{\\"):
            return None
        return None if text.count('"', start, end) % 2 else end  # else the bracket is inside a string

    def _object(self, depth: int) -> dict[str, Any]:
        if _SHORT_FLAT_OBJECT.match(self._text, self._at):
            found: dict[str, Any] = self._decode()
            self._keys += len(found)
            return found
        pairs = []
        for _ in self._members("}"):
            self._keys += 1
            if self.peek() != '"':
                raise self.malformed("Expecting property name enclosed in double quotes")
            key = self._decode()
            if self.peek() != ":":
                raise self.malformed("Expecting ':' delimiter")
            self._at += 1
            pairs.append((key, self.value(depth + 1)))
            if len(pairs) > MAX_HOSTS:
                raise UsageError(f"an object has over {MAX_HOSTS} keys, the limit on the number of hosts.")
        return _unique(pairs)

    def _members(self, closer: str) -> Iterator[None]:
        """Step through a list or an object, and pause where the caller is to read each member."""
        self._at += 1
        if self.peek() != closer:
            yield
            while (mark := self.peek()) == ",":
                self._at += 1
                yield
            if mark != closer:
                raise self.malformed("Expecting ',' delimiter")
        self._at += 1
