"""The one guard around every public call.

An exception can arrive between any two bytecodes, and a signal handler or a destructor can call back into the
package there. The guard makes two promises:

- A call that something unforeseen breaks off has either had no effect, or failed the communicator.
- A call never runs inside a half-finished update. It is refused there.

So that the first holds up to the last line, whoever calls `Guard.run` returns its result directly.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from collectives.comm._base.errors import (
    DistributedError,
    MismatchError,
    UsageError,
    is_from_call,
    is_outcome_of,
    refuse_reentry,
)

from .control import Control

if TYPE_CHECKING:
    from collectives.comm._core import FastPath

T = TypeVar("T")


class Attempt:
    """One call in progress. Its body sets `has_effect` before it does anything that cannot be undone,
    and `awaits_turn` while it is a collective behind background ones."""

    __slots__ = ("awaits_turn", "has_effect", "thread")

    def __init__(self, has_effect: bool) -> None:
        self.has_effect, self.thread, self.awaits_turn = has_effect, threading.get_ident(), False


class Guard:
    """Guards the calls of one communicator.

    It tells a half-finished update by the locks that the calling thread holds: the progress engine's, under
    which no call may run, and `collective_lock`, under which no collective of this communicator may.
    A collective on the fast path marks its thread there in place of that lock.
    """

    def __init__(self, control: Control) -> None:
        self._control, self._progress = control, control.progress
        self._update_lock: Any = control.progress.lock  # the stubs of `RLock` lack `_is_owned`
        self.collective_lock: Any = threading.RLock()
        self.attempts: set[Attempt] = set()  # the calls in progress, on all threads
        self.fast_path: FastPath | None = None

    @property
    def is_reentered(self) -> bool:
        """Whether this thread is in the middle of an update, or of a call on this communicator."""
        return bool(self._update_lock._is_owned() or self._own_attempts() or self._is_on_fast_path())

    def _own_attempts(self) -> list[Attempt]:
        me = threading.get_ident()
        return [each for each in self.attempts.copy() if each.thread == me]

    def _is_on_fast_path(self) -> bool:
        return self.fast_path is not None and self.fast_path.running == threading.get_ident()

    def _is_in_collective(self) -> bool:
        if self.collective_lock._is_owned() or self._is_on_fast_path():
            return True
        return bool(self.attempts) and any(each.awaits_turn for each in self._own_attempts())

    def run(self, call: str, is_collective: bool, body: Callable[..., T], *args: Any) -> T:
        """Return `body(attempt, *args)`. A collective has an effect from the start: the other ranks make
        the call whatever happens here, so leaving it out would put this rank out of step."""
        if self._update_lock._is_owned() or (is_collective and self._is_in_collective()):
            raise refuse_reentry(call)
        attempt = Attempt(is_collective)
        try:
            try:
                if self._progress.deferred:
                    self._progress.poll()
                self.attempts.add(attempt)
                result = body(attempt, *args)
                self.attempts.discard(attempt)
                if self._progress.deferred:
                    self._progress.poll()
                return result
            except BaseException as error:
                self._recover(attempt, is_collective, error)
                raise
        except BaseException as error:  # the first recovery may itself have been interrupted
            self._recover(attempt, is_collective, error)
            raise

    def release_locks(self, is_collective: bool) -> None:
        """An exception just as a `with` block ends can leave its lock held."""
        for lock in (self._update_lock, self.collective_lock)[: 1 + is_collective]:
            while lock._is_owned():
                lock.release()

    def _recover(self, attempt: Attempt, is_collective: bool, error: BaseException) -> None:
        self.release_locks(is_collective)
        is_own = isinstance(error, DistributedError) and is_from_call(error, id(attempt))  # not a handler's
        leaves_ranks_in_step = is_own and isinstance(error, UsageError | MismatchError)
        if attempt.has_effect and not (leaves_ranks_in_step or is_outcome_of(error, id(attempt))):
            self._control.fail(error)
        self.attempts.discard(attempt)
        if self._progress.deferred:
            self._progress.poll()
