"""The main program of a process that `spawn` has started."""

import os
import pickle
import sys
import threading
from io import TextIOWrapper
from typing import Any

from collectives._init import init
from collectives.comm._api.backends import ABORT_LISTENERS
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import PROGRESS, group_of

from . import pickling
from .causes import abort_error
from .channel import FAILURE, RESULT, RanksEnd
from .failure import Failure
from .task import Task


def main(task_file: int, reply_file: int, sock: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, TextIOWrapper):  # a line is one write, which keeps the ranks' lines apart
            stream.reconfigure(line_buffering=True, write_through=False)
    channel, pid = RanksEnd(reply_file, sock), os.getpid()
    definitions: pickling.Definitions = ()
    right_to_reply = threading.Lock()  # there is one reply, and any thread may abort

    def on_abort(text: str) -> None:
        if right_to_reply.acquire(blocking=False):
            _tell_failure(channel, Failure.of(abort_error("spawn", text), definitions))

    ABORT_LISTENERS[PROGRESS] = on_abort
    try:
        task, definitions = Task.load(task_file)
        sys.argv = task.argv
        comm = init(**{"backend": ["nccl", "tcp"], **task.options})
        try:
            result = task.fn(comm, *task.args)
        finally:
            if os.getpid() != pid:  # a fork of the rank has no reply to give
                os._exit(sys.exception() is not None)
            right_to_reply.acquire()
        for group in list(PROGRESS.communicators):
            group.finish_background_calls()
        _write_result(channel, result, definitions)
    except BaseException as error:
        _tell_failure(channel, failure := Failure.of(error, definitions))
        for group in list(PROGRESS.communicators):
            group.drop_background_calls(error)
        PROGRESS.leave(f"has exited after {failure}")
    else:
        channel.tell(RESULT, sorted(group_of(comm).endpoint.dead_ranks))


def _tell_failure(channel: RanksEnd, failure: Failure) -> None:
    with channel.empty_file() as file:
        pickle.dump(failure, file)
    channel.tell(FAILURE)


def _write_result(channel: RanksEnd, result: Any, definitions: pickling.Definitions) -> None:
    try:
        with channel.empty_file() as file:
            pickling.dump_reply(result, file, definitions)
    except Exception as error:
        raise UsageError(f"spawn: the result of fn cannot be pickled: {error}") from error
