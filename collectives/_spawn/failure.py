"""A rank's exception, on its way to the caller. Many exceptions do not survive plain pickling."""

import traceback
from contextlib import suppress
from io import BytesIO
from typing import Any, NamedTuple, Self

from collectives.comm._api.base import DistributedError

from .pickling import Definitions, dump_reply, load_reply


class Failure(NamedTuple):
    kind: str
    message: str
    traceback: str
    pickles: list[bytes]  # of the exception, from the most faithful to the least

    @classmethod
    def of(cls, error: BaseException, definitions: Definitions) -> Self:
        kind, message = type(error), _message(error)
        attributes = {name: value for name, value in vars(error).items() if _pickled(value, definitions)}
        forms = (
            error,
            _Parts(kind, error.args, attributes),
            _Parts(kind, (message,), attributes),
            _Parts(kind, (message,), {}),
        )
        pickles = [data for form in forms if (data := _pickled(form, definitions))]
        frames = error.__traceback__ and error.__traceback__.tb_next  # the first is that of our `main`
        text = "".join(traceback.format_exception(kind, error, frames)).rstrip()
        return cls(kind.__name__, message, text, pickles)

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}".removesuffix(": ")

    def rebuild(self, definitions: Definitions) -> BaseException:
        errors: list[BaseException] = []
        for data in self.pickles:
            with suppress(Exception):
                found = load_reply(BytesIO(data), definitions)
                error = found.assemble() if isinstance(found, _Parts) else found
                if isinstance(error, BaseException):
                    if _message(error) == self.message:
                        return error
                    errors.append(error)
        if errors:  # a message may hold an address, which differs here
            return errors[0]
        return DistributedError(f"spawn: a rank raised an error whose class cannot be loaded here. {self}")


class _Parts(NamedTuple):
    """For an exception that holds something unpicklable, or whose `__init__` does not take its `args`."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def assemble(self) -> BaseException:
        error = self.kind.__new__(self.kind)
        error.args = self.args
        vars(error).update(self.attributes)
        return error


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _pickled(value: object, definitions: Definitions) -> bytes | None:
    try:
        dump_reply(value, file := BytesIO(), definitions)
    except Exception:
        return None
    return file.getvalue()
