"""Very long tensors, many ranks, and memory."""

import psutil
import pytest
from support import jobs

from collectives.comm._engines import shared_memory


def need_memory(gibibytes):
    if psutil.virtual_memory().available < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free memory")


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_over_two_gibibytes(tmp_path, shared_memory):
    need_memory(14)
    script = jobs.write_script(
        tmp_path,
        """
        import os
        import numpy as np
        import collectives as cc

        comm, n = cc.init(), 2**31 + 8
        x = np.empty(n, np.uint8)
        row = np.arange(251 * 4099).astype(np.uint8) % 251
        blocks = [x[at : at + len(row)] for at in range(0, n, len(row))]

        def fill(offset):
            for number, block in enumerate(blocks):
                np.add(row[: len(block)], np.uint8((number + offset) % 256), out=block)

        def holds(offset, times=1):
            want = lambda number: row * np.uint8(times) + np.uint8((number * times + offset) % 256)
            return all(np.array_equal(block, want(n)[: len(block)]) for n, block in enumerate(blocks))

        for algorithm in [None] if os.environ["COLLECTIVES_SHARED_MEMORY"] == "1" else [None, "native"]:
            fill(comm.rank)
            cc.broadcast(comm, x, 1, algorithm=algorithm)
            assert holds(1)
            fill(0)
            cc.all_reduce(comm, x, "max" if algorithm else "sum", algorithm=algorithm)
            assert holds(0, 1 if algorithm else 2)
            fill(3)
            mine = np.array_split(x, 2)[comm.rank]
            cc.reduce_scatter(comm, x, "min", out=mine, algorithm=algorithm)
            np.array_split(x, 2)[1 - comm.rank][:] = 0
            cc.all_gather(comm, mine, out=x, algorithm=algorithm)
            assert holds(3)
        fill(5 + comm.rank)
        cc.recv(comm, 0, out=x) if comm.rank else cc.send(comm, x, 1)
        assert holds(5)
        print("right")
        """,
    )
    done = jobs.run(2, script, env={"COLLECTIVES_SHARED_MEMORY": shared_memory}, timeout=600)
    assert done.stdout.count("right") == 2


@pytest.mark.parametrize(("ranks", "shared_memory"), [(2, "1"), (4, "1"), (3, "0")])
def test_an_in_place_all_reduce_needs_under_16_mebibytes(tmp_path, ranks, shared_memory):
    need_memory(3)
    script = jobs.write_script(
        tmp_path,
        """
        import resource
        import numpy as np
        import collectives as cc

        comm = cc.init()
        x = np.full(1 << 26, comm.rank + 1, np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        cc.all_reduce(comm, x)
        extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert x.min() == x.max() == sum(range(comm.size + 1))
        extra = cc.all_reduce(comm, extra, "max")
        if comm.rank == 0:
            print(extra)
        """,
    )
    kibibytes = int(jobs.run(ranks, script, env={"COLLECTIVES_SHARED_MEMORY": shared_memory}).stdout)
    assert kibibytes < 16 << 10


@pytest.mark.slow
def test_sixteen_ranks(tmp_path):
    script = jobs.write_script(
        tmp_path,
        """
        import numpy as np
        import collectives as cc

        comm = cc.init()
        for length in (1, 17, 1000, 300_007):
            for algorithm in [None] * 10 + ["ring", "tree"]:
                x, want = np.arange(length) + comm.rank, np.arange(length) * 16 + 120
                part = cc.reduce_scatter(comm, x, algorithm=algorithm)
                assert np.array_equal(cc.all_gather(comm, part, algorithm=algorithm), want)
                assert np.array_equal(cc.all_reduce(comm, x, algorithm=algorithm), want)
        print("right")
        """,
    )
    assert jobs.run(16, script, timeout=300).stdout.count("right") == 16


def test_shared_memory_stays_under_16_mebibytes_for_each_of_64_ranks():
    """That is with every queue in use, on a communicator and on its `host`."""
    core = pytest.importorskip("collectives.comm._core")
    longest_slot = 1 << 19
    for size in range(2, 65):
        queues = core.queue_bytes(size, shared_memory._queue_capacities(size, longest_slot))
        assert 2 * (core.segment_bytes(size, longest_slot) + queues) / size < 16 << 20


def test_a_rank_that_waits_takes_in_only_so_much_of_what_is_sent_to_it(tmp_path):
    script = jobs.write_script(
        tmp_path,
        """
        import time
        import numpy as np
        import collectives as cc
        from collectives.comm._runtime import matching, payloads

        payloads.BUFFER_LIMIT = 4 << 20
        keep = matching.Matcher.add_message  # slowed, so that the sender never lets the queue run empty
        matching.Matcher.add_message = lambda *arguments: (time.sleep(2e-4), keep(*arguments))
        comm, count, length = cc.init(), 300, 1 << 14
        if comm.rank == 0:
            sends = [cc.send(comm, np.full(length, number), 1, async_op=True) for number in range(count)]
            cc.barrier(comm)
            cc.wait_all(sends)
        else:
            cc.barrier(comm)
            endpoint = comm._group.endpoint
            while not endpoint.progress.buffered_bytes:
                cc.poll(comm)
            for _ in range(200):
                cc.poll(comm)
            print(endpoint.point_to_point.matcher.eager_bytes + endpoint.progress.buffered_bytes)
            assert all((cc.recv(comm, 0) == number).all() for number in range(count))
        """,
    )
    assert int(jobs.run(2, script).stdout) < 12 << 20  # of the 37 MiB that were sent
