"""Check the installation, and say how to mend what is wrong.

Alone, it checks this host. Started as you start your job, it checks every rank,
and that they can reach each other on the back end that cc.init() chooses. The
status is 1 if a problem is fatal.
"""

import warnings
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib import import_module

import collectives as cc
from collectives.comm._api.backends import facts, has_gpu
from collectives.comm._api.base import FLOAT32, HAVE_CORE, name_ranks
from collectives.comm._api.group import Backend
from collectives.comm._api.system import inventory, launchers

from . import contenders, findings, terminal, units
from .findings import FATAL, OK, WARNING, Finding
from .workloads import WORKLOADS, Case

SUMMARY = "check the installation and the launcher, with a remedy for each problem"
EXAMPLES = """
  collectives doctor
  torchrun --nproc-per-node 2 -m collectives doctor
  mpirun -n 4 -hosts a:2,b:2 collectives doctor"""

_STYLES = {OK: "green", WARNING: "yellow", FATAL: "bold red"}
_ROUND_TRIP = ("all_reduce", "broadcast", "reduce_scatter", "all_gather", "send_recv")
_ROUND_TRIP_BYTES = (64, 1 << 20)  # short and long messages take different roads


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=units.parse_time,
        default=30.0,
        metavar="TIME",
        help="how long a call waits for other ranks (default: 30s)",
    )


def run(arguments: Namespace) -> int:
    if not arguments.timeout:
        raise cc.UsageError("--timeout must be above 0.")
    found = [findings.launcher()]
    if has_gpu() and cc.default_device().kind == "cpu":  # without CuPy, a job's GPUs are those of its torch
        with suppress(ImportError, OSError):
            import_module("torch")
    try:
        with warnings.catch_warnings(action="ignore"):  # the findings say the same
            comm = cc.init(_back_ends(), timeout=arguments.timeout)
    except cc.DistributedError as error:
        if not terminal.speaks():
            raise
        found += [findings.failed_start(error), *findings.of_this_rank(None)]
    else:
        found += _examine(comm)
        if HAVE_CORE and not launchers.detect():
            found.append(_check_new_processes(arguments.timeout))
    _show(found)
    return int(any(finding.status == FATAL for finding in found))


def _back_ends() -> list[str]:
    """A process that is alone would start none, so it tries those that a job on this host could use."""
    if launchers.detect():
        return ["auto"]
    return ["nccl", "tcp" if HAVE_CORE and not facts.has_mpi_library() else "mpi"]


def _examine(comm: Backend) -> list[Finding]:
    found = [findings.backend(comm)]
    try:
        with comm:
            reports = cc.all_gather_object(comm, (findings.of_this_rank(comm), findings.versions(comm)))
            found += _merge([own for own, _ in reports])
            found += findings.differences([versions for _, versions in reports])
            found.append(_check_round_trip(comm))
    except cc.DistributedError as error:
        remedy = "Check that every rank runs this command, and that no firewall stands between the hosts."
        found.append(Finding(FATAL, "round trip", str(error), remedy))
    return found


def _merge(reports: list[list[Finding]]) -> list[Finding]:
    """Each finding once, with its ranks unless all of them made it."""
    topics: dict[str, dict[Finding, list[int]]] = {}
    for rank, report in enumerate(reports):
        for finding in report:
            topics.setdefault(finding.topic, {}).setdefault(finding, []).append(rank)
    return [
        finding
        if len(ranks) == len(reports)
        else finding._replace(text=f"{name_ranks(ranks)}: {finding.text}")
        for made in topics.values()
        for finding, ranks in made.items()
    ]


def _check_round_trip(comm: Backend) -> Finding:
    if comm.size > 1:
        faults, who = _round_trip(comm), units.count(comm.size, "rank")
    else:  # one rank would add nothing up
        from collectives import testing

        faults, who = _round_trip(comm) + testing.run(2, _round_trip)[0], "this rank, then on 2 threads"
    if faults:
        other = "another MPI" if facts.network_of(comm) == "mpi" else "COLLECTIVES_FAST_PATH=0"
        remedy = (
            f"Run this again with COLLECTIVES_SHARED_MEMORY=0, and with {other}, to find the faulty layer."
        )
        return Finding(FATAL, "round trip", f"wrong values from {'; '.join(faults)}", remedy)
    return Finding(OK, "round trip", f"right values from {', '.join(_ROUND_TRIP)}, on {who}")


def _check_new_processes(timeout: float) -> Finding:
    """The tcp back end, which torchrun and `spawn` use. Without MPI, there is no other way to run a job."""
    try:
        faults = cc.spawn(2, _round_trip, backend="tcp", timeout=timeout)[0]
    except cc.DistributedError as error:
        problem = str(error)
    else:
        if not faults:
            return Finding(OK, "tcp", "2 new processes met without MPI, and got right values")
        problem = f"wrong values from {'; '.join(faults)}"
    return Finding(
        WARNING if facts.has_mpi_library() else FATAL,
        "tcp",
        f"2 new processes failed, so jobs under torchrun or spawn may too: {problem}",
        "Check that this user may start processes and listen at 127.0.0.1, and that /proc is mounted.",
    )


def _round_trip(comm: Backend) -> list[str]:
    faults = []
    mine = "numpy" if comm.device == "cpu" else "torch" if inventory.cuda_torch() else "cupy"
    is_common = set(cc.all_gather_object(comm, mine)) == {mine}
    for library in dict.fromkeys(("numpy", mine if is_common else "numpy")):
        for operation in _ROUND_TRIP:
            op = "sum" if WORKLOADS[operation].reduces else None
            case = Case(operation, FLOAT32, comm.rank, comm.size, op)
            contender = contenders.ours(comm, case, library)
            for nbytes in _ROUND_TRIP_BYTES:
                if wrong := contenders.count_wrong(comm, contender, case, case.count(nbytes)):
                    faults.append(f"{operation} of {units.size(nbytes)} ({wrong} in {library} arrays)")
    return faults


def _show(found: list[Finding]) -> None:
    table = terminal.table("status", "check", "finding", left=3)
    for column in table.columns[:2]:
        column.no_wrap = True
    for status, topic, text, remedy in found:
        terminal.add_row(table, terminal.plain(status, _STYLES[status]), topic, text)
        if remedy:
            terminal.add_row(table, "", "", terminal.plain(f"Remedy: {remedy}", "cyan"))
    terminal.show(table)
    fatal, warned = (sum(finding.status == status for finding in found) for status in (FATAL, WARNING))
    verdict = f"{units.count(fatal, 'fatal problem')} and {units.count(warned, 'warning')}."
    terminal.say()
    terminal.say(verdict if fatal or warned else "No problems found.", "bold")
