"""Plays programs on two real ranks, and prints their endings: `job.py INTRUDER HANDLER ROUNDS PROGRAM...`"""

import json
import sys
from collections import Counter

import handlers
import intruders
import programs
from rounds import play

import collectives as cc
from collectives.comm._runtime import waiting

waiting._CLOSE_GRACE = 2e-3  # seconds; most rounds wait this long
intruder, handler, rounds, *names = sys.argv[1:]
endings = Counter()
with cc.init(timeout=60) as world:
    for name in names:
        program, kind = getattr(programs, name), getattr(handlers, handler)
        for length in (programs.SHORT, programs.LONG):
            endings += play(world, getattr(intruders, intruder)(), kind, program, length, int(rounds))
    if world.rank == 0:
        print("endings", json.dumps(endings))
