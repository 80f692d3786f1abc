"""Start a job's ranks on this host, with no need for MPI or torch.

When a rank is killed, the others keep running, and a job that uses cc.Elastic
goes on without it. All that follows the script is the script's own.
"""

import os
import shutil
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from importlib.machinery import PathFinder
from importlib.util import find_spec

from collectives._launch.launcher import Options, launch
from collectives._seats import MOST_RANKS
from collectives.comm._api.base import (
    DEFAULT_TIMEOUT,
    UsageError,
    checked_int,
    require_core,
)
from collectives.comm._api.launcher import Hosts
from collectives.comm._api.seats import Address

from . import units

SUMMARY = "start a job, and keep it running when a rank dies"
EXAMPLES = """
  collectives run -n 4 train.py --epochs 3
  collectives run -n 4 --restarts 2 --prefix -m package.train
  collectives run -n 8 --hosts 2 --address node0:29400 train.py"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] SCRIPT [ARGUMENT ...]"
    add, count = parser.add_argument, units.parse_count
    add("-n", type=count(1), required=True, metavar="N", help="the number of ranks on this host")
    add("--restarts", type=count(0), default=0, metavar="K", help="replace up to K lost ranks on this host")
    add("--prefix", action="store_true", help="put [rank N] before each line of output")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    kinds.add_argument("--no-python", action="store_true", help="SCRIPT is any command")
    add("words", nargs=REMAINDER, metavar="SCRIPT", help="what each rank runs, and its arguments")
    add = parser.add_argument_group("several hosts, with the same command on each").add_argument
    add("--hosts", type=count(1), metavar="H", help="the number of hosts")
    add("--address", metavar="HOST:PORT", help="one of the hosts, and a free port there")
    add("--timeout", type=units.parse_time, metavar="TIME", help="for all hosts to come (default: 1800 s)")


def run(arguments: Namespace) -> int:
    local_size = checked_int("-n", arguments.n, 1, MOST_RANKS)
    options = Options(
        _command(arguments), local_size, arguments.restarts, arguments.prefix, _hosts(arguments)
    )
    require_core()
    return launch(options)


def _command(arguments: Namespace) -> list[str]:
    words: list[str] = arguments.words[arguments.words[:1] == ["--"] :]
    if not words:
        raise UsageError("name a script to run, as in `collectives run -n 4 train.py`")
    name, *rest = words
    if arguments.module:
        package = name.partition(".")[0]  # finding a module within it would import it
        if package in ("", "__main__") or not (
            PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)
        ):
            raise UsageError(f"cannot run {name}: there is no module named {package!r} to import")
        return [sys.executable, "-m", name, *rest]
    if arguments.no_python:
        if not (program := shutil.which(name)):
            raise UsageError(f"cannot run {name}: there is no such command, or it is not executable")
        return [program, *rest]
    try:
        os.stat(name)
    except OSError as error:
        hint = ". To run a command that is no Python script, add --no-python" * bool(shutil.which(name))
        raise UsageError(f"cannot run {name}: {error.strerror}{hint}") from None
    return [sys.executable, *["--"] * name.startswith("-"), name, *rest]


def _hosts(arguments: Namespace) -> Hosts | None:
    if arguments.hosts is None:
        if arguments.address is not None or arguments.timeout is not None:
            raise UsageError("--address and --timeout need --hosts, the number of hosts")
        return None
    if arguments.address is None:
        raise UsageError(
            "--hosts needs --address HOST:PORT, which names one of the hosts and a free port there"
        )
    if arguments.timeout == 0:
        raise UsageError("--timeout must be above 0")
    address = Address.parse(arguments.address, "--address")
    return Hosts(arguments.hosts, address, arguments.timeout or DEFAULT_TIMEOUT)
