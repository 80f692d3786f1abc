"""The pickles that go to the ranks and come back.

cloudpickle sends by value the classes and functions that a rank could not import, such as those of
`__main__`. These *definitions* come back as their numbers in a list that both sides have. By value, they
would overwrite the methods of the caller's classes with copies that see none of the caller's globals.
"""

import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]

Definitions = Sequence[Any]


class _TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.sources: dict[str, Any] = {}  # of notebook cells, which are in no file

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            entry = linecache.cache.get(obj.co_filename, ())
            if entry[1:2] == (None,):  # it has no time of modification
                self.sources[obj.co_filename] = entry
            return marshal.loads, (marshal.dumps(obj),)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented:
            self.definitions.append(obj)
        return reduced


def dump_task(task: object, file: IO[bytes]) -> Definitions:
    pickler = _TaskPickler(file)
    pickler.dump((task, pickler.definitions, pickler.sources))  # the first item fills the other two
    file.flush()
    return pickler.definitions


def load_task(file: IO[bytes]) -> tuple[Any, Definitions]:
    """It puts the caller's definitions in `__main__`, so that the ranks can send each other instances."""
    task, definitions, sources = pickle.load(file)
    linecache.cache.update(sources)
    for each in definitions:
        if each.__module__ == "__main__" and each.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], each.__qualname__, each)
    return task, definitions


def _definition(number: int) -> Any:
    """A name for pickles to refer to. `load_reply` puts a look-up in its place."""
    raise NotImplementedError


def dump_reply(reply: object, file: IO[bytes], definitions: Definitions) -> None:
    numbers = {id(each): number for number, each in enumerate(definitions)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            if id(obj) in numbers:
                return _definition, (numbers[id(obj)],)
            return super().reducer_override(obj)

    Pickler(file).dump(reply)


def load_reply(file: IO[bytes], definitions: Definitions) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Callable[..., Any]:
            is_ours = (module, name) == (__name__, _definition.__name__)
            return definitions.__getitem__ if is_ours else super().find_class(module, name)

    return Unpickler(file).load()
