"""Plans: every planner's variants, priced for one message size, ranked, and explained in words."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from ._cost import price
from ._errors import UsageError
from ._hierarchy import PLANNERS, Layout, layouts
from ._links import integer
from ._model import Topology
from ._profile import Fabric, Profile
from ._quoting import quote
from ._schedule import Phase, Schedule
from ._units import count, rate, size, time

OPERATIONS = ("all_reduce", "broadcast", "reduce_scatter", "all_gather")
ALGORITHMS = tuple(PLANNERS)

_CACHED_CATALOGUES = 32  # per topology; a broadcast has one for each root
_SHOWN = 8  # candidates that an explanation lists, besides each algorithm's best


class _Recipe(NamedTuple):
    """A feasible variant, for any message size."""

    algorithm: str
    variant: str
    profiles: list[Profile]
    single_fold: bool


class Plan:
    """One way to run one collective, with its predicted time in `seconds`.

    `single_fold` is true when no partial result is ever sent or stored: each element is reduced in one step
    from all ranks' original values, or the operation reduces nothing.
    """

    def __init__(
        self, catalogue: _Catalogue, recipe: _Recipe, nbytes: int, segment_bytes: int | None
    ) -> None:
        self.topology = catalogue.topology
        self.operation = catalogue.operation
        self.root = catalogue.root
        self.nbytes = nbytes
        self.algorithm, self.variant, self._profiles, self.single_fold = recipe
        self._segment_bytes = segment_bytes
        self._prices, self._segments = price(recipe.profiles, self.topology.size, nbytes, segment_bytes)
        call = catalogue.fabric.overheads.call if recipe.profiles else 0.0
        total = call + sum(phase.seconds for phase in self._prices)
        self.seconds = float(f"{total:.12g}")  # so that equal costs tie, and the ring, listed first, wins
        # The shared-memory core's rank-order arithmetic is a promise, so it wins whatever the prediction.
        self._in_core = (
            catalogue.one_cpu_host and self.algorithm == "all_to_all" and self.variant != "relayed"
        )

    @cached_property
    def schedule(self) -> Schedule:
        phases = [(profile.phase, p.pace) for profile, p in zip(self._profiles, self._prices, strict=True)]
        return Schedule(self.topology.size, self._segments, phases)

    @cached_property
    def links(self) -> frozenset[tuple[int, int]]:
        """The (source, destination) pairs of ranks that carry data."""
        return self.schedule.links()

    def explain(self) -> str:
        """What the plan does, where its time goes, and how the alternatives compare."""
        return _explain(self)

    def __repr__(self) -> str:
        what = f"{self.operation} of {self.nbytes} bytes by {self.algorithm} ({self.variant})"
        return f"<Plan: {what}, {self.seconds:.3g} s>"


class _Catalogue:
    """The recipes for one operation on one topology, each planner's built on first use."""

    def __init__(self, topology: Topology, operation: str, root: int) -> None:
        self.topology, self.operation, self.root = topology, operation, root
        if "fabric" not in topology._cache:
            topology._cache["fabric"] = Fabric(topology)
        self.fabric: Fabric = topology._cache["fabric"]
        self.one_cpu_host = len(topology.hosts) == 1 and all(p.device == "cpu" for p in topology.places)
        self._layouts = layouts(topology, operation, root)
        self._local: dict[int, Profile | None] = {  # the phases that all of a layout's variants share
            id(phase): self.fabric.profile(phase)
            for layout in self._layouts
            for phase in (*layout.before, *layout.after)
            if phase.levels
        }
        self._recipes: dict[tuple[str, bool], list[_Recipe]] = {}

    def recipes(self, algorithm: str, insist: bool) -> list[_Recipe]:
        """With `insist`, variants that are slow to plan are tried if there are no others."""
        if (algorithm, insist) not in self._recipes:
            found = [] if not insist else self.recipes(algorithm, False)
            self._recipes[algorithm, insist] = found or [
                recipe for layout in self._layouts for recipe in self._feasible(layout, algorithm, insist)
            ]
        return self._recipes[algorithm, insist]

    def _feasible(self, layout: Layout, algorithm: str, insist: bool) -> list[_Recipe]:
        if self.topology.size == 1:
            return [_Recipe(algorithm, "alone", [], True)]
        found = []
        for variant, phases in layout.recipes(algorithm, insist):
            profiles = [self._local.get(id(phase)) or self.fabric.profile(phase) for phase in phases]
            if all(profiles):
                found.append(_Recipe(algorithm, variant, [*filter(None, profiles)], _folds_once(phases)))
        return found


def _folds_once(phases: list[Phase]) -> bool:
    return sum(phase.levels for phase in phases if phase.reduce) <= 1


