"""The tree planner: a number of steps that grows with the logarithm of the number of members."""

from collections.abc import Callable, Iterator, Sequence

from ._graph import Graph, Task, Tree, send_down
from ._parts import Part, cut, join
from ._patterns import Doubling, Listed, Move, Pattern, Stage, reducing
from ._ring import scatter_and_gather


def variants(task: Task) -> Iterator[tuple[str, list[Stage]]]:
    """Binomial trees are grown over the links that exist, so they fit any topology."""
    graph, whole = task.graph, task.whole
    root = task.root if task.operation == "broadcast" else graph.centre

    def through_root(spread: Callable[[Graph], Pattern]) -> list[Stage]:
        if task.operation == "broadcast":
            return [Stage(spread(graph))]
        if task.operation == "all_gather":
            collect = Stage(_deal(graph.mirror.binomial(root), task.shares), backward=True)
        else:
            collect = reducing(spread(graph.mirror))
        if task.operation == "reduce_scatter":
            return [collect, Stage(_deal(graph.binomial(root), task.shares))]
        return [collect, Stage(spread(graph))]

    yield "binomial", through_root(lambda links: send_down(links.binomial(root), whole))
    if graph.has_slow_links:
        yield "binomial, any link", through_root(lambda links: send_down(links.binomial(root, False), whole))
    if not graph.even:
        yield "pipelined", through_root(lambda links: send_down(_by_depth(links.binomial(root)), whole, True))
    if graph.size > 2 and task.operation in ("all_reduce", "broadcast"):
        double = _double_binary(graph.ring or range(graph.size), root, whole)
        yield "double binary", through_root(lambda _: double)
    if task.operation != "broadcast":
        yield "halving and doubling", scatter_and_gather(task, lambda _: Doubling(task.shares))
    if task.operation == "all_reduce" and task.ascending:
        yield "butterfly", _butterfly(graph.size, whole)


def _by_depth(tree: Tree) -> Tree:
    """The same tree, with a parent serving all its children at one level."""
    depths: dict[int, int] = {}
    for _, parent, child in tree:
        depths[child] = depths.get(parent, 0) + 1
    return [(depths[child] - 1, parent, child) for _, parent, child in tree]


def _deal(tree: Tree, shares: Sequence[Part]) -> Listed:
    """Pass each share from the root down to its owner."""
    below = list(shares)
    for _, parent, child in reversed(tree):
        below[parent] = join((below[parent], below[child]))
    return Listed([Move(level, parent, child, below[child]) for level, parent, child in tree])


def _double_binary(order: Sequence[int], root: int, whole: Part) -> Listed:
    """Two binary trees under the root, carrying half each. A member forwards in at most one of them.

    Nodes are numbered from 1 in order, which makes the odd ones leaves. The second tree is the first,
    with the members moved along by one.
    """
    others = [member for member in order if member != root]
    count, moves = len(others), []
    for shift, half in enumerate(cut(whole, 2)):
        pending = [(0, root, 1 << count.bit_length() - 1)]
        while pending:
            level, parent, node = pending.pop()
            member = others[(node - 1 + shift) % count]
            moves.append(Move(level, parent, member, half))
            left = right = (node & -node) // 2
            while node + right > count:
                right //= 2
            pending += [(level + 1, member, node + offset) for offset in (-left, right) if offset]
    return Listed(moves, pipelined=True)


def _butterfly(count: int, whole: Part) -> list[Stage]:
    """Partners swap and add the whole vector at each level. Members beyond a power of two pair up first.

    Both partners fold the lower ranks' value first, so all end with the same bits.
    """
    levels = count.bit_length() - 1
    spare = count - (1 << levels)
    pairs = Listed([Move(0, 2 * index, 2 * index + 1, whole) for index in range(spare)])
    active = [*range(0, 2 * spare, 2), *range(2 * spare, count)]
    swaps = [
        Move(level, member, active[index ^ 1 << level], whole)
        for level in range(levels)
        for index, member in enumerate(active)
    ]
    return [reducing(pairs), Stage(Listed(swaps), reduce=True), Stage(pairs)]
