"""Measure the bandwidth and latency of a job's links, and save them as a topology.

Start it as you start the job itself, with the same ranks on the same hosts,
while the network is quiet. Then pass the file to cc.init(topology=...).
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations_with_replacement, zip_longest
from statistics import median

import numpy as np

import collectives as cc
from collectives.comm._api.backends import facts
from collectives.comm._api.group import Backend
from collectives.topology import Topology

from . import link_tables, link_timing, noise, outputs, terminal, units

SUMMARY = "measure the links between ranks, and save them for the planners"
EXAMPLES = """
  mpirun -n 8 -hosts a:4,b:4 collectives calibrate -o cluster.json
  torchrun --nproc-per-node 4 -m collectives calibrate -o host.json
  collectives plan cluster.json"""

Pair = tuple[int, int]
Figures = dict[Pair, tuple[float, float]]  # bandwidth and latency, by (source, destination) rank


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file that rank 0 writes")


def run(arguments: Namespace) -> int:
    path = arguments.output
    with cc.init() as comm:
        outputs.on_first_rank(comm, lambda: outputs.require_writable(path))
        topology, readings = measure(comm)
        network = facts.network_of(comm)
        outputs.on_first_rank(comm, lambda: topology.save(path))
    link_tables.show(topology)
    if comm.size == 1:
        terminal.say("One rank has no links to measure. Start this command as you start your job.", "yellow")
    if network and any(place.device != "cpu" for place in topology.places):
        over = network.upper()
        terminal.say(
            f"Links between one host's GPUs keep their estimates; the network was timed over {over}."
        )
    terminal.say(f"Saved {path}. Use it with cc.init(topology={path!r}).")
    if warning := noise.warning(readings, topology.places):
        terminal.say(warning, "yellow")
    return 0


def measure(comm: Backend) -> tuple[Topology, list[noise.Reading]]:
    """Collective: the detected topology with measured links, and every rank's readings of the noise."""
    detected = comm.topology
    leaders = [ranks[0] for ranks in detected._members]
    between = [[(leaders[a], leaders[b]) for a, b in pairs] for pairs in tournament(len(leaders))]
    local = (local_rounds(detected, ranks) for ranks in detected._members if _on_cpus(detected, ranks))
    within = [[pair for pairs in each for pair in pairs] for each in zip_longest(*local, fillvalue=())]
    mine: Figures = {}
    readings: list[noise.Reading] = []
    with ExitStack() as stack:
        network = facts.network_of(comm)
        on_cpus = stack.enter_context(cc.init(network)) if network and comm.backend == "nccl" else comm
        step = stack.enter_context(terminal.progress(len(between) + len(within)))
        for rounds, remote in ((between, True), (within, False)):
            for pairs in rounds:
                step(f"timing {units.count(len(pairs), 'link')} {'between' if remote else 'within'} hosts")
                mine |= _time_round(on_cpus, pairs, remote, readings)
    figures = {pair: found for each in cc.all_gather_object(comm, mine) for pair, found in each.items()}
    readings = [reading for each in cc.all_gather_object(comm, readings) for reading in each]
    return _assemble(detected, figures), readings


def tournament(size: int) -> Iterator[list[Pair]]:
    """Every pair once, in as few rounds as can be, with no member twice in a round."""
    turning = size - 1 + size % 2  # one member stays put; if `size` is odd, it is an empty seat
    for turn in range(turning if size > 1 else 0):
        pairs = [((turn + step) % turning, (turn - step) % turning) for step in range(1, turning // 2 + 1)]
        yield pairs + [(turn, turning)] * (turning < size)


def local_rounds(topology: Topology, ranks: Sequence[int]) -> list[list[Pair]]:
    """A round for each NUMA node, and for each two. All their ranks take part, as they would in a plan."""
    nodes: dict[int | None, list[int]] = {}
    for rank in ranks:
        nodes.setdefault(topology.places[rank].numa, []).append(rank)
    rounds = [
        list(zip(a[::2], a[1::2], strict=False) if a is b else zip(a, b, strict=False))
        for a, b in combinations_with_replacement(nodes.values(), 2)
    ]
    return [pairs for pairs in rounds if pairs]


def _on_cpus(topology: Topology, ranks: Sequence[int]) -> bool:
    return all(topology.places[rank].device == "cpu" for rank in ranks)


def _time_round(comm: Backend, pairs: list[Pair], remote: bool, readings: list[noise.Reading]) -> Figures:
    """The figures of this rank's link, if it has one in the round. Their noise is added to `readings`."""
    number = next((number for number, pair in enumerate(pairs) if comm.rank in pair), None)
    pair = comm.split(number)
    if pair:
        with noise.watch_core(comm.rank, readings):
            latency = link_timing.latency(pair)
    cc.barrier(comm)  # no stream starts while a latency is being timed
    found: Figures = {}
    if pair and number is not None:
        with pair, noise.watch_core(comm.rank, readings):
            rates = link_timing.bandwidths(pair) if remote else (link_timing.bandwidth(pair, (0, 1)),) * 2
        link, rate = (comm.rank, sum(pairs[number]) - comm.rank), rates[pair.rank]
        found[link] = rate.figure, latency.figure
        readings.append(noise.Reading("bandwidth", link, rate.spread))
        readings.append(noise.Reading("latency", link, latency.spread))
    cc.barrier(comm)
    return found


def _assemble(detected: Topology, figures: Figures) -> Topology:
    """Pairs of one host's ranks that join the same NUMA nodes share the median of their figures."""
    places = detected.places

    def kind(a: int, b: int) -> object:
        return places[a][:2], places[b][:2]

    samples: dict[object, list[tuple[float, float]]] = {}
    for pair, found in figures.items():
        samples.setdefault(kind(*pair), []).append(found)
    typical = {
        key: [float(f"{median(column):.3g}") for column in zip(*found, strict=True)]
        for key, found in samples.items()
    }

    def matrices(ranks: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        table = np.array([[typical[kind(a, b)] if a != b else (0, 0) for b in ranks] for a in ranks])
        return table[..., 0], table[..., 1]

    hosts = dict(zip(detected.hosts, detected._members, strict=True))
    bandwidth, latency = matrices([ranks[0] for ranks in hosts.values()])
    within = {host: matrices(ranks) for host, ranks in hosts.items() if _on_cpus(detected, ranks)}
    measured = Topology.from_places(places, bandwidth=bandwidth, latency=latency, within=within)
    tables = [(measured if host in within else detected)._within[at] for at, host in enumerate(hosts)]
    return Topology(places, tables, measured._between)
