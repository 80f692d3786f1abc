"""Shrinks the runtime's constants, so that short programs reach them."""

from collectives.comm._runtime import control_plane, frames, payloads, point_to_point
from collectives.comm._transport import interface

EAGER = 64  # bytes
PIECE = 2048  # the longest close notice must fit in one


def shrink(monkeypatch, payload_tags=None, buffer_limit=None):
    monkeypatch.setattr(point_to_point, "EAGER_BYTES", EAGER)
    monkeypatch.setattr(interface.post_pieces, "__defaults__", (PIECE,))
    for module in (control_plane, payloads):
        monkeypatch.setattr(module, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(control_plane, "LONG_PIECE_BYTES", PIECE)
    for name in ("_INLINE_BYTES", "_INLINE_BYTES_OF_A_PAIR"):
        monkeypatch.setattr(frames, name, 0)
    if payload_tags:
        monkeypatch.setattr(payloads, "PAYLOAD_TAGS", interface.PAYLOAD_TAGS[:payload_tags])
    if buffer_limit:
        monkeypatch.setattr(payloads, "BUFFER_LIMIT", buffer_limit)
