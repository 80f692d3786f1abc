"""Real ranks with many messages, little memory, or clocks that run while they do not."""

import pytest
from scenes import scene


@pytest.mark.slow
@scene(
    """
    comm = cc.init()
    between = 32_751  # the payload tags then come round
    if comm.rank == 0:
        handles = [cc.send(comm, np.full(512, 5.0), 1, 5, async_op=True)]
        for number in range(between):
            cc.send(comm, np.full(512, float(number)), 2)
        handles.append(cc.send(comm, np.full(512, 6.0), 1, 6, async_op=True))
        open("sent", "w").close()
        cc.wait_all(handles)
    elif comm.rank == 1:
        while not os.path.exists("sent"):
            time.sleep(0.05)
        say(*(set(cc.recv(comm, 0, tag).tolist()) for tag in (6, 5)))
    else:
        assert all(cc.recv(comm, 0)[-1] == number for number in range(between))
    """,
    3,
)
def test_messages_keep_their_contents_when_payload_tags_come_round(ran):
    ran.ended_well("{6.0} {5.0}")


@scene(
    """
    import psutil, resource
    comm = cc.init()
    other = comm.split(0)
    x = np.full(400 << 20, 1 + comm.rank, np.uint8)
    if comm.rank == 0:
        handle = cc.send(comm, x, 1, async_op=True)
    else:
        room = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        cc.probe(comm)
    for _ in range(3):
        time.sleep(0.05 * (comm.rank == 0))
        cc.barrier(other)
    if comm.rank == 1:
        cc.recv(comm, 0, out=x)
        say("got", x.min(), x.max(), "buffered", comm.stats()["pool"]["peak"])
    comm.close()
    """
)
def test_a_message_with_no_room_for_a_copy_waits_for_its_recv(ran):
    ran.ended_well("got 1 1 buffered 0")


@scene(
    """
    import subprocess
    comm = cc.init()
    pids = " ".join(map(str, cc.all_gather_object(comm, os.getpid())))
    if comm.rank == 1:
        subprocess.run(f"sleep 0.2; kill -STOP {pids}; sleep 5; kill -CONT {pids}; sleep 0.2", shell=True)
        cc.send(comm, np.ones(1), 2)
    if comm.rank == 2:
        cc.recv(comm, 1, timeout=4)
    cc.barrier(comm, timeout=4)
    say("went on")
    """,
    3,
)
def test_a_job_that_is_stopped_for_longer_than_its_deadline_goes_on(ran):
    ran.ended_well("went on")


@pytest.mark.slow
@scene(
    """
    import subprocess
    comm = cc.init()
    x = np.ones(1 << 28, np.float32)
    cc.barrier(comm)
    comm._group.timeout = 1
    if comm.rank == 1:
        pause = f"kill -STOP {os.getpid()}; sleep 0.045; kill -CONT {os.getpid()}; sleep 0.001"
        pauser = subprocess.Popen(f"while [ ! -e ended ]; do {pause}; done", shell=True)
    try:
        cc.all_reduce(comm, x)
    finally:
        open("ended", "w").close()
    say("sum", x.min(), x.max())
    if comm.rank == 1:
        pauser.wait()
    """,
    places=("one host", "python path"),
)
def test_a_peer_that_keeps_pausing_does_not_run_into_the_deadline(ran):
    ran.ended_well("sum 2.0 2.0")


@scene(
    """
    import gc, tracemalloc
    comm = cc.init()
    cc.all_reduce(comm, {"warm": 1})
    tracemalloc.start()
    for call in range(10):
        cc.all_reduce(comm, {f"{call} {key}": key for key in range(2000)})
    comm.close()
    gc.collect()
    say("KiB", tracemalloc.get_traced_memory()[0] >> 10)
    """,
    None,
)
def test_signatures_of_large_containers_are_not_kept(ran):
    assert int(ran.stdout.partition("KiB")[2]) < 100


@scene(
    """
    import atexit
    comm = cc.init()
    VARIANT
    def last():
        total = cc.all_reduce(comm, comm.rank + 1, async_op=True)
        got = cc.recv(comm, 1 - comm.rank, async_op=True)
        cc.send(comm, np.full(100_000, comm.rank), 1 - comm.rank, async_op=True)
        say("rank", comm.rank, total.wait(), got.wait()[-1])
    atexit.register(last)
    """,
    variants={"first use": "", "used before": "cc.barrier(comm, async_op=True).wait()"},
)
def test_background_calls_work_in_an_atexit_handler(ran):
    ran.ended_well("rank 0 3 1", "rank 1 3 0")


@scene(
    """
    comm = cc.init()
    if comm.rank == 0:
        cc.send(comm, np.arange(1 << 20), 1, async_op=True)
    else:
        time.sleep(1)
        say(np.array_equal(cc.recv(comm, 0), np.arange(1 << 20)))
    """
)
def test_an_open_send_outlives_its_senders_exit(ran):
    ran.ended_well("True")


@scene(
    """
    comm = cc.init()
    x = np.arange(1 << 22) * (comm.rank == 0)
    handle = cc.recv(comm, 0, out=x, async_op=True) if comm.rank else cc.send(comm, x, 1, async_op=True)
    while not os.path.exists("filled"):  # neither rank calls the package meanwhile
        time.sleep(0.01)
        if comm.rank == 1 and np.array_equal(x, np.arange(1 << 22)):
            open("filled", "w").close()
    handle.wait()
    """,
    places=("one host", "two hosts"),
)
def test_open_messages_move_while_the_ranks_compute(ran):
    ran.ended_well()


@pytest.mark.slow
@scene(
    """
    comm = cc.init()
    kept = []
    try:
        while len(kept) < 1100:
            kept.append(comm.split(0))
    except cc.BackendUnavailableError as error:
        assert "close those that are no longer needed" in str(error)
    say("sum", cc.all_reduce(kept[-1], 1), len(kept) > 1000)
    """
)
def test_splitting_works_or_says_that_mpi_has_run_out(ran):
    ran.ended_well("sum 2 True")
