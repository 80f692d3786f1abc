"""One rank runs out of something while a communicator is being made, and catches the error.

The other rank must hear of it at once, so nothing here has a deadline unless that is the point.
"""

import pytest
from scenes import scene

ATTEMPT = """
    import contextlib, resource, warnings
    from unittest import mock
    comm, kept = cc.init(timeout=None), []
    def attempt(label, make, shortage):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                with shortage() if RANK == 1 else contextlib.nullcontext():
                    new = make()
                result = f"sum {cc.all_reduce(new, RANK + 1)}"
            except Exception as error:
                kept.append(error)  # and with it the unfinished communicator, which so sends no notice
                result = f"{type(error).__name__}: {error}"
        say(RANK, label, result, *(warning.message for warning in caught))
        cc.barrier(comm)
    @contextlib.contextmanager
    def limit(kind, value):
        usual = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, usual[1]))
        try:
            yield
        finally:
            resource.setrlimit(kind, usual)
    def no_descriptors():
        return limit(resource.RLIMIT_NOFILE, 0)
    def init(**options):
        return cc.init(timeout=None, **options)
    def split():
        return parent.split(0)
"""


def said(ran, rank, label):
    ran.ended_well()
    (line,) = (line for line in ran.stdout.splitlines() if line.startswith(f"{rank} {label} "))
    return line


@scene(
    ATTEMPT
    + """
    attempt("init", init, no_descriptors)
    attempt("direct", lambda: cc.MPICommunicator(timeout=None), no_descriptors)
    attempt("split", lambda: comm.split(0), no_descriptors)
    attempt("file size", lambda: comm.split(0, key=-RANK), lambda: limit(resource.RLIMIT_FSIZE, 1))
    attempt("afterwards", init, contextlib.nullcontext)
    """
)
def test_a_rank_without_descriptors_is_named(ran):
    for label in ("init", "direct"):
        assert "PeerLostError: init: rank 1 could not start: OSError: [Errno 24]" in said(ran, 0, label)
        assert "OSError: [Errno 24]" in said(ran, 1, label)
    assert "sum 3 collectives: without shared memory" in said(ran, 0, "split")
    assert "on rank 1, [Errno 24]" in said(ran, 0, "split")
    assert "sum 3 collectives: without shared memory" in said(ran, 1, "file size")
    ran.said("0 afterwards sum 3", "1 afterwards sum 3")


STAGES = {
    "comm._group.group.ControlPlane": ("init", "split"),
    "comm._system.rank_info.cores_per_rank": ("init",),
    "comm._engines.shared_memory.cache_bytes": ("init", "split"),
    "comm._core.Mapping": ("init", "split"),
    "comm._core.Segment": ("init", "split"),
    "comm._base.counters.Counters.descend_from": ("init", "split"),
    "comm._backends.nccl.startup.examine": ("init",),
    "_init.cap_compute_threads": ("init",),
    "_binding._seat": ("bind",),
    "_binding._pin_threads": ("bind",),
}
CASES = [(stage, call) for stage, calls in STAGES.items() for call in calls]


@pytest.mark.parametrize(("stage", "call"), CASES)
@scene(
    ATTEMPT
    + f"""
    for stage, call in {CASES!r}:
        parent = init()
        make = dict(init=init, split=split, bind=lambda: init(bind=True))[call]
        failing = lambda: mock.patch("collectives." + stage, side_effect=MemoryError("no room"))
        attempt(stage + " " + call, make, failing)
    """
)
def test_a_rank_that_fails_at_any_stage_is_named_with_the_cause(ran, stage, call):
    assert said(ran, 1, f"{stage} {call}").endswith("MemoryError: no room")
    heard = said(ran, 0, f"{stage} {call}")
    assert all(words in heard for words in ("PeerLostError", "rank 1 ", "MemoryError: no room")), heard


@scene(
    """
    comm = cc.init(timeout=None)
    VARIANT
    while RANK == 1 and not os.path.exists("gave-up-0"):
        time.sleep(0.1)
    try:
        cc.init(timeout=2)
    except cc.DistributedError as error:
        say(RANK, getattr(error, "missing_ranks", None), str(error).partition(" within")[0])
        open(f"gave-up-{RANK}", "w").close()
    """,
    variants={"first still open": "pass", "first closed": "comm.close()"},
)
def test_a_rank_that_never_reaches_a_later_init_is_named_and_does_not_hang_there(ran):
    ran.ended_well("0 [1] init: rank 1 did not call it")
    assert any(line.startswith("1 ") for line in ran.stdout.splitlines()), repr(ran)


@scene(
    """
    vars(os).pop("memfd_create", None)  # as in conda's Python
    comm = cc.init()
    x = cc.shared_zeros(comm, 4, np.float32)
    x += RANK + 1
    say(cc.all_reduce(comm, x), *(path for path, calls in comm.stats()["paths"].items() if calls))
    """
)
def test_shared_memory_needs_no_memfd_create_from_python(ran):
    ran.ended_well("[3. 3. 3. 3.] shared_memory")
    assert ran.stderr == ""
