"""Times the link between the two ranks of a communicator, with the `exchange` that plans run on."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import collectives as cc
from collectives.comm._api.base import UINT8, Buffer
from collectives.comm._api.group import Backend
from collectives.topology._estimates import NETWORK_PIECE_BYTES, NETWORK_START_UP_SHARE

from . import noise

_WINDOW = 0.025  # seconds: long beside a scheduler's time slice, and beside a rate limiter's burst
_WINDOWS = 5
_PINGS, _PING_SECONDS = 20, 0.05  # in one batch, and for all batches
_FIRST_PIECE, _LARGEST_PIECE = 64 << 10, 8 << 20


class Timing(NamedTuple):
    figure: float
    spread: float  # of the samples behind it


def latency(pair: Backend) -> Timing:
    """Half a round trip, less what a rank spends on a message to itself. The cost model adds that back."""
    me, peer = pair.rank, 1 - pair.rank
    ball, spare = _memory(8), _memory(8)

    def round_trip() -> None:
        for sender in (0, 1):
            pair.exchange([(peer, ball)] * (me == sender), [(peer, ball)] * (me != sender))

    def loop_back() -> None:
        if pair.backend == "tcp":  # a rank has no connection to itself, so only the step's own cost is timed
            pair.exchange([], [])
        else:
            pair.exchange([(me, ball)], [(me, spare)])

    round_trip()  # connects
    trips: list[float] = []
    while not trips or cc.broadcast(pair, sum(trips) < _PING_SECONDS):
        trips += [_seconds(round_trip) for _ in range(_PINGS)]
    one_way = median(trips) / 2
    own = median(_seconds(loop_back) for _ in range(_PINGS))
    return Timing(float(cc.broadcast(pair, max(one_way - own, one_way / 10))), noise.spread(trips))


def bandwidths(pair: cc.Communicator) -> tuple[Timing, Timing]:
    """From rank 0 to rank 1, and back. Plans use both at once, so both shrink by what that costs."""
    forward, backward, both = (bandwidth(pair, senders) for senders in ((0,), (1,), (0, 1)))
    duplex = min(both.figure / min(forward.figure, backward.figure), 1)
    spread = max(forward.spread, backward.spread, both.spread)
    return Timing(forward.figure * duplex, spread), Timing(backward.figure * duplex, spread)


def bandwidth(pair: cc.Communicator, senders: tuple[int, ...]) -> Timing:
    """Bytes per second from each sender, in a steady stream.

    The stream grows until one window of it lasts long enough, which also spends any burst that a rate
    limiter allows. It is timed at the receiving end, with no gaps between windows.
    """
    peer, timer = 1 - pair.rank, 1 - senders[0]
    mark = perf_counter()

    def stream(nbytes: int) -> Callable[[int], float]:
        sends = [(peer, _memory(nbytes))] if pair.rank in senders else []
        recvs = [(peer, _memory(nbytes))] if peer in senders else []

        def window(pieces: int) -> float:
            nonlocal mark
            for _ in range(pieces):
                pair.exchange(sends, recvs)
            start, mark = mark, perf_counter()
            return float(cc.broadcast(pair, mark - start, timer))

        return window

    tiny = stream(8)
    start_up = min(tiny(_PINGS) for _ in range(3)) / _PINGS
    piece, pieces, window = _FIRST_PIECE, 1, stream(_FIRST_PIECE)
    while (seconds := median(windows := _settled(window, pieces))) < _WINDOW:
        # Messages are as long as a plan would make them on this link.
        brief = piece < NETWORK_PIECE_BYTES or start_up > NETWORK_START_UP_SHARE * seconds / pieces
        if brief and piece < _LARGEST_PIECE and pieces == 1:
            piece *= 2
            window = stream(piece)
        else:
            pieces = max(pieces + 1, int(1.2 * pieces * _WINDOW / seconds))
    return Timing(piece * pieces / seconds, noise.spread(windows))


def _settled(window: Callable[[int], float], pieces: int) -> list[float]:
    """Each window's seconds. One may pay for new memory or for a stall, so a first or a long one is run
    again, and only the median of several shows that the stream is long enough."""
    seconds = window(pieces)
    if seconds >= _WINDOW or pieces == 1:
        seconds = window(pieces)
    return [seconds] if seconds < _WINDOW else [window(pieces) for _ in range(_WINDOWS)]


def _memory(nbytes: int) -> Buffer:
    return Buffer(np.random.default_rng(0).integers(0, 256, nbytes, np.uint8), UINT8)  # does not compress


def _seconds(action: Callable[[], None]) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start
