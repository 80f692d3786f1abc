"""The `collectives` command. Each subcommand is a module with `add_arguments` and `run`.

Modules are imported when they are needed, since every job that `collectives run` starts would wait for them.
"""

import argparse
import signal
import socket
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from collectives._spawn.environment import leave_outer_job
from collectives.comm._api.base import BackendUnavailableError, DistributedError, UsageError
from collectives.comm._api.launcher import VERSION
from collectives.comm._api.system import launchers

_COMMANDS = ("run", "doctor", "bench", "topo", "calibrate", "plan")
_LONGEST_COMPLAINT = 800  # characters, about bad input; argparse and our own messages quote arguments whole
_HEAD_START = 1.0  # seconds for rank 0 to speak: some launchers end the job at the first bad status


class _Parser(argparse.ArgumentParser):
    """Help and complaints come from rank 0 alone."""

    def _print_message(self, message: str, file: object = None) -> None:
        from . import terminal

        if terminal.speaks():
            print(message, end="", flush=True)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="collectives",
        description="Start a job, or check, measure and plan collective operations. Do those alone, or under "
        "the launcher of your job: `torchrun ... -m collectives`, or `mpirun ... collectives`.",
        epilog="`collectives COMMAND --help` gives a command's options, with examples.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name in names:
        module = import_module(f".{name}", __name__)
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.__doc__,
            epilog=f"examples:{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 2 for bad input, and 1 for any other failure."""
    words = list(sys.argv[1:] if argv is None else argv)
    is_launcher = words[:1] == ["run"]
    if is_launcher:
        leave_outer_job()
    try:
        parser = _parser(["run"] if is_launcher else _COMMANDS)
        arguments = parser.parse_args(words)
        if arguments.command is None:
            parser.print_help()
            return 0
        status: int = arguments.run(arguments)
    except DistributedError as error:
        _report(error)
        status = 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        if launchers.detect():
            raise  # the other ranks may be waiting for this one
        _report(DistributedError("this process ran out of memory."))
        return 1
    except KeyboardInterrupt:
        if launchers.detect():
            raise  # the rank's exception hook ends the whole job
        return 128 + signal.SIGINT
    if status and (launcher := launchers.detect()) and launcher.rank:
        time.sleep(_HEAD_START)
    return status


def _report(error: DistributedError) -> None:
    from collectives.topology._quoting import clip

    from . import terminal

    launcher = launchers.detect()
    if terminal.speaks():
        message = str(error)
        terminal.complain(clip(message, _LONGEST_COMPLAINT) if isinstance(error, UsageError) else message)
    elif launcher and not launcher.starts_mpi:
        # Rank 0 hears nothing of a rank that cannot reach it, or that it has turned away.
        if not isinstance(error, UsageError) or str(error).startswith("init:"):
            terminal.complain(f"on rank {launcher.rank}: {error}", from_any_rank=True)
    elif launcher and (
        launcher.size is None or (launcher.local_rank == 0 and isinstance(error, BackendUnavailableError))
    ):
        # There may be no rank 0, or only this host may lack the library and so cannot tell it.
        terminal.complain(f"on {socket.gethostname()}: {error}", from_any_rank=True)
