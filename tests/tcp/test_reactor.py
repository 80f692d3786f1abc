"""Submitting tasks to a reactor, and stopping it."""

import threading
from contextlib import closing

from collectives.comm._bootstrap.reactor import Reactor, sleep


def note(ran, number):
    ran.append(number)
    yield from sleep(60)


def test_a_task_may_submit_more_than_the_waking_socket_holds():
    def submit_many():
        for number in range(5000):
            reactor.submit(note(ran, number))
        reactor.stop()
        yield from sleep(60)

    with closing(Reactor()) as reactor:
        ran = []
        reactor.start(submit_many())
        thread = threading.Thread(target=reactor.run_until_stopped, daemon=True)
        thread.start()
        thread.join(30)
        assert not thread.is_alive() and ran == list(range(5000))
