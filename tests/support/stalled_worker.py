"""A background thread that loses its core just as its call has ended."""

import threading
from contextlib import contextmanager

from collectives.comm._group.communicator import group_of


@contextmanager
def stalled_after(comm, start):
    """Gives the result of `start()`, once the background call that it made is done. Until the block ends,
    the thread has neither told anyone of that nor taken the call off its queue."""
    queue, may_start, may_go_on = group_of(comm).queue, threading.Event(), threading.Event()
    queue.submit(may_start.wait)
    try:
        result = start()
        queue.worker.take_deferred()
        future = queue.worker.queued[-1]
        future.add_done_callback(lambda _: may_go_on.wait())  # the newest callback is called first
        may_start.set()
        future.exception()
        yield result
    finally:
        may_start.set()
        may_go_on.set()
