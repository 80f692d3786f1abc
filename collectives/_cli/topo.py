"""Show where ranks sit, and the bandwidth and latency of the links between them.

Without FILE or a made-up cluster, it shows what cc.init() detects for this job,
then the devices of its hosts and the route that a transfer between two takes.
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import collectives as cc
from collectives.comm._api.base import name_ranks
from collectives.topology import Topology

from . import link_tables, outputs, pictures, sources, terminal, units

if TYPE_CHECKING:
    from collectives.comm._api.system import DeviceInfo

SUMMARY = "show the link matrix, devices and transfer routes"
EXAMPLES = """
  collectives topo
  torchrun --nproc-per-node 4 -m collectives topo
  mpirun -n 4 collectives topo
  collectives topo cluster.json --plot links.png
  nvidia-smi topo -m | collectives topo -
  collectives topo --hosts 8 --shape ring --bandwidth 25Gbit -o ring.json"""

_MOST_HOSTS = 4  # whose devices are listed


def add_arguments(parser: ArgumentParser) -> None:
    sources.add_arguments(parser)
    parser.add_argument(
        "--size", type=units.parse_size, default="64M", help="of the transfers between devices (default: 64M)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="save the topology as JSON")
    parser.add_argument("--plot", metavar="FILE", help=pictures.HELP)


def run(arguments: Namespace) -> int:
    inventory: list[list[DeviceInfo]] = []

    def detect() -> Topology:
        with cc.init() as comm:
            mine = cc.devices() if comm.local_rank == 0 else None
            inventory.extend(filter(None, cc.all_gather_object(comm, mine)))
            return comm.topology

    topology = sources.chosen(arguments, detect)
    if topology is None:
        return 0
    if arguments.output is not None:
        outputs.require_writable(arguments.output)
    if arguments.plot is not None:
        pictures.require_drawable(arguments.plot)
    link_tables.show(topology)
    if inventory:
        if topology.size > 1:
            terminal.say("These are default estimates. `collectives calibrate` measures the links.\n")
        _show_devices(topology, inventory)
        _show_routes(topology.hosts[0], inventory[0], arguments.size)
    if arguments.plot:
        pictures.draw_links(arguments.plot, topology)
        terminal.say(f"Saved {arguments.plot}.")
    if arguments.output:
        topology.save(arguments.output)
        terminal.say(f"Saved {arguments.output}.")
    return 0


def _show_devices(topology: Topology, inventory: "list[list[DeviceInfo]]") -> None:
    for host, devices in zip(topology.hosts[:_MOST_HOSTS], inventory, strict=False):
        terminal.say(f"Devices of {host}", "bold")
        table = terminal.table("device", "name", "memory", "free", "load", "NUMA", "CPUs", left=2)
        for info in devices:
            terminal.add_row(
                table,
                str(info.device),
                info.name,
                *("?" if n is None else units.size(n) for n in (info.total_memory, info.free_memory)),
                "?" if info.utilization is None else f"{info.utilization:.0f}%",
                "?" if info.numa_node is None else str(info.numa_node),
                name_ranks(info.cpu_affinity).partition(" ")[2] or "?",
            )
        terminal.show(table)
        terminal.say()
    if len(inventory) > _MOST_HOSTS:
        terminal.say(f"and {units.count(len(inventory) - _MOST_HOSTS, 'more host')}\n")


def _show_routes(host: str, devices: "list[DeviceInfo]", nbytes: int) -> None:
    from collectives.comm._api.system import route

    terminal.say(f"Routes on {host}, with the estimated time for {units.size(nbytes)}", "bold")
    table = terminal.table("from", "to", "route", "time", left=3)
    for source in devices:
        targets: dict[tuple[str, str], list[str]] = {}
        for target in devices:
            kind, seconds = route(source.device, target.device, nbytes)
            targets.setdefault((kind, units.time(seconds)), []).append(str(target.device))
        for row, (found, names) in enumerate(targets.items()):
            terminal.add_row(table, "" if row else str(source.device), ", ".join(names), *found)
    terminal.show(table)
