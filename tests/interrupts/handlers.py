"""What a signal handler may do on rank 0 in the middle of a program, and what must hold afterwards.

There is one for each round. `comm` is the program's communicator, and `other` outlasts the round.
"""

import pytest
from support.values import assert_same, counting

import collectives as cc

_TAG = 9  # of the handlers' messages


class Handler:
    endings = frozenset({"finished"})  # how the program may end on rank 0
    has_run, raised = False, None

    def __init__(self, comm, other):
        self.comm, self.other = comm, other

    def __call__(self):
        self.has_run = True
        try:
            self.act()
        except BaseException as error:
            self.raised = error
            raise

    def check(self):
        """Both ranks call this after the program."""


class Raises(Handler):
    """Like Ctrl-C, with an exception that `except Exception` lets through."""

    endings = frozenset({"finished", "failed"})

    def act(self):
        raise KeyboardInterrupt

    def check(self):
        if "(failed)" in repr(self.comm):
            with pytest.raises(cc.DistributedError, match="has failed and cannot be used again"):
                cc.barrier(self.comm)


class RaisesAnError(Raises):
    """Like an alarm, with an exception that could be taken for the call's own."""

    def act(self):
        raise TimeoutError


class MakesABadCall(Raises):
    """Its error is one of the package's own."""

    def act(self):
        cc.send(self.other, counting(0, 3), self.other.size)


class Closes(Handler):
    endings = frozenset({"closed"})

    def act(self):
        self.comm.close()

    def check(self):
        if self.has_run:
            with pytest.raises(cc.DistributedError, match="closed"):
                cc.barrier(self.comm)


class CallsBackIn(Handler):
    """It sends and receives on the program's communicator and on another. Each call works or is refused."""

    def __init__(self, comm, other):
        super().__init__(comm, other)
        self.worked = {"send": [], "recv": []}
        for each in (comm, other) * comm.rank:
            cc.send(each, counting(5, 3), 0, _TAG)

    def act(self):
        for index, each in enumerate((self.comm, self.other)):
            try:
                cc.send(each, counting(6, 3), 1, _TAG)
                self.worked["send"].append(index)
                assert_same(cc.recv(each, 1, _TAG), counting(5, 3))
                self.worked["recv"].append(index)
            except cc.UsageError as error:
                assert "Saving a checkpoint on SIGTERM" in str(error)

    def check(self):
        worked = cc.broadcast_object(self.other, self.worked)
        for index, each in enumerate((self.comm, self.other)):
            if each.rank == 1 and index in worked["send"]:
                assert_same(cc.recv(each, 0, _TAG), counting(6, 3))
            if each.rank == 0 and index not in worked["recv"]:
                assert_same(cc.recv(each, 1, _TAG), counting(5, 3))
            cc.barrier(each)
            assert cc.poll(each, tag=_TAG) is None
            cc.barrier(each)


HANDLERS = [Raises, RaisesAnError, MakesABadCall, Closes, CallsBackIn]
