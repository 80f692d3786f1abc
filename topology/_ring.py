"""The ring planner: each member talks to one neighbour, and every link is busy all the time."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from ._graph import Graph, Task, relay, send_down
from ._patterns import Pattern, Ring, Stage, reducing

# Relaying plans a route for every pair of members.
RELAY_UP_TO = 32


def scatter_and_gather(task: Task, spread: Callable[[Graph], Pattern]) -> list[Stage]:
    """An all-gather pattern, its mirror image for reduce-scatter, or both for all-reduce."""
    stages = [] if task.operation == "all_gather" else [reducing(spread(task.graph.mirror))]
    return stages if task.operation == "reduce_scatter" else [*stages, Stage(spread(task.graph))]


def variants(task: Task) -> Iterator[tuple[str, list[Stage]]]:
    """Where the links hold no ring, data goes as far as it can one way, and branches at dead ends."""
    graph = task.graph
    if task.operation == "broadcast":
        if graph.ring:
            at = graph.ring.index(task.root)
            hops = pairwise(graph.ring[at:] + graph.ring[:at])
            chain = [(level, *hop) for level, hop in enumerate(hops)]
            yield "chain", [Stage(send_down(chain, task.whole, pipelined=True))]
        if not graph.even:
            yield "branching chain", [Stage(send_down(graph.depth_first(task.root), task.whole, True))]
        return
    if graph.ring:
        yield "ring", scatter_and_gather(task, lambda links: Ring(links.ring or (), task.shares))
    elif graph.size <= RELAY_UP_TO or task.insist:
        yield "relayed ring", scatter_and_gather(task, lambda links: relay(links.depth_first, task.shares))
