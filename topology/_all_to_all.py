"""The all-to-all planner: data goes straight to where it is needed, in the fewest steps."""

from collections.abc import Iterator

from ._graph import Task, relay, send_down
from ._patterns import Direct, Listed, Move, Stage
from ._ring import RELAY_UP_TO, scatter_and_gather

_DIRECT_UP_TO = 1024  # pricing a direct exchange looks at every pair of members
_ONE_SHOT_UP_TO = 64


def variants(task: Task) -> Iterator[tuple[str, list[Stage]]]:
    """Where a pair's own link is missing or slow, its data may take a shortest route over fast links."""
    graph, root = task.graph, task.root
    direct = graph.complete and (graph.size <= _DIRECT_UP_TO or task.insist)
    if task.operation == "broadcast":
        others = [member for member in range(graph.size) if member != root]
        yield "direct", [Stage(send_down([(0, root, member) for member in others], task.whole))]
        if direct and graph.size > 2:
            deal = Listed([Move(0, root, member, task.shares[member]) for member in others])
            yield "scatter and exchange", [Stage(deal), Stage(Direct(task.shares, informed=root))]
        if not graph.even:
            yield "relayed", [Stage(send_down(graph.breadth_first(root), task.whole, pipelined=True))]
        return
    if direct:
        yield "direct", scatter_and_gather(task, lambda _: Direct(task.shares))
        if task.operation == "all_reduce" and graph.size <= _ONE_SHOT_UP_TO:
            yield "one shot", [Stage(Direct([task.whole] * graph.size), reduce=True)]
    if not graph.even and (graph.size <= RELAY_UP_TO or (task.insist and not direct)):
        yield "relayed", scatter_and_gather(task, lambda links: relay(links.breadth_first, task.shares))
