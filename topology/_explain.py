"""A plan in words."""

from ._plan import Plan, candidates

_SHOWN = 8


def explain(plan: Plan) -> str:
    topology = plan.topology
    root = f" from rank {plan.root}" if plan.operation == "broadcast" else ""
    where = f"{_count(topology.size, 'rank')} on {_count(len(topology.hosts), 'host')}"
    lines = [
        f"{plan.operation} of {_bytes(plan.nbytes)}{root}, {where}: {_title(plan)}, "
        f"predicted {_time(plan.seconds)}."
    ]
    if topology.size == 1:
        return f"{lines[0]}\nOne rank has nothing to send."
    for profile, (seconds, start_up, pace) in zip(plan._profiles, plan._prices, strict=True):
        steps = (profile.levels - 1) * pace.lag + pace.slices
        action = "reduce" if profile.phase.reduce else "copy"
        reach = "across hosts" if profile.remote else "within hosts"
        lines.append(
            f"  {action} {reach}: {_count(steps, 'step')}, "
            f"{_time(start_up)} starting them and {_time(seconds - start_up)} moving data"
        )
    bandwidth, source, target = min(profile.slowest for profile in plan._profiles)
    kind = topology.kind(source, target)
    lines.append(f"Slowest link used: rank {source} to rank {target} ({kind}, {bandwidth / 1e9:.3g} GB/s).")

    ranked = candidates(
        topology, plan.operation, plan.nbytes, root=plan.root, segment_bytes=plan._segment_bytes
    )
    lines += [_verdict(plan, ranked), "Candidates:"]
    best = {other.algorithm: other for other in reversed(ranked)}
    shown = [other for index, other in enumerate(ranked) if index < _SHOWN or other in best.values()]
    for other in shown:
        lines.append(
            f"{'*' if _title(other) == _title(plan) else ' '} {_time(other.seconds):>9}  {_title(other)}"
        )
    if len(ranked) > len(shown):
        lines.append(f"  and {len(ranked) - len(shown)} slower")
    return "\n".join(lines)


def _verdict(plan: Plan, ranked: list[Plan]) -> str:
    if _title(ranked[0]) != _title(plan):
        return f"The algorithm was forced; the planner would choose {_title(ranked[0])}."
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
        return f"It ties with {_title(rival)}."
    start_up = sum(p.start_up for p in rival._prices) - sum(p.start_up for p in plan._prices)
    reason = "starting steps and messages" if start_up > lead / 2 else "moving data over its busiest links"
    return f"It beats {_title(rival)} by {_time(lead)}, mainly because it spends less time {reason}."


def _title(plan: Plan) -> str:
    return plan.algorithm if plan.variant == plan.algorithm else f"{plan.algorithm} ({plan.variant})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _time(seconds: float) -> str:
    scale, unit = (1.0, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def _bytes(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
