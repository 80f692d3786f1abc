"""What the ranks are to do. It is pickled once, into a file in memory that they all read."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

from collectives.comm._api.base import UsageError

from .pickling import Definitions, dump_task, load_task

_NETWORKS = ("auto", "nccl", "tcp")
_SET_BY_SPAWN = ("address", "rank", "size")


@dataclass
class Task:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]  # for `init`
    argv: list[str]

    _is_loading: ClassVar[bool] = False

    def check(self) -> None:
        if Task._is_loading:  # each rank would start ranks of its own, without end
            raise UsageError(
                "it was called while a rank imported the module of fn or of an argument. In that module, "
                'call it from a function, or under `if __name__ == "__main__":`'
            )
        if not callable(self.fn):
            raise UsageError(f"fn must be a function that takes a communicator, not {self.fn!r}")
        if self.options:
            self._check_options()

    def _check_options(self) -> None:
        from inspect import signature

        from collectives._init import init

        known = [name for name in signature(init).parameters if name not in _SET_BY_SPAWN]
        if unknown := [name for name in self.options if name not in known]:
            raise UsageError(
                f"{unknown[0]} is not one of its options, which are {', '.join(known)}. To give fn a keyword "
                "argument, use functools.partial"
            )
        backend = self.options.get("backend", "auto")
        if any(
            name not in _NETWORKS for name in (backend if isinstance(backend, list | tuple) else [backend])
        ):
            raise UsageError(f'backend must be "auto", or one or both of nccl and tcp, not {backend!r}')

    def dump(self, file: IO[bytes]) -> Definitions:
        try:
            return dump_task(self, file)
        except Exception as error:
            raise UsageError(
                f"fn, a variable that it uses, or an argument cannot be pickled: {error}. Make such objects "
                "inside fn"
            ) from error

    @staticmethod
    def load(descriptor: int) -> "tuple[Task, Definitions]":
        Task._is_loading = True
        try:
            with open(f"/proc/self/fd/{descriptor}", "rb") as file:  # with a position of its own
                os.close(descriptor)
                return load_task(file)
        except Exception as error:
            raise UsageError(
                f"spawn: a new process cannot unpickle fn or an argument: {type(error).__name__}: {error}"
            ) from error
        finally:
            Task._is_loading = False
