"""A handler's exception is never taken for that of the code which it breaks into."""

import signal
from functools import partial

import pytest

import collectives as cc


class AlarmError(Exception):
    pass


def plain(number, frame):
    raise AlarmError


def drops_its_arguments(number, frame):
    del number, frame
    raise AlarmError


def replaces_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise AlarmError


class Callable:
    def __call__(self, number, frame):
        raise AlarmError


class PickledWith:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


@pytest.mark.parametrize("handler", [plain, drops_its_arguments, replaces_itself, partial(plain), Callable()])
def test_a_handlers_error_comes_out_of_pickling_as_it_is(handler):
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with cc.init("noop") as comm, pytest.raises(AlarmError):
            cc.send_object(comm, PickledWith(partial(signal.raise_signal, signal.SIGUSR1)), 0)
    finally:
        signal.signal(signal.SIGUSR1, usual)


def test_the_same_error_from_the_object_is_a_usage_error():
    with cc.init("noop") as comm, pytest.raises(cc.UsageError, match="AlarmError"):
        cc.send_object(comm, PickledWith(partial(plain, None, None)), 0)
