"""What a call with `async_op=True` returns, and waiting for several of them."""

from collections.abc import Iterable
from math import inf
from typing import Any, Generic, TypeVar

from collectives.comm._base import untaken
from collectives.comm._base.errors import CollectiveTimeoutError, UsageError, in_call, is_from_signal_handler
from collectives.comm._base.future import Future, wait_for_any
from collectives.comm._base.gpu_work import GpuWork

T = TypeVar("T")


class Handle(Generic[T]):
    """A collective or a message that is running in the background."""

    def __init__(self, future: Future[T]) -> None:
        self._future = future

    def wait(self) -> T:
        """The call's result, or its error."""
        try:
            return self._future.result()
        except BaseException as error:
            untaken.take(error)
            raise

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._future.done()

    # What `wait_any` needs. A collective runs on a thread, which watches its deadline.

    def _is_over(self) -> bool:
        return self._future.done()

    def _urgency(self) -> tuple[int, float]:
        """The handle with the lowest one does the waiting."""
        return 1, inf

    def _wait_until(self, others: "list[Handle[Any]]") -> None:
        """Until this one or one of the others is over."""
        wait_for_any([each._future for each in others if each._urgency() == self._urgency()])


class GpuHandle(Handle[T]):
    """That of a collective on GPU tensors. It counts as ended once its work is enqueued on the GPU."""

    def __init__(self, future: Future[T], gpu_work: GpuWork) -> None:
        super().__init__(future)
        self._gpu_work = gpu_work

    def wait(self) -> T:
        result = super().wait()
        self._gpu_work.join()
        return result

    def done(self) -> bool:
        if (is_done := super().done()) and not self._future.exception():
            self._gpu_work.join()
        return is_done


class EndedHandle(Handle[Any]):
    """That of a call which has ended at once."""

    __init__ = object.__init__  # it needs no future, and C makes one for every short `send`
    _result: Any = None

    @classmethod
    def of(cls, result: T) -> Handle[T]:
        handle: EndedHandle = cls()
        handle._result = result
        return handle

    def wait(self) -> Any:
        return self._result

    def done(self) -> bool:
        return True

    _is_over = done


class JointHandle(Handle[T]):
    """That of a call which is several messages."""

    def __init__(self, messages: list[Handle[Any]], result: T) -> None:
        self._messages, self._result = messages, result

    def _parts(self) -> list[Handle[Any]]:
        return self._messages

    def wait(self) -> T:
        wait_all(self._messages)
        return self._result

    def done(self) -> bool:
        return all(each.done() for each in self._parts())

    def _is_over(self) -> bool:
        return all(each._is_over() for each in self._parts())

    def _urgency(self) -> tuple[int, float]:
        return min((each._urgency() for each in self._parts() if not each._is_over()), default=(0, 0))

    def _wait_until(self, others: list[Handle[Any]]) -> None:
        if open_ones := [each for each in self._parts() if not each._is_over()]:
            open_ones[0]._wait_until([open_ones[0], *others])


def wait_all(handles: Iterable[Handle[T]]) -> list[T]:
    """The handles' results, in their order. If some have failed, it raises the first one's error."""
    results, errors = [], []
    for handle in _checked("wait_all", handles):
        try:
            results.append(handle.wait())
        except Exception as error:
            if is_from_signal_handler(error) or not handle.done():
                raise
            errors.append(error)
            if isinstance(error, CollectiveTimeoutError):  # the rest would each wait as long again
                break
    if errors:
        raise errors[0]
    return results


def wait_any(handles: Iterable[Handle[Any]]) -> int:
    """The index of a handle that has ended. Its `wait` gives the result or the error."""
    checked = _checked("wait_any", handles)
    if not checked:
        raise in_call("wait_any", UsageError("there are no handles, so none can ever end"))
    while True:
        for index, handle in enumerate(checked):
            if handle._is_over() and handle.done():
                return index
        min(checked, key=lambda handle: handle._urgency())._wait_until(checked)


def _checked(call: str, handles: Any) -> list[Handle[Any]]:
    if not isinstance(handles, (list, Iterable)):  # asking for a list first is much quicker
        raise in_call(call, UsageError(f"handles must be a list of handles, not {type(handles).__name__}"))
    listed = list(handles)
    for index, handle in enumerate(listed):
        if not isinstance(handle, Handle):
            problem = f"handles[{index}] must be what a call with async_op=True returns"
            raise in_call(call, UsageError(f"{problem}, not {type(handle).__name__}"))
    return listed
