"""Declares the C core. It is optional: without a compiler the package installs and runs, over MPI only."""

from glob import glob

import numpy
from setuptools import Extension, setup

core = Extension(
    "collectives.comm._core",
    sources=sorted(glob("comm/csrc/*/*.c")),
    depends=sorted(glob("comm/csrc/*/*.h")),
    include_dirs=["comm/csrc", numpy.get_include()],
    extra_compile_args=[
        *("-std=c11", "-O3", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"),
        "-ffp-contract=off",  # no fused multiply-add, so that every CPU gives the same bits
        "-fno-trapping-math",  # lets the compiler turn branches into vector selects
    ],
    optional=True,
)

setup(ext_modules=[core])
