"""The rules that turn a report's measurements into sentences."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from collectives.comm._api.base import name_ranks
from collectives.comm._api.group import SWITCHED_OFF
from collectives.comm._api.system import RankInfo, cores_per_rank, is_oversubscribed
from collectives.topology._units import size as format_bytes

from .records import SMALL_BYTES, Facts, Record
from .report import Report, format_rate, format_seconds

K = TypeVar("K", bound=Hashable)

_LATE_SECONDS, _LATE_SHARE = 0.03, 0.15  # the share is of the block
_REPEATS, _REPEAT_SHARE = 50, 0.02  # of the block
_STRIDED_BYTES, _STRIDED_CALLS, _STRIDED_SHARE = 256 << 10, 50, 0.01  # of the time not spent waiting
_PLANNED_CALLS, _SLOWDOWN = 2, 5

_JOIN = "Join the tensors into one, and make one call"
_FUSE = "Pass the tensors as one list or dict, which is fused into few messages"
_FUSING = {
    "all_reduce": f"{_FUSE}; for gradients, use GradientSync",
    "broadcast": _FUSE,
    "broadcast_object": "Fuse the objects into one list",
    "all_gather_object": "Fuse the objects into one list",
}
_PREDICTIONS = {
    "given": "The prediction comes from the topology that you supplied, so either a link is slow or busy, or "
    "that topology is wrong; `collectives calibrate` measures it again",
    "network": "The prediction rests on a default guess at the network, not on a measurement. Measure it "
    "with `collectives calibrate` and pass the file as topology=, so that plans suit the real links",
    "one host": "On one host the prediction only prices the schedule's messages at default estimates. Leave "
    "out algorithm= to use shared memory directly, and look for other load on the host",
}


def advise(report: Report) -> list[str]:
    return [sentence for rule in _RULES for sentence in rule(report)]


def _grouped(report: Report, key: Callable[[Facts], K | None]) -> dict[K, list[Record]]:
    groups: dict[K, list[Record]] = {}
    for record in report.records:
        if found := key(record.facts):
            groups.setdefault(found, []).append(record)
    return groups


def _who(records: list[Record]) -> str:
    return name_ranks(record.rank for record in records)


def _straggler(report: Report) -> Iterator[str]:
    """All ranks start together and meet again at the end. So whichever communicators they use, the one
    with the least time in operations, or at the end, is the one whose own work holds up the others."""
    idle = {
        each.rank: each.total("waiting") + each.total("moving") + report.seconds - (each.end - each.start)
        for each in report.records
    }
    least = min(idle.values())
    gap = max(idle.values()) - least
    late = [each for each in report.records if idle[each.rank] - least <= gap / 4]
    others = [each for each in report.records if idle[each.rank] - least > gap / 4]
    waited = max((each.total("waiting") for each in others), default=0.0)
    own = max(each.total("waiting") for each in late)
    if min(gap, waited - own) >= max(_LATE_SECONDS, _LATE_SHARE * report.seconds):
        subject, it, its = (
            ("are stragglers", "they", "their") if late[1:] else ("is a straggler", "it", "its")
        )
        yield (
            f"{_who(late)} {subject}: other ranks waited up to {format_seconds(waited)} of the block's "
            f"{format_seconds(report.seconds)}, while {it} waited {format_seconds(own)}. Look at {its} work "
            "between operations (loading, logging, larger batches), or move some to the others with shares=."
        )


def _small_calls(report: Report) -> Iterator[str]:
    worst: dict[str, tuple[int, float]] = {}
    for record in report.records:
        sums: dict[str, tuple[int, float]] = {}
        for key, totals in record.totals.items():
            count, seconds = sums.get(key.operation, (0, 0.0))
            sums[key.operation] = count + totals.repeats, seconds + totals.repeat_seconds
        worst |= {call: max(found, worst.get(call, found)) for call, found in sums.items()}
    worst.pop("recv", None)  # the sender chooses the size
    for call, (count, seconds) in sorted(worst.items()):
        if count >= _REPEATS and seconds >= _REPEAT_SHARE * report.seconds:
            yield (
                f"{count:,} small {call} calls (up to {format_bytes(SMALL_BYTES)}) each came straight after "
                f"another, and took {format_seconds(seconds)}. If they do not depend on each other, fuse "
                f"them. {_FUSING.get(call, _JOIN)}."
            )


def _strided(report: Report) -> Iterator[str]:
    found = [
        each
        for each in report.records
        if (each.total("strided_bytes") >= _STRIDED_BYTES or each.total("strided_calls") >= _STRIDED_CALLS)
        and each.total("strided_seconds") >= _STRIDED_SHARE * (each.total("moving") + each.total("copying"))
    ]
    if found:
        worst = max(found, key=lambda each: each.total("strided_seconds"))
        calls = sorted({key.operation for each in found for key, t in each.totals.items() if t.strided_calls})
        yield (
            f"Strided or byte-swapped tensors were copied for {', '.join(calls)} on {_who(found)}: up to "
            f"{format_bytes(worst.total('strided_bytes'))} in "
            f"{format_seconds(worst.total('strided_seconds'))} "
            "per rank. Keep them contiguous, in C order, and they are used where they lie."
        )


def _staging(report: Report) -> Iterator[str]:
    if found := [each for each in report.records if each.total("staging_seconds")]:
        worst = max(found, key=lambda each: each.total("staging_seconds"))
        remedy = (
            "NCCL moves them directly only when every rank's tensors are on comm.device"
            if worst.facts.backend == "nccl"
            else 'Staging stops with init(backend="nccl"), which needs a GPU for each rank, '
            "and the cuda13 or cuda12 extra"
        )
        yield (
            f"GPU tensors were staged through host memory on {_who(found)}: up to "
            f"{format_bytes(worst.total('to_host_bytes'))} to the host and "
            f"{format_bytes(worst.total('to_device_bytes'))} to the device, in "
            f"{format_seconds(worst.total('staging_seconds'))} per rank. {remedy}."
        )


def _fast_path(report: Report) -> Iterator[str]:
    for error, records in _grouped(report, lambda facts: facts.sharing_error).items():
        carrier = {"mpi": "MPI", "tcp": "TCP"}.get(records[0].facts.backend, "MPI or TCP")
        remedy = "Unset that variable" if error.endswith(SWITCHED_OFF) else "Run `collectives doctor`"
        yield (
            f"The shared-memory fast path is off, so ranks on one host exchange data through {carrier}: "
            f"{error}. {remedy}."
        )
    for records in _grouped(report, lambda facts: facts.fast_path_off).values():
        yield (
            f"The fast path is off on {_who(records)}, because COLLECTIVES_FAST_PATH is 0, so small calls "
            "pay for checks in Python. Unset that variable."
        )


def _oversubscribed(report: Report) -> Iterator[str]:
    oversubscribed, threaded = [], []
    for host, records in _grouped(report, lambda facts: facts.host if facts.cores else None).items():
        members = [RankInfo(each.rank, host, cores=each.facts.cores) for each in records]
        shares = [(each, cores_per_rank(members, me)) for each, me in zip(records, members, strict=True)]
        if short := [each for each, share in shares if is_oversubscribed(share)]:
            oversubscribed.append((host, short))
        elif sum(each.facts.compute_threads for each in records) > _count_cores(records):
            threaded.append((host, records))

    def where(hosts: list[tuple[str, list[Record]]]) -> str:
        return hosts[0][0] + (f" (and on {len(hosts) - 1} more hosts)" if len(hosts) > 1 else "")

    if oversubscribed:
        records = oversubscribed[0][1]
        yield (
            f"Cores are oversubscribed on {where(oversubscribed)}: {len(records)} ranks take turns on "
            f"{_count_cores(records)} of them. Start fewer ranks, or have the launcher give them more cores."
        )
    if threaded:
        records = threaded[0][1]
        threads = sum(each.facts.compute_threads for each in records)
        yield (
            f"Cores are oversubscribed on {where(threaded)}: {len(records)} ranks run {threads} compute "
            f"threads on {_count_cores(records)} cores. Set OMP_NUM_THREADS to "
            f"{max(_count_cores(records) // len(records), 1)}, or set no thread count and let init choose."
        )


def _count_cores(records: list[Record]) -> int:
    return len({core for each in records for core in each.facts.cores})


def _far_from_gpu(report: Report) -> Iterator[str]:
    def distance(facts: Facts) -> str | None:
        if not facts.gpu_cores or facts.cores <= facts.gpu_cores:
            return None
        return "partly" if facts.cores & facts.gpu_cores else "wholly"

    for how, records in _grouped(report, distance).items():
        facts = records[0].facts
        node = "NUMA node" if facts.gpu_numa is None else f"NUMA node {facts.gpu_numa}"
        remedy = "Pass bind=True to init"
        if how == "wholly":
            remedy = f"Have the launcher allow cores of that node, then {remedy[0].lower()}{remedy[1:]}"
        same = f" The same holds for {_who(records[1:])}." if records[1:] else ""
        yield (
            f"rank {records[0].rank} {'runs' if how == 'wholly' else 'may run'} far from its GPU: "
            f"{facts.device} is on {node}, and {len(facts.cores - facts.gpu_cores)} of the rank's "
            f"{len(facts.cores)} cores are not, so transfers cross between sockets.{same} {remedy}."
        )


def _bandwidth(report: Report) -> Iterator[str]:
    """Each rank's best call counts, so that a passing disturbance does not. Then the slowest rank's does,
    since others, such as a broadcast's root, may be done early."""
    slow, oversubscribed = [], any(_oversubscribed(report))
    for record in report.records:
        calls: Counter[str] = Counter()
        best: dict[str, tuple[float, float, int, str]] = {}
        for key, totals in record.totals.items():
            if totals.planned_calls and key.path != "fallback":  # that has its own advice
                calls[name := f"{key.operation} ({key.algorithm})"] += totals.planned_calls
                ratio = totals.best_seconds / totals.best_predicted
                found = ratio, totals.best_seconds, totals.best_bytes, key.communicator
                best[name] = min(found, best.get(name, found))
        links = record.facts.links
        if links and not (
            oversubscribed and links == "one host"
        ):  # that is the cause, and has its own advice
            slow += [(*best[name], name, links) for name in best if calls[name] >= _PLANNED_CALLS]
    if slow and max(slow)[0] >= _SLOWDOWN:
        ratio, seconds, nbytes, communicator, name, links = max(slow)
        if links == "network" and communicator.endswith("host"):
            links = "one host"
        yield (
            f"Bandwidth is far below the plan's: at best, {name} moved {format_bytes(nbytes)} at "
            f"{format_rate(nbytes, seconds)} GB/s, where the plan predicts "
            f"{format_rate(nbytes, seconds / ratio)} GB/s. {_PREDICTIONS[links]}."
        )


_RULES = (
    _straggler,
    _oversubscribed,
    _fast_path,
    _staging,
    _bandwidth,
    _small_calls,
    _strided,
    _far_from_gpu,
)
