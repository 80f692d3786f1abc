"""Merging what several processes write into one stream of lines, each with its writer's prefix."""

import re

#: An unfinished line is held back up to this many bytes. Others may then come between its parts.
LONGEST_HELD = 1 << 20

_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class Source:
    """One pipe. A line that follows a carriage return is a progress bar's, and is not held back."""

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix
        self.is_bar = False
        self.held = bytearray()


class Merger:
    def __init__(self) -> None:
        self._owner: Source | None = None  # of the stream's last line, if that is unfinished
        self._is_at_margin = True

    def take(self, source: Source, data: bytes) -> bytes:
        """What is to be written now. No data means that the source has ended."""
        if not data:
            rest = self._place(source, self._release(source)) if source.held else b""
            return rest + (self._place(source, b"\n") if self._owner is source else b"")
        merged = bytearray()
        for piece in _PIECE.findall(data):
            source.held += piece
            is_ended = piece.endswith((b"\n", b"\r"))
            if is_ended or source.is_bar or len(source.held) > LONGEST_HELD:
                merged += self._place(source, self._release(source))
        return bytes(merged)

    def _release(self, source: Source) -> bytes:
        piece = bytes(source.held)
        source.held.clear()
        return piece

    def _place(self, source: Source, piece: bytes) -> bytes:
        if piece.endswith((b"\n", b"\r")):
            source.is_bar = piece.endswith(b"\r")
        lead = b""
        if self._owner and self._owner is not source:
            are_bars = self._owner.is_bar and source.is_bar  # they draw over each other, as in a terminal
            lead = (b"" if self._is_at_margin else b"\r") if are_bars else b"\n"
            self._owner, self._is_at_margin = None, True
        only_moves = piece == b"\r" or (self._owner is source and piece in (b"\n", b"\r\n"))
        if self._is_at_margin and not only_moves and not piece.startswith(source.prefix):
            lead += source.prefix
        self._is_at_margin = piece.endswith((b"\n", b"\r"))
        self._owner = None if piece.endswith(b"\n") else source
        return lead + piece
