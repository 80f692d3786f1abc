"""Show each algorithm's predicted time by message size, and why the winner wins.

It runs nothing, so it can plan for a cluster that you do not have. Without FILE
or a made-up cluster, it plans for what cc.init() detects under a launcher.
"""

import resource
from argparse import ArgumentParser, Namespace
from itertools import groupby
from math import nan

import psutil

import collectives as cc
from collectives.comm._api.system import launchers
from collectives.topology import ALGORITHMS, OPERATIONS, Plan, Topology, candidates
from collectives.topology._plan import title_of, verdict

from . import link_tables, pictures, sources, terminal, units
from .workloads import WORKLOADS

SUMMARY = "compare the algorithms' predicted times, and explain the choice"
EXAMPLES = """
  collectives plan cluster.json
  collectives plan cluster.json --operation broadcast --sizes 8M
  collectives plan --hosts 16 --bandwidth 100Gbit --plot plan.png"""

_LEAST_BYTES_PER_MOVE = 40  # the five columns of a phase's traffic
_SIZES = [8, *(64 << 2 * step for step in range(13))]


def add_arguments(parser: ArgumentParser) -> None:
    sources.add_arguments(parser)
    parser.add_argument("--operation", choices=OPERATIONS, default="all_reduce", help="default: all_reduce")
    parser.add_argument("--root", type=units.parse_count(0), default=0, help="of a broadcast (default: 0)")
    parser.add_argument(
        "--sizes",
        type=units.parse_sizes,
        default=_SIZES,
        help="as 4K,1M,64M (default: 8 to 1G). One size alone is explained in full",
    )
    parser.add_argument("--variants", action="store_true", help="list every variant of each algorithm")
    parser.add_argument("--plot", metavar="FILE", help=pictures.HELP)


def run(arguments: Namespace) -> int:
    topology = sources.chosen(arguments, lambda: _default_topology(arguments))
    if topology is None:
        return 0
    if arguments.plot is not None:
        pictures.require_drawable(arguments.plot)
        if topology.size == 1:
            raise cc.UsageError("one rank sends nothing, so there are no times to draw.")
    _require_memory(topology)
    operation, sizes = arguments.operation, arguments.sizes
    rankings = [candidates(topology, operation, nbytes, root=arguments.root) for nbytes in sizes]
    title = f"Predicted {operation} times. {link_tables.summary(topology)}"
    terminal.say(title, "bold")
    _show_algorithms(rankings)
    if arguments.variants:
        _show_variants(rankings)
    terminal.say()
    if len(sizes) == 1 or topology.size == 1:
        terminal.say(rankings[0][0].explain())
    else:
        _show_reasons(rankings)
    if arguments.plot:
        curves = {name: [_best(ranked, name) for ranked in rankings] for name in ALGORITHMS}
        curves["chosen"] = [ranked[0].seconds for ranked in rankings]
        bus_factor = WORKLOADS[operation].bus_factor(topology.size)
        pictures.draw_sweep(arguments.plot, title, sizes, curves, bus_factor, highlight="chosen")
        terminal.say(f"Saved {arguments.plot}.")
    return 0


def _default_topology(arguments: Namespace) -> Topology:
    if launchers.detect():
        with cc.init() as comm:
            return comm.topology
    terminal.say("No topology was given, so this one is made up. `collectives plan --help` says how.\n")
    return sources.made_up(arguments)


def _require_memory(topology: Topology) -> None:
    """Refuse at once what would run out of memory later. Within its host, each rank talks to every lane."""
    needed = topology.size * min(map(len, topology._members)) * _LEAST_BYTES_PER_MOVE
    free, cap = psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]
    free = free if cap == resource.RLIM_INFINITY else min(free, cap)
    if needed > free:
        raise cc.UsageError(
            f"{link_tables.summary(topology)} take over {units.size(needed)} of memory to plan, and this "
            f"process can have {units.size(free)}. Plan for fewer ranks on each host."
        )


def _best(ranked: list[Plan], algorithm: str) -> float:
    return next((plan.seconds for plan in ranked if plan.algorithm == algorithm), nan)


def _show_algorithms(rankings: list[list[Plan]]) -> None:
    table = terminal.table("size", *ALGORITHMS)
    table.add_column("chosen", overflow="fold")
    for ranked in rankings:
        chosen, priced = ranked[0], {plan.algorithm for plan in ranked}
        cells = [
            terminal.plain(units.time(_best(ranked, name)), "bold green" if name == chosen.algorithm else "")
            if name in priced
            else "not priced"
            for name in ALGORITHMS
        ]
        terminal.add_row(table, units.size(chosen.nbytes), *cells, title_of(chosen))
    terminal.show(table)


def _show_variants(rankings: list[list[Plan]]) -> None:
    for ranked in rankings:
        terminal.say()
        table = terminal.table(f"candidates at {units.size(ranked[0].nbytes)}", "time", left=1)
        for plan in ranked:
            terminal.add_row(table, title_of(plan), units.time(plan.seconds))
        terminal.show(table)


def _show_reasons(rankings: list[list[Plan]]) -> None:
    """One reason for each run of sizes that have the same winner."""
    said = None
    for title, group in groupby(rankings, lambda ranked: title_of(ranked[0])):
        run = list(group)
        first, middle, last = (units.size(run[at][0].nbytes) for at in (0, len(run) // 2, -1))
        reason = verdict(run[len(run) // 2][0], run[len(run) // 2])
        span, at = (first, "") if len(run) == 1 else (f"{first} to {last}", f"At {middle}, it")
        terminal.say(f"{span}: {title}", "bold")
        if reason != said:
            terminal.say((at + reason[2:] if at and reason.startswith("It ") else reason).replace("\n", " "))
        said = reason