def _ranked(
    topology: Topology,
    operation: str,
    nbytes: int,
    algorithm: str | None,
    root: int,
    segment_bytes: int | None,
) -> list[Plan]:
    if not isinstance(topology, Topology):
        raise UsageError(f"topology must be a Topology, not {quote(topology)}. Topology.load reads a file.")
    if operation not in OPERATIONS:
        raise UsageError(f"operation must be one of {', '.join(OPERATIONS)}, not {quote(operation)}.")
    if algorithm is not None and algorithm not in ALGORITHMS:
        raise UsageError(f"algorithm must be None or one of {', '.join(ALGORITHMS)}, not {quote(algorithm)}.")
    nbytes = integer(nbytes, "nbytes", 0, 1 << 62)
    root = integer(root, "root", 0, topology.size - 1)
    if segment_bytes is not None:
        segment_bytes = integer(segment_bytes, "segment_bytes", 1, 1 << 62)

    catalogues: dict[tuple[str, int], _Catalogue] = topology._cache.setdefault("catalogues", {})
    key = (operation, root if operation == "broadcast" else 0)
    catalogue = catalogues.get(key)
    if catalogue is None:
        if len(catalogues) >= _CACHED_CATALOGUES:
            catalogues.clear()
        catalogue = catalogues[key] = _Catalogue(topology, *key)
    required = algorithm or ("all_to_all" if catalogue.one_cpu_host else None)
    plans = [
        Plan(catalogue, recipe, nbytes, segment_bytes)
        for name in ((algorithm,) if algorithm else ALGORITHMS)
        for recipe in catalogue.recipes(name, insist=name == required)
    ]
    return sorted(plans, key=lambda plan: (not plan._in_core, plan.seconds, not plan.single_fold))


def candidates(
    topology: Topology, operation: str, nbytes: int, *, root: int = 0, segment_bytes: int | None = None
) -> list[Plan]:
    """The feasible variants of all three algorithms: the one that `plan` chooses, then the rest by time."""
    chosen, *others = _ranked(topology, operation, nbytes, None, root, segment_bytes)
    return [chosen, *sorted(others, key=lambda plan: plan.seconds)]


def plan(
    topology: Topology,
    operation: str,
    nbytes: int,
    algorithm: str | None = None,
    *,
    root: int = 0,
    segment_bytes: int | None = None,
) -> Plan:
    """The best plan, or the best variant of `algorithm`. The same arguments give the same plan anywhere.

    `nbytes` is the full vector: all-gather's output, reduce-scatter's input. `segment_bytes` sets the
    largest message, in place of the size that the cost model would choose.
    """
    return _ranked(topology, operation, nbytes, algorithm, root, segment_bytes)[0]


def _explain(plan: Plan) -> str:
    topology = plan.topology
    root = f" from rank {plan.root}" if plan.operation == "broadcast" else ""
    where = f"{count(topology.size, 'rank')} on {count(len(topology.hosts), 'host')}"
    lines = [
        f"{plan.operation} of {size(plan.nbytes)}{root}, {where}: {title_of(plan)}, "
        f"predicted {time(plan.seconds)}."
    ]
    if topology.size == 1:
        return f"{lines[0]}\nOne rank has nothing to send."
    for profile, (seconds, start_up, pace) in zip(plan._profiles, plan._prices, strict=True):
        steps = (profile.levels - 1) * pace.lag + pace.slices
        action = "reduce" if profile.phase.reduce else "copy"
        reach = "across hosts" if profile.remote else "within hosts"
        lines.append(
            f"  {action} {reach}: {count(steps, 'step')}, "
            f"{time(start_up)} starting them and {time(seconds - start_up)} moving data"
        )
    bandwidth, source, target = min(profile.slowest for profile in plan._profiles)
    kind = topology.kind(source, target)
    lines.append(f"Slowest link used: rank {source} to rank {target} ({kind}, {rate(bandwidth)}).")

    ranked = candidates(
        topology, plan.operation, plan.nbytes, root=plan.root, segment_bytes=plan._segment_bytes
    )
    lines += [verdict(plan, ranked), "Candidates:"]
    best = {other.algorithm: other for other in reversed(ranked)}
    shown = [other for index, other in enumerate(ranked) if index < _SHOWN or other in best.values()]
    for other in shown:
        lines.append(
            f"{'*' if title_of(other) == title_of(plan) else ' '} {time(other.seconds):>9}  {title_of(other)}"
        )
    if len(ranked) > len(shown):
        lines.append(f"  and {len(ranked) - len(shown)} slower")
    return "\n".join(lines)


def verdict(plan: Plan, ranked: list[Plan]) -> str:
    """Why this plan stands where it does among its candidates."""
    if title_of(ranked[0]) != title_of(plan):
        return f"The algorithm was forced; the planner would choose {title_of(ranked[0])}."
    if plan._in_core:
        return (
            "CPU ranks on one host always use all_to_all: the shared-memory core runs it, and combines in "
            "rank order.\nThe times here are those of a schedule run over messages, not of the core."
        )
    rival = next((other for other in ranked if other.algorithm != plan.algorithm), None)
    if rival is None:
        return "No other algorithm was priced for these links."
    lead = rival.seconds - plan.seconds
    if lead <= 1e-9 * plan.seconds:
        return f"It ties with {title_of(rival)}."
    start_up = sum(p.start_up for p in rival._prices) - sum(p.start_up for p in plan._prices)
    reason = "starting steps and messages" if start_up > lead / 2 else "moving data over its busiest links"
    return f"It beats {title_of(rival)} by {time(lead)}, mainly because it spends less time {reason}."


def title_of(plan: Plan) -> str:
    return plan.algorithm if plan.variant == plan.algorithm else f"{plan.algorithm} ({plan.variant})"
