"""Waiting for the worker's thread, when a signal handler breaks in."""

import signal
import threading
import time
from contextlib import suppress
from functools import partial

import pytest

from collectives.comm._base.future import Future, wait_for_any
from collectives.comm._group.worker import Worker


class Interrupt(BaseException):
    pass


@pytest.fixture
def on_alarm():
    usual = signal.getsignal(signal.SIGALRM)
    yield partial(signal.signal, signal.SIGALRM)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, usual)


def test_a_wait_ends_though_a_handler_outlasts_its_timeout(on_alarm):
    future = Future(int)
    rescue = threading.Timer(10, future.run)
    rescue.start()
    on_alarm(lambda number, frame: time.sleep(0.1))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    assert not wait_for_any([future], 0.05)
    rescue.cancel()


def test_the_worker_outlives_interrupts_at_any_moment(on_alarm):
    def interrupt(number, frame):
        raise Interrupt

    on_alarm(interrupt)
    worker, ran = Worker(threading.RLock()), []
    worker.submit(int).result()
    for number in range(3000):
        with suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, (1 + number % 60) * 1e-6)
            worker.submit(partial(ran.append, number)).result()
            time.sleep(0.02)  # the alarm comes here at the latest
    assert wait_for_any([worker.submit(int)], 10)
    assert ran and ran == sorted(set(ran))
