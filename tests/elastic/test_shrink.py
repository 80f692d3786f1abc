"""comm.shrink() on real processes."""

import pytest
from support import elastic, jobs

import collectives as cc
import collectives.testing

SHRINK = """
    def shrunk(comm):
        while True:
            try:
                return comm, cc.all_gather_object(comm, RANK)
            except cc.PeerLostError as error:
                say("lost", ranks=error.lost_ranks)
                comm = comm.shrink()
"""


def members(ran):
    return {each["launched_as"]: each["members"] for each in ran.all("members")}


@pytest.mark.parametrize(
    ("victims", "hosts"),
    [
        ([0], 1),
        pytest.param([1, 2, 3], 1, marks=pytest.mark.slow),
        pytest.param([0, 3], 2, marks=pytest.mark.slow),
    ],
)
def test_survivors_keep_their_order(run_without_launcher, victims, hosts):
    source = f"""
    comm = cc.init()
    cc.barrier(comm)
    if RANK in {victims}:
        send()
    comm, members = shrunk(comm)
    assert comm.backend == "tcp" and members[comm.rank] == RANK
    x = np.arange(100_000.0)
    assert (cc.all_reduce(comm, x + RANK) == comm.size * x + sum(members)).all()
    assert cc.send_recv(comm, x + RANK, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)[0] == (
        members[comm.rank - 1]
    )
    assert cc.all_reduce(comm.split(0), 1) == comm.size
    say("members", members=members)
    """
    ran = run_without_launcher(4, SHRINK + source, hosts)
    survivors = sorted(set(range(4)) - set(victims))
    assert members(ran) == dict.fromkeys(survivors, survivors), ran.stderr
    assert all(each["ranks"] for each in ran.all("lost")) and ran.stderr == ""


@pytest.mark.slow
def test_it_shrinks_down_to_one_and_leaves_nothing_behind(run):
    source = """
    import gc, threading
    comm = cc.init()
    for victim in range(7):
        if RANK == victim:
            send()
        comm, members = shrunk(comm)
        while victim in members:
            comm, members = shrunk(comm)
        shrunk(comm)
    del comm
    cc.init("noop"), gc.collect(), time.sleep(0.3)
    from collectives.comm._backends.tcp.job import JOBS
    from collectives.comm._runtime.progress import PROGRESS
    PROGRESS.poll()
    say("members", members=members, jobs=len(JOBS), endpoints=len(PROGRESS.endpoints))
    """
    ran = run(8, SHRINK + source)
    assert ran.status == 0, ran.stderr
    assert [(each["members"], each["jobs"], each["endpoints"]) for each in ran.all("members")] == [
        ([7], 1, 0)
    ]


@pytest.mark.slow
def test_a_part_shrinks_by_itself_and_ends_the_waits_for_a_survivor(run):
    source = """
    world = cc.init()
    comm = world.split(RANK < 3, -RANK)
    cc.barrier(world)
    if RANK == 1:
        send()
    if RANK < 3:
        try:
            cc.recv(comm, 0 if RANK == 0 else 1)  # rank 0 waits for rank 2, which is alive
        except cc.PeerLostError:
            comm = comm.shrink()
    say("members", members=cc.all_gather_object(comm, RANK))
    """
    assert members(run(5, source)) == {0: [2, 0], 2: [2, 0], 3: [4, 3], 4: [4, 3]}


@pytest.mark.slow
@pytest.mark.parametrize("leaving", ["sys.exit()", "comm.close(), time.sleep(1), sys.exit()"])
def test_a_rank_that_has_left_does_not_count(run_without_launcher, leaving):
    source = f"""
    comm = cc.init()
    if RANK == 0:
        {leaving}
    say("members", members=shrunk(comm)[1])
    """
    assert members(run_without_launcher(2, SHRINK + source, hosts=2)) == {1: [1]}


@pytest.mark.slow
def test_a_closed_connection_alone_is_no_death(run_without_launcher):
    source = """
    comm = cc.init()
    cc.barrier(comm)
    send() if RANK == 0 else shrunk(comm)
    """
    ran = run_without_launcher(2, SHRINK + source, hosts=2)
    assert "shrink: rank 1 cannot go on: rank 0 was killed or cut off" in ran.stderr
    assert "only 1 of 2 ranks" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("then", ["send()", "comm.close(), old.close(), time.sleep(1)", "pass"])
def test_a_rank_that_wakes_up_does_not_go_on_even_if_the_others_have_gone(run_without_launcher, then):
    source = f"""
    old = cc.init(heartbeat_timeout=1)
    pids = cc.all_gather_object(old, os.getpid())
    if RANK == 3:
        send(signal.SIGSTOP)
        old.shrink()
    comm, members = shrunk(old)
    say("members", members=members)
    cc.barrier(comm)
    if RANK == 0:
        os.system(f"(sleep 0.5; kill -CONT {{pids[3]}}) &")
    {then}
    """
    ran = run_without_launcher(4, SHRINK + source)
    assert members(ran) == {0: [0, 1, 2], 1: [0, 1, 2], 2: [0, 1, 2]}, ran.stderr
    assert "shrink: rank 3 cannot go on" in ran.stderr


@pytest.mark.slow
def test_an_uncaught_exception_is_no_loss(run_without_launcher):
    source = """
    comm = cc.init()
    cc.barrier(comm)
    assert RANK, "a bug"
    say("members", members=shrunk(comm)[1])
    """
    ran = run_without_launcher(3, SHRINK + source)
    assert members(ran) == {} and "a bug" in ran.stderr and "rank 0 has ended the job" in ran.stderr


@pytest.mark.slow
def test_it_names_a_survivor_that_does_not_call_it(run_without_launcher):
    source = """
    comm = cc.init(timeout=1)
    try:
        time.sleep(3) if RANK else comm.shrink()
    except cc.CollectiveTimeoutError as error:
        say("late", ranks=error.missing_ranks)
    """
    assert [each["ranks"] for each in run_without_launcher(2, source).all("late")] == [[1]]


@pytest.mark.parametrize("env", [jobs.TCP, {}], ids=["TCP", "MPI"])
def test_with_nobody_lost_it_has_all_ranks(tmp_path, env):
    source = """
    old = cc.init()
    for new in (old.shrink(), old.shrink(), old):
        assert (type(new), new.rank, cc.all_reduce(new, 1)) == (type(old), old.rank, 2)
    """
    jobs.run(2, elastic.write_script(tmp_path, source), env=env)


def test_other_back_ends_say_why_a_failed_communicator_cannot_shrink():
    def main(comm):
        if comm.rank == 0:
            with pytest.raises(cc.PeerLostError):
                cc.barrier(comm)
            with pytest.raises(cc.UsageError, match="only if its ranks have met over TCP"):
                comm.shrink()

    cc.testing.run(2, main)
    with cc.init("noop") as comm:
        assert comm.shrink().size == 1
    with pytest.raises(cc.UsageError, match="shrink: the communicator is closed"):
        comm.shrink()
