"""Makes every call into this package a graph break under `torch.compile`.

Dynamo, torch's tracer, keeps a list of packages whose code it runs as it is. Importing Dynamo takes seconds,
so we never do: we join the list if it is loaded, and otherwise at the moment when someone else loads it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_RULES = "torch._dynamo.trace_rules"
_PACKAGES = ("collectives", "collectives.comm", "collectives.topology")  # they may lie in three folders


def keep_dynamo_out() -> None:
    if _RULES in sys.modules:
        _join(sys.modules[_RULES])
    else:
        sys.meta_path.insert(0, _RulesFinder())


def shield(function: F) -> F:
    """Keep Dynamo out of all that `function` calls, too. For modules that have imported torch.

    The list covers only our own files, and Dynamo takes up any other function that is given a tensor or a
    layer, even one of the standard library. The mark is on the function's code, so a call costs no more.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if mark := getattr(frames, "set_code_exec_strategy", None):
        skip = frames._FrameAction.SKIP
        mark(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _join(rules: ModuleType) -> None:
    if add := getattr(rules, "add", None):  # it is not public, and its loss must not stop torch from loading
        for package in _PACKAGES:
            add(package)


class _RulesFinder:
    """Finds Dynamo's rules where Python would, and joins the list as soon as they have loaded."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _RULES else None
        if spec:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_and_join(rules: ModuleType) -> None:
                load(rules)
                _join(rules)

            loader.exec_module = load_and_join
        return spec
