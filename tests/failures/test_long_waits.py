"""A wait that lasts gives up the core, and says whom it is for."""

from scenes import EVERYWHERE, scene


@scene(
    """
    import psutil
    comm = cc.init()
    pair = comm.split(0 if comm.rank < 2 else None)
    pids = cc.all_gather_object(comm, os.getpid())
    if comm.rank == 0:
        time.sleep(1.5)
        waiting = pids[1:4] if comm.backend == "tcp" else pids[1:]
        def used():
            return np.array([sum(psutil.Process(pid).cpu_times()[:2]) for pid in waiting])
        before = used()
        time.sleep(2)
        say("shares", *(used() - before) / 2)
        cc.send(comm, np.ones(1), 2)
        cc.recv(comm, 3)
    if pair:
        cc.all_reduce(pair, np.ones(4))
    if comm.rank == 2:
        cc.recv(comm, 0)
    if comm.rank == 3:
        cc.send(comm, np.ones(1 << 20), 0)
    if comm.rank == 4:
        comm.close()
    """,
    6,
    EVERYWHERE,
)
def test_waiting_takes_under_a_tenth_of_a_core(ran):
    """Ranks 1 to 5 wait in a collective, a recv, a send, and over MPI at exit, closed and not."""
    ran.ended_well()
    shares = [float(word) for word in ran.stdout.partition("shares")[2].split()[:5]]
    print(shares)
    assert len(shares) >= 3
    assert max(shares) < 0.1


@scene(
    """
    import warnings
    comm = cc.init(timeout=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if comm.rank == 1:
            time.sleep(3)
        if comm.rank == 2:
            cc.recv(comm, 1, tag=4)
        if comm.rank == 1:
            cc.send(comm, np.ones(1), 2, tag=4)
        total = cc.all_reduce(comm, np.array([comm.rank + 1]))
    for warning in caught:
        say(warning.category.__name__, warning.message)
    say("total", total)
    """,
    3,
    EVERYWHERE,
    env={"COLLECTIVES_WARN_AFTER": "1"},
)
def test_a_long_wait_warns_once_and_goes_on(ran):
    ran.ended_well(
        "RuntimeWarning all_reduce (collective #1): rank 0 has waited 1 s for ranks 1, 2."
        " Rank 2 is waiting in recv from rank 1 (tag 4).",
        "RuntimeWarning recv from rank 1 (tag 4): rank 2 has waited 1 s for rank 1.",
        "total [6]",
    )
    assert ran.stdout.count("rank 0 has waited") == 1
