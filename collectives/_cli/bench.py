"""Time an operation over a range of sizes, and check its results.

The columns are those of nccl-tests. `size` is the full vector, `time` is that
of one call on the slowest rank, `algbw` is size / time, `busbw` scales that to
what each link carries, and `#wrong` counts wrong elements on all ranks. The
status is 1 if this package got any wrong.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from typing import Any

import psutil

import collectives as cc
from collectives.comm._api.base import DTYPES, checked_op
from collectives.comm._api.group import Backend
from collectives.topology import ALGORITHMS, OPERATIONS

from . import bench_report, contenders, outputs, pictures, sources, terminal, timing, units
from .contenders import LIBRARIES, RIVALS, Contender
from .workloads import WORKLOADS, Case

SUMMARY = "time an operation by message size, beside MPI's and Gloo's if you like"
EXAMPLES = """
  torchrun --nproc-per-node 2 -m collectives bench --compare gloo
  mpirun -n 2 collectives bench --compare mpi,gloo --plot race.png
  mpirun -n 4 collectives bench reduce_scatter --dtype bfloat16 -b 1K -e 16M
  mpirun -n 4 collectives bench --algorithm ring --json ring.json"""

_OURS = "collectives"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "operation",
        nargs="?",
        choices=WORKLOADS,
        default="all_reduce",
        metavar="OPERATION",
        help=f"{', '.join(WORKLOADS)} (default: all_reduce)",
    )
    add(
        "-d",
        "--dtype",
        choices=DTYPES,
        default="float32",
        metavar="DTYPE",
        help="%(choices)s (default: float32)",
    )
    add("-o", "--op", choices=[*map(str, cc.ReduceOp)], help="default: sum, or max for bool")
    add("-r", "--root", type=units.parse_count(0), help="default: 0")
    add("-a", "--algorithm", choices=(*ALGORITHMS, "native"), help="default: the planner's choice")
    add(
        "--library",
        choices=LIBRARIES,
        help="whose arrays to use; shared is cc.shared_zeros (default: cupy on GPUs, or else numpy)",
    )
    add("--backend", choices=("auto", "mpi", "tcp", "nccl"), default="auto", help="default: auto")
    add("--topology", metavar="FILE", help=sources.FILE_HELP)

    add = parser.add_argument_group("the sweep").add_argument
    add("-b", "--min-bytes", type=units.parse_size, metavar="SIZE", help="default: 8")
    add("-e", "--max-bytes", type=units.parse_size, metavar="SIZE", help="default: 32M")
    add(
        "-f",
        "--factor",
        type=units.parse_count(2),
        metavar="N",
        help="from one size to the next (default: 4)",
    )
    add("--sizes", type=units.parse_sizes, help="as 4K,1M,64M, in place of the three above")
    add("-n", "--iterations", type=units.parse_count(1), metavar="N", help="timed calls at each size")
    add("--time", type=units.parse_time, default=0.1, help="for each size, without -n (default: 0.1s)")

    add = parser.add_argument_group("results").add_argument
    add("--compare", type=_parse_rivals, default=[], metavar="mpi,gloo", help="also time these, in turns")
    add("--json", nargs="?", const="-", metavar="FILE", help="save JSON, or print it in place of the table")
    add("--plot", metavar="FILE", help=pictures.HELP)


def _parse_rivals(text: str) -> list[str]:
    names = [*dict.fromkeys(name.strip() for name in text.split(","))]
    if not set(names) <= set(RIVALS):
        raise ArgumentTypeError(f"expected mpi, gloo or mpi,gloo, not {text!r}")
    return names


def run(arguments: Namespace) -> int:
    sizes = _sizes(arguments)
    path = arguments.topology
    topology = None if path is None else sources.for_all_ranks(path, arguments.backend)
    with ExitStack() as stack:
        comm = stack.enter_context(cc.init(arguments.backend, topology=topology))
        case = _case(comm, arguments)
        library = _library(comm, arguments)
        counts = sorted({case.count(nbytes) for nbytes in sizes})
        _require_memory(comm, counts[-1] * case.dtype.itemsize, 1 + len(arguments.compare))
        outputs.on_first_rank(comm, lambda: _require_outputs(arguments))
        field = {_OURS: contenders.ours(comm, case, library, arguments.algorithm)}
        skipped = {}
        for name in arguments.compare:
            try:
                field[name] = stack.enter_context(RIVALS[name](comm, case))
            except contenders.Unsupported as error:
                skipped[name] = str(error)
        rows = []
        with terminal.progress(len(counts)) as step:
            for count in counts:
                step(f"timing {units.size(count * case.dtype.itemsize)}")
                rows.append(_measure(comm, case, count, field, arguments))
        report = {
            "operation": case.operation,
            "dtype": case.dtype.name,
            "op": case.op,
            "root": case.root if case.workload.rooted else None,
            "algorithm": arguments.algorithm,
            "library": library,
            "backend": comm.backend,
            "device": comm.device,
            "ranks": comm.size,
            "hosts": len(comm.topology.hosts),
            "skipped": skipped,
            "results": rows,
        }
        if comm.rank == 0:
            bench_report.publish(report, arguments.json, arguments.plot)
    return int(any(row["wrong"] for row in rows))


def _sizes(arguments: Namespace) -> list[int]:
    first, last, factor = arguments.min_bytes, arguments.max_bytes, arguments.factor
    if arguments.sizes:
        if first or last or factor:
            raise cc.UsageError("give either --sizes, or --min-bytes, --max-bytes and --factor.")
        return list(arguments.sizes)
    first = first or min(8, last or 8)
    last = last or max(32 << 20, first)
    if first > last:
        raise cc.UsageError(f"--min-bytes is {first}, which is above --max-bytes, {last}.")
    sizes = [first]
    while sizes[-1] < last:
        sizes.append(min(sizes[-1] * (factor or 4), last))
    return sizes


def _case(comm: Backend, arguments: Namespace) -> Case:
    operation, dtype, root = arguments.operation, DTYPES[arguments.dtype], arguments.root
    workload = WORKLOADS[operation]
    takers = {
        "op": [name for name, each in WORKLOADS.items() if each.reduces],
        "root": [name for name, each in WORKLOADS.items() if each.rooted],
        "algorithm": list(OPERATIONS),
        "plot": [name for name in WORKLOADS if name != "barrier"],
    }
    for option, names in takers.items():
        if getattr(arguments, option) is not None and operation not in names:
            raise cc.UsageError(f"--{option} does not apply to {operation}, only to {', '.join(names)}.")
    if root is not None and root >= comm.size:
        raise cc.UsageError(f"--root must be a rank from 0 to {comm.size - 1}, not {root}.")
    op = arguments.op or ("max" if dtype.kind == "bool" else "sum")
    checked = str(checked_op(op, dtype)) if workload.reduces else None
    return Case(operation, dtype, comm.rank, comm.size, checked, root or 0)


def _library(comm: Backend, arguments: Namespace) -> str:
    library: str = arguments.library or ("numpy" if comm.device == "cpu" else "cupy")
    if library == "shared" and arguments.operation != "all_reduce":
        raise cc.UsageError("--library shared applies only to all_reduce.")
    if library == "cupy" and comm.device == "cpu":
        raise cc.UsageError("--library cupy needs a GPU for each rank. `collectives doctor` lists the GPUs.")
    if library == "torch":
        contenders.require(comm, "torch", "--library torch", "torch")
    return library


def _require_memory(comm: Backend, nbytes: int, field: int) -> None:
    """Each contender has an input and an output. The expected result and scratch space come on top."""
    needed, free = nbytes * (2 * field + 2) * comm.local_size, psutil.virtual_memory().available
    needed, free = max(cc.all_gather_object(comm, (needed, free)), key=lambda pair: pair[0] - pair[1])
    if needed > free:
        raise cc.UsageError(
            f"a size of {units.size(nbytes)} needs about {units.size(needed)} on a host that has "
            f"{units.size(free)} free. Choose a smaller one."
        )


def _require_outputs(arguments: Namespace) -> None:
    if arguments.json not in (None, "-"):
        outputs.require_writable(arguments.json)
    if arguments.plot is not None:
        pictures.require_drawable(arguments.plot)


def _measure(
    comm: Backend, case: Case, count: int, field: dict[str, Contender], arguments: Namespace
) -> dict[str, Any]:
    """Results are checked before and after the timing, since a first call and a later one can differ."""
    before = {name: contenders.count_wrong(comm, each, case, count) for name, each in field.items()}
    expected = case.expected(count)
    calls = {name: contenders.prepare(each, case, count, expected).call for name, each in field.items()}
    times = timing.race(comm, calls, 0 if arguments.iterations else arguments.time, arguments.iterations)
    del calls, expected
    nbytes, figures = count * case.dtype.itemsize, {}
    for name, seconds in times.items():
        figures[name] = {
            "time_us": seconds * 1e6,
            "algbw_GBps": nbytes / seconds / 1e9,
            "busbw_GBps": nbytes / seconds / 1e9 * case.workload.bus_factor(comm.size),
            "wrong": max(before[name], contenders.count_wrong(comm, field[name], case, count)),
        }
    return {"bytes": nbytes, "count": count, **figures.pop(_OURS), "compare": figures}
