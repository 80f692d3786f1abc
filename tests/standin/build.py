"""Compiles and loads the stand-in's libraries."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
CACHE = Path(__file__).parent / "build"
FLAGS = [
    *("-std=c11", "-D_GNU_SOURCE=1", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"),
    *("-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"),
    *("-isystem", sysconfig.get_path("include")),
]


def build(cache=CACHE):
    """The path of an up-to-date main library, which holds NCCL and the CUDA runtime."""
    return _compile("libnccl.so.2", [*sorted(SOURCES.glob("*.c")), "-lm"], cache)


def _compile(soname, inputs, cache):
    """Of several processes that ask at once, one compiles it."""
    # By its soname, a loaded library stands in for the real one.
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, f"-Wl,-soname,{soname}"]
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    path = cache / f"{soname.partition('.')[0]}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        cache.mkdir(exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = cache / "unfinished"
                subprocess.run([*command, *inputs, "-o", unfinished], check=True)
                unfinished.rename(path)
    return path


@functools.cache
def library():
    """The loaded library. Calls through it keep the GIL and pass on Python exceptions."""
    return ctypes.PyDLL(build())


@functools.cache
def driver():
    """The loaded `libcuda.so.1`."""
    return ctypes.CDLL(_compile("libcuda.so.1", [SOURCES / "libcuda/driver.c", library()._name], CACHE))


def function(name, result, *arguments):
    """One of the library's functions, with these ctypes types."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library()))
