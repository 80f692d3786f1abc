"""`spawn`, in the process that calls it."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from typing import Any, TypeVar

from collectives._seats import MOST_RANKS
from collectives.comm._api.base import (
    ECHOES,
    LaunchError,
    PeerLostError,
    UsageError,
    checked_int,
    in_call,
    require_core,
    say_of_ranks,
)

from .causes import GRACE, first_cause, note_rank
from .channel import FAILURE, NOTHING, RESULT, CallersEnd, memory_file
from .environment import local_job
from .failure import Failure
from .pickling import Definitions, load_reply
from .processes import Processes, describe_status, fill_standard_descriptors
from .task import Task

T = TypeVar("T")

# The path comes first, since this package may be nowhere else.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; import collectives._spawn.rank; "
    "collectives._spawn.rank.main(*map(int, sys.argv[1:4]))"
)
_MOST_OTHERS_SHOWN = 3
_FELL_SILENT = "was silent for longer than heartbeat_timeout, and the other ranks have returned"


def spawn(n: int, fn: Callable[..., T], /, *args: Any, **options: Any) -> list[T]:
    """Run `fn(comm, *args)` on `n` new processes of this host. Return their results by rank, or raise the
    first real error, with its rank and its traceback as notes.

    `fn` may be a lambda or a closure, in a script or a notebook. `options`, such as `timeout`, go to the
    `init` that makes `comm`. No process outlives the call.
    """
    task = Task(fn, args, options, sys.argv)
    require_core("spawn: ")
    with ExitStack() as resources:
        with ExitStack() as running:
            try:
                n = checked_int("n", n, 1, MOST_RANKS)
                task.check()
                job = _Job(n, task, resources, running)
            except UsageError as error:
                raise in_call("spawn", error) from error.__cause__
            job.wait()
        return job.results()


class _Job:
    """`running` ends its processes, and `resources` drops their replies."""

    def __init__(self, size: int, task: Task, resources: ExitStack, running: ExitStack) -> None:
        self._size = size
        self._channels: list[CallersEnd] = []
        self._words: dict[int, bytes] = {}  # what each rank has said of its reply
        self._failed: list[int] = []  # in the order in which they did
        self._given_up: set[int] = set()  # by ranks that have caught the error, and gone on
        python = [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]
        path = [entry for entry in sys.path if isinstance(entry, str)]
        try:
            fill_standard_descriptors(resources)
            with memory_file() as task_file:
                self._definitions: Definitions = task.dump(task_file)
                environments = running.enter_context(local_job(size))
                self._processes = running.enter_context(Processes())
                for rank, environment in enumerate(environments):
                    self._channels.append(channel := CallersEnd(resources))
                    with channel.ranks_socket:
                        given = [each.fileno() for each in (task_file, channel.file, channel.ranks_socket)]
                        command = [*python, "-c", _PROGRAM, *map(str, given), *path]
                        self._processes.start(rank, command, environment, given)
        except OSError as error:
            if error.errno is None:  # a signal handler's TimeoutError, say
                raise
            raise LaunchError(f"spawn: cannot start {size} processes: {error}") from error

    def wait(self) -> None:
        """Until all ranks have exited, or have had a moment to do so after the latest failure or once only
        silent ones are left."""
        statuses, deadline = self._processes.statuses, None
        while len(statuses) < self._size and (deadline is None or monotonic() < deadline):
            unheard = {
                channel.socket.fileno(): rank
                for rank, channel in enumerate(self._channels)
                if rank not in self._words
            }
            ready = self._processes.wait(deadline and max(deadline - monotonic(), 0), unheard)
            for descriptor, rank in unheard.items():
                if descriptor in ready or rank in statuses:
                    self._words[rank], dead_ranks = self._channels[rank].hear()
                    self._given_up |= dead_ranks
            failed = [
                rank
                for rank, word in self._words.items()
                if (word != RESULT or statuses.get(rank)) and rank not in self._failed
            ]
            if failed:  # a death is noticed later than a failure, so it counts as the earlier one
                self._failed += sorted(failed, key=lambda rank: self._words[rank] == FAILURE)
                deadline = monotonic() + GRACE
            elif deadline is None and len(statuses.keys() | self._given_up) == self._size:
                deadline = monotonic() + GRACE

    def results(self) -> list[Any]:
        if self._failed:
            raise self._error()
        if silent := sorted(self._given_up - self._words.keys()):
            raise PeerLostError(f"spawn: {say_of_ranks(silent, _FELL_SILENT)}", silent)
        return [self._result(rank) for rank in range(self._size)]

    def _result(self, rank: int) -> Any:
        with self._channels[rank].file as file:
            file.seek(0)
            try:
                return load_reply(file, self._definitions)
            except Exception as error:
                raise UsageError(
                    f"spawn: the result of rank {rank} cannot be unpickled: {type(error).__name__}: {error}"
                ) from error

    def _error(self) -> BaseException:
        failures = {rank: self._failure(rank) for rank in self._failed if self._words[rank] == FAILURE}
        errors = {rank: failure.rebuild(self._definitions) for rank, failure in failures.items()}
        first = first_cause({rank: type(errors.get(rank, SystemExit())) for rank in self._failed})
        if first in errors:
            error = errors[first]
            if isinstance(error, SystemExit):  # it would end the caller without a word
                exited = [rank for rank, each in errors.items() if isinstance(each, SystemExit)]
                error = PeerLostError(f"spawn: rank {first} called sys.exit({error.code!r})", exited)
            note_rank(error, first, self._size)
            error.add_note(failures[first].traceback)
        else:
            error = self._loss([rank for rank in self._failed if rank not in errors])
        others = [
            f"(rank {rank} failed too, with {failure})"
            for rank, failure in failures.items()
            if not isinstance(errors[rank], ECHOES) and failure[:2] != failures.get(first, ())[:2]
        ]
        for note in others[:_MOST_OTHERS_SHOWN]:
            error.add_note(note)
        return error

    def _failure(self, rank: int) -> Failure:
        self._channels[rank].file.seek(0)
        failure: Failure = pickle.load(self._channels[rank].file)
        return failure

    def _loss(self, ranks: list[int]) -> PeerLostError:
        endings: dict[str, list[int]] = {}
        for rank in ranks:
            when = "before" if self._words[rank] == NOTHING else "after"
            how = describe_status(self._processes.statuses[rank])
            endings.setdefault(f"{how} {when} fn had returned", []).append(rank)
        texts = (say_of_ranks(some, how) for how, some in endings.items())
        return PeerLostError(f"spawn: {'; '.join(texts)}", ranks)
