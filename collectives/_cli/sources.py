"""The options that name a topology: a file, or a made-up cluster."""

from argparse import ArgumentParser, Namespace

from collectives.comm._errors import UsageError
from collectives.topology import ESTIMATES, Topology

from . import units

_MADE_UP = ("hosts", "ranks_per_host", "shape", "bandwidth", "latency")
DEFAULT_HOSTS = 4


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help="from `collectives calibrate`, or saved `nvidia-smi topo -m`"
    )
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


def given(arguments: Namespace) -> Topology | None:
    """None if the arguments name no topology."""
    options = [f"--{name.replace('_', '-')}" for name in _MADE_UP if getattr(arguments, name) is not None]
    if arguments.file is None:
        return made_up(arguments) if options else None
    if options:
        raise UsageError(f"give either a file or a made-up cluster, not {arguments.file} and {options[0]}.")
    return Topology.load(arguments.file)


def made_up(arguments: Namespace) -> Topology:
    hosts, figures = arguments.hosts or DEFAULT_HOSTS, (arguments.bandwidth, arguments.latency)
    cluster = Topology.cluster(hosts, arguments.ranks_per_host or 1, *figures)
    if arguments.shape in (None, "switch"):
        return cluster
    network = (Topology.ring if arguments.shape == "ring" else Topology.tree)(hosts, *figures)
    return Topology(cluster.places, cluster._within, network._between)
