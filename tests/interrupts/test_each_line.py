"""A handler runs before each line in turn of a call, on ranks that are threads."""

from collections import Counter
from functools import partial
from itertools import product

import handlers
import programs
import pytest
from intruders import EachLine
from programs import LONG, SHORT
from rounds import play

import collectives as cc
from collectives.comm._runtime import waiting

QUICK = {
    (programs.send, LONG, handlers.Raises),
    (programs.recv, SHORT, handlers.Raises),
    (programs.collective, SHORT, handlers.Raises),
    (programs.collective, SHORT, handlers.CallsBackIn),
}
CASES = [
    *product(programs.PROGRAMS, [LONG], handlers.HANDLERS),
    *product(
        [programs.send, programs.recv, programs.collective], [SHORT], [handlers.Raises, handlers.CallsBackIn]
    ),
    (programs.background_collective, SHORT, handlers.Raises),
]


@pytest.fixture
def _quick_losses(monkeypatch):
    """Nothing is in flight between threads, so a close notice needs no time of grace."""
    monkeypatch.setattr(waiting, "_CLOSE_GRACE", 0)
    monkeypatch.setattr(waiting, "_CLOSE_POLLS", 0)


@pytest.mark.usefixtures("_quick_losses")
@pytest.mark.parametrize(
    ("program", "length", "handler"),
    [pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in CASES],
)
def test_a_call_has_no_effect_or_ends_the_communicator(program, length, handler):
    intruder, endings = EachLine(), Counter()
    while intruder.wants_more:  # failed communicators stay until their job ends, so jobs are kept short
        job = partial(play, intruder=intruder, kind=handler, program=program, length=length, rounds=30)
        endings += cc.testing.run(2, job, timeout=10)[0]
    assert endings.total() > 100 and endings.keys() == handler.endings
