"""Runs a program again and again on two ranks, breaking into it at another place each time."""

from collections import Counter
from contextlib import suppress
from functools import partial

from programs import assert_in_step

import collectives as cc


def play(world, intruder, kind, program, length, rounds):
    """Returns how often the program ended in each way on rank 0, after the handler had run."""
    endings, comm = Counter(), world.split(0)
    for _ in range(rounds):
        handler = kind(comm, world)
        if comm.rank == 0:
            intruder.begin_round(handler)
        try:
            ending = _play_round(comm, intruder, handler, program, length)
        except BaseException as error:
            error.add_note(f"The handler ran at {intruder.where}.")
            raise
        (mine, has_run, wants_more), (theirs, _, _) = cc.all_gather_object(
            world, (ending, handler.has_run, intruder.wants_more)
        )
        assert theirs == "finished" or mine != "finished", f"only the peer failed, after {intruder.where}"
        if has_run:
            endings[mine] += 1
        if mine != "finished":
            with suppress(cc.DistributedError):  # those of its background calls
                comm.close()
            comm = world.split(0)
        if not wants_more:
            break
    return endings


def _play_round(comm, intruder, handler, program, length):
    def do(function, *args, **options):
        call, results = partial(function, *args, **options), []
        if comm.rank == 0:
            try:
                intruder.run(call, results)
            except BaseException as error:
                if error is not handler.raised or "failed" not in handler.endings:
                    raise
        return results[0] if results else call()

    try:
        program(comm, do, length)
        assert_in_step(comm)
        ending = "finished"
    except cc.DistributedError as error:
        # A timeout would mean that a rank was left waiting, and a mismatch that ranks went out of step.
        if isinstance(error, cc.CollectiveTimeoutError | cc.MismatchError) or handler.endings == {"finished"}:
            raise
        ending = repr(comm).rpartition(" ")[2].strip("()>")
        assert ending in ("failed", "closed") and (comm.rank or handler.has_run)
    handler.check()
    return ending
