"""Whole programs, one to a module, each written with collectives and again with mpi4py.

The two versions call the same numerical code, and differ only in how they communicate.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import collectives as cc

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))  # three of the programs are examples

Run = Callable[[], Any]


@dataclass(frozen=True)
class Program:
    #: Collective. Does the untimed set-up for a size, and returns our run and the twin's. Each returns this
    #: rank's result, and can be repeated.
    prepare: Callable[[cc.Communicator, int], tuple[Run, Run]]
    #: A size at which communication matters, and a larger one.
    sizes: tuple[int, int]
    #: What a size counts.
    unit: str
    #: The functions that only our version has, and those that only the twin has.
    ours: Sequence[Callable[..., object]]
    twin: Sequence[Callable[..., object]]
    #: How far the results may differ, relative to their largest element.
    tolerance: float = 0.0
