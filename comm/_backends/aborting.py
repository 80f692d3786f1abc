"""Ending a job on purpose, on any back end.

Nothing here takes a lock or asks for an open communicator, so it works in any state and from any thread.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn
from weakref import WeakKeyDictionary

from collectives.comm._base.errors import UsageError
from collectives.comm._base.last_words import announce, flush_output
from collectives.comm._group.agreement import call_site
from collectives.comm._group.communicator import Backend, group_of
from collectives.comm._runtime.progress import PROGRESS, ProgressEngine
from collectives.comm._runtime.shutdown import Shutdown
from collectives.comm.protocol import Communicator

from .threads import NoOpCommunicator, current

#: Whoever has started a rank may listen here, under its progress engine, for a sentence that says who
#: has aborted, and how. For ranks that are threads, the listener is what ends the others.
ABORT_LISTENERS: WeakKeyDictionary[ProgressEngine, Callable[[str], None]] = WeakKeyDictionary()


def abort_job(comm: Communicator, status: int) -> NoReturn:
    rank, progress = comm.rank, None
    if isinstance(comm, Backend):
        endpoint = group_of(comm).endpoint
        endpoint.check_process("abort")
        rank, progress = endpoint.ids[rank], endpoint.progress
    elif comm.size > 1:
        raise UsageError(
            "this needs a built-in communicator, because the `Communicator` protocol cannot end other ranks"
        )
    what = f"called abort with status {status} at {call_site()}"
    text = f"{what}; ending the job"
    if progress and (listener := ABORT_LISTENERS.get(progress)):
        listener(f"rank {rank} {what}")
    if progress is PROGRESS and (shutdown := Shutdown.of_job()):
        shutdown.abort(text, status)
    if progress is PROGRESS or (isinstance(comm, NoOpCommunicator) and not _can_exit_by_exception()):
        announce(rank, text)
        os._exit(status)
    flush_output()
    with suppress(Exception):
        sys.stderr.write(f"[rank {rank}] {text}\n")
    raise SystemExit(status)


def _can_exit_by_exception() -> bool:
    """SystemExit does not end the program from another thread, or set its status from an `atexit` handler."""
    main = threading.main_thread()
    return current.rank is not None or (threading.current_thread() is main and main.is_alive())
