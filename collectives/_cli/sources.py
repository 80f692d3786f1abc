"""The options that name a topology: a file, standard input, or a made-up cluster.

Rank 0 alone reads the file. A launcher gives its standard input to no other rank, and a pipe can be read
only once.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import collectives as cc
from collectives.comm._api.base import UsageError
from collectives.topology import ESTIMATES, Topology, _files

from . import outputs, terminal, units

_MADE_UP = ("hosts", "ranks_per_host", "shape", "bandwidth", "latency")
_STANDARD_INPUT = ("-", "/dev/stdin")  # the second cannot be opened by name if it is a socket
DEFAULT_HOSTS = 4
FILE_HELP = "from `collectives calibrate`, or saved `nvidia-smi topo -m`; - is standard input"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help=FILE_HELP)
    bandwidth, latency = ESTIMATES["network"]
    add = parser.add_argument_group("a made-up cluster, in place of FILE").add_argument
    add("--hosts", type=units.parse_count(1), metavar="N", help=f"default: {DEFAULT_HOSTS}")
    add("--ranks-per-host", type=units.parse_count(1), metavar="N", help="default: 1")
    add("--shape", choices=("switch", "ring", "tree"), help="how the hosts are linked (default: switch)")
    add(
        "--bandwidth",
        type=units.parse_rate,
        metavar="RATE",
        help=f"between hosts, as 100Gbit or 3GB/s (default: {units.rate(bandwidth)})",
    )
    add(
        "--latency",
        type=units.parse_time,
        metavar="TIME",
        help=f"between hosts, as 5us or 0.2ms (default: {units.time(latency)})",
    )


def chosen(arguments: Namespace, default: Callable[[], Topology]) -> Topology | None:
    """The topology on rank 0, and None on the others. If none is named, every rank calls `default`."""
    options = [f"--{name.replace('_', '-')}" for name in _MADE_UP if getattr(arguments, name) is not None]
    if arguments.file is None:
        topology = made_up(arguments) if options else default()
        return topology if terminal.speaks() else None
    if options:
        raise UsageError(f"give either a file or a made-up cluster, not {arguments.file} and {options[0]}.")
    return _files.parse(*_read(arguments.file), Topology) if terminal.speaks() else None


def for_all_ranks(path: str, backend: str) -> Topology:
    """Collective: the topology in rank 0's file."""
    with cc.init(backend) as comm:
        content = outputs.on_first_rank(comm, lambda: _read(path))
    return _files.parse(*content, Topology)


def _read(path: str) -> tuple[bytes, str]:
    """The bytes, and what messages call them."""
    if path not in _STANDARD_INPUT:
        return _files.read(path), path
    if sys.stdin is None:
        raise UsageError("cannot read the topology: standard input is closed.")
    return _files.read("standard input", sys.stdin.buffer), "standard input"


def made_up(arguments: Namespace) -> Topology:
    hosts, figures = arguments.hosts or DEFAULT_HOSTS, (arguments.bandwidth, arguments.latency)
    cluster = Topology.cluster(hosts, arguments.ranks_per_host or 1, *figures)
    if arguments.shape in (None, "switch"):
        return cluster
    network = (Topology.ring if arguments.shape == "ring" else Topology.tree)(hosts, *figures)
    return Topology(cluster.places, cluster._within, network._between)
