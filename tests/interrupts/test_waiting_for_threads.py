"""Waiting for the worker's thread, when a signal handler breaks in."""

import signal
import threading
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
from intruders import EachLine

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


@pytest.mark.parametrize("call", [Worker.drain, Worker.take_deferred, partial(Worker.submit, work=int)])
def test_an_interrupt_at_any_line_leaves_the_lock_free(call):
    """A handle's `wait`, DDP's buckets and `GradientSync` make these calls outside the guard."""

    def interrupt():
        raise Interrupt

    intruder, lock = EachLine(), threading.RLock()
    while intruder.wants_more:
        worker, future = Worker(lock), Future(int)
        worker.submit(int).result()
        worker.deferred.append(SimpleNamespace(worker_future=future))
        intruder.begin_round(interrupt)
        with suppress(Interrupt):
            intruder.run(partial(call, worker), [])
        is_held = lock._is_owned()
        while lock._is_owned():  # or the worker's thread would hold up the end of the tests
            lock.release()
        assert not is_held, f"after an interrupt at {intruder.where}"
        worker.take_deferred()
        assert wait_for_any([future], 10)
    assert len(intruder.tried) > 10
