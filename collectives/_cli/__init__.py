"""The `collectives` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import signal
import socket
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from collectives.comm._api.base import BackendUnavailableError, DistributedError, UsageError
from collectives.comm._api.system import launchers
from collectives.topology._quoting import clip

from . import bench, calibrate, doctor, plan, terminal, topo

_COMMANDS = {"doctor": doctor, "bench": bench, "topo": topo, "calibrate": calibrate, "plan": plan}
_LONGEST_COMPLAINT = 800  # characters, about bad input; argparse and our own messages quote arguments whole
_HEAD_START = 1.0  # seconds for rank 0 to speak: some launchers end the job at the first bad status


class _Parser(argparse.ArgumentParser):
    """Help and complaints come from rank 0 alone."""

    def _print_message(self, message: str, file: object = None) -> None:
        if terminal.speaks():
            print(message, end="", flush=True)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="collectives",
        description="Check, measure and plan collective operations. Run it alone, or under the launcher of "
        "your job: `torchrun ... -m collectives`, or `mpirun ... collectives`.",
        epilog="`collectives COMMAND --help` gives a command's options, with examples.",
    )
    parser.add_argument("--version", action="version", version=version("tensor-collectives"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.__doc__,
            epilog=f"examples:{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 2 for bad input, and 1 for any other failure."""
    try:
        parser = _parser()
        arguments = parser.parse_args(argv)
        if arguments.command is None:
            parser.print_help()
            return 0
        status: int = _COMMANDS[arguments.command].run(arguments)
    except DistributedError as error:
        _report(error)
        status = 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        if launchers.detect():
            raise  # the other ranks may be waiting for this one
        terminal.complain("this process ran out of memory.")
        return 1
    except KeyboardInterrupt:
        if launchers.detect():
            raise  # the rank's exception hook ends the whole job
        return 128 + signal.SIGINT
    if status and not terminal.speaks():
        time.sleep(_HEAD_START)
    return status


def _report(error: DistributedError) -> None:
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
