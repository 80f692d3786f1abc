"""A plan in words."""

from ._plan import Plan, candidates
from ._units import count, rate, size, time

_SHOWN = 8


def explain(plan: Plan) -> str:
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
