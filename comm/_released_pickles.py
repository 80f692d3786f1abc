"""Keeps pickles from release 0.1.0 loading, such as a checkpoint that holds a `Device` or a `ReduceOp`.

A pickle names the module that defined its class, and that release defined them in these modules.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_HOMES = {
    "_device": "_base.device",
    "_dtypes": "_base.dtypes",
    "_inventory": "_system.inventory",
    "_protocol": "protocol",
}


def _find(home: str, name: str) -> object:
    if name.startswith("__"):  # tools that walk `sys.modules` must not cause an import
        raise AttributeError(name)
    return getattr(import_module(f"{__package__}.{home}"), name)


for old, home in _HOMES.items():
    module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
    vars(module)["__getattr__"] = partial(_find, home)
