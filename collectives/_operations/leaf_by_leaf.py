"""Runs a collective on each leaf of a container, after one agreement round for all of them."""

import marshal
from collections.abc import Callable
from typing import Any

from collectives._arrays import is_tensor, wrap
from collectives.comm._api.base import UsageError
from collectives.comm._api.group import Signature, WorkItem

from . import scalars
from .containers import is_constant, leaves_of, matching_leaves, tensors_among, with_leaves
from .placement import DEVICE

#: Given a tensor or a number, and its `out` or None.
PrepareLeaf = Callable[[Any, Any], WorkItem]
#: Where each leaf's result is a pair: makes the call's second result from the leaves', by their paths.
JoinSeconds = Callable[[dict[str, Any]], Any]


def leaf_by_leaf(
    prepare: PrepareLeaf,
    x: Any,
    out: Any,
    options: Signature,
    *,
    gets_result: bool = True,
    join_seconds: JoinSeconds | None = None,
) -> WorkItem:
    """The work item for a tensor, a number or a container. A rank that gets no result ignores its `out`."""
    out = out if gets_result else None
    if is_tensor(x) or scalars.is_scalar(x):
        item = prepare(x, out)
        item.signature |= options
        return item

    leaves = leaves_of(x)
    outs = {} if out is None else matching_leaves(out, leaves)
    targets = tensors_among(outs)
    for path, target in targets.items():
        target.check_writable(f"{'x' if out is x else 'out'}{path}")
    # Results wait in stand-ins until all leaves have been read, since a target may be another leaf's source.
    outs |= {path: target.new(target.shape).source for path, target in targets.items()}
    items, signature = _prepare_each(prepare, leaves, outs)

    def run(piggybacks: list[bytes]) -> Any:
        columns = zip(*map(marshal.loads, piggybacks), strict=True)
        results = {
            path: item.run_once(list(each)) for (path, item), each in zip(items.items(), columns, strict=True)
        }
        if not gets_result:
            return (None, None) if join_seconds else None
        seconds = {path: pair[1] for path, pair in results.items()} if join_seconds else {}
        results |= {path: results[path][0] for path in seconds}
        for path, target in targets.items():
            if results.get(path) is not None:  # an exclusive scan may have none for rank 0
                target.commit(wrap(results[path]).read(items[path].piggyback.startswith(DEVICE)))
            results[path] = target.source
        result = with_leaves(x, results) if out is None else with_leaves(out, leaves | results, in_place=True)
        return (result, join_seconds(seconds)) if join_seconds else result

    piggyback = marshal.dumps([item.piggyback for item in items.values()])
    return WorkItem(signature | options, run, piggyback, sum(item.nbytes for item in items.values()))


def _prepare_each(
    prepare: PrepareLeaf, leaves: dict[str, Any], outs: dict[str, Any]
) -> tuple[dict[str, WorkItem], Signature]:
    items, signature = {}, Signature()
    for path, leaf in leaves.items():
        if is_constant(leaf):
            signature[f"x{path}"] = scalars.spelling(leaf)
            continue
        out = outs.get(path)
        try:
            items[path] = item = prepare(leaf, out if is_tensor(out) else None)
        except UsageError as error:
            raise UsageError(f"in x{path}: {error}") from None
        for subject, value in item.signature.items():
            signature[f"x{path}" if subject == "x" else f"{subject} of x{path}"] = value
    return items, signature
