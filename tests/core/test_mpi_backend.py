"""What is particular to the MPI back end."""

import pytest
from support import jobs


def test_wrapping_a_users_communicator(tmp_path):
    script = jobs.write_script(
        tmp_path,
        """
        import numpy as np
        from mpi4py import MPI
        import collectives as cc

        world = MPI.COMM_WORLD
        if (theirs := world.Split(MPI.UNDEFINED if world.rank == 1 else 0, -world.rank)):
            waiting = theirs.irecv(source=1 - theirs.rank)  # any tag: it would catch our traffic
            with cc.MPICommunicator(theirs) as comm:
                assert cc.all_gather(comm, np.array([world.rank])).tolist() == [2, 0]
                peer = 1 - comm.rank
                assert cc.send_recv(comm, np.array(world.rank), peer, peer) == 2 - world.rank
            theirs.send("mine", 1 - theirs.rank)
            assert waiting.wait() == "mine"
        for wrong in (lambda: cc.MPICommunicator(MPI.COMM_NULL), lambda: cc.all_reduce(world, np.ones(1))):
            try:
                wrong()
            except cc.UsageError:
                print("refused")
        assert world.allreduce(1) == 3
        """,
    )
    assert jobs.run(3, script).stdout.count("refused") == 6


PATHS = """
    import numpy as np
    import collectives as cc

    comm = cc.init()
    for length in (2, 100_000):
        assert cc.all_reduce(comm, np.ones(length)).min() == 2
    if comm.rank == 0:
        paths = {path: count for path, count in comm.stats()["paths"].items() if count}
        print(paths, comm._group.endpoint.fast_path_calls)
"""


@pytest.mark.parametrize(
    ("first", "env", "printed", "warnings"),
    [
        ("", {}, "{'shared_memory': 2} 2", 0),
        ("", {"COLLECTIVES_FAST_PATH": "0"}, "{'shared_memory': 2} 0", 0),
        ("", {"COLLECTIVES_SHARED_MEMORY": "0"}, "{'fallback': 2} 2", 0),
        ("import support.no_core", {}, "{'fallback': 2} 0", 1),
        (
            "from mpi4py import MPI; MPI.COMM_WORLD.rank and __import__('support.no_core')",
            {},
            "{'fallback': 2} 0",
            1,
        ),
        (
            "import os, collectives.comm._core as core; core.memfd_create = lambda: os.open('/no/such', 0)",
            {},
            "{'fallback': 2} 2",
            1,
        ),
    ],
)
def test_the_path_taken_and_the_one_warning(tmp_path, first, env, printed, warnings):
    done = jobs.run(2, jobs.write_script(tmp_path, f"    {first}{PATHS}"), env=env)
    assert done.stdout.strip() == printed
    assert done.stderr.count("RuntimeWarning:") == warnings


def test_topology_files_at_init(tmp_path):
    script = jobs.write_script(
        tmp_path,
        """
        import numpy as np
        import collectives as cc
        from collectives.topology import Topology

        first = cc.init()
        if first.rank == 0:
            Topology.tree(3, arity=1).save("line.json")
            Topology.ring(4).save("four.json")
        cc.barrier(first)
        for topology in ["four.json", *(["absent.json", None] if first.rank else ["line.json"] * 2)]:
            try:
                cc.init(topology=topology)
            except cc.DistributedError as error:
                if first.rank == 0:
                    print(type(error).__name__, " ".join(str(error).split()))
        comm = cc.init(topology="line.json")
        assert comm.topology.bandwidth(0, 2) == 0
        ends = comm.split(comm.rank % 2)
        for algorithm in (None, "ring", "tree", "all_to_all"):
            x = np.arange(50_000)
            assert (cc.all_reduce(comm, x.copy(), algorithm=algorithm) == 3 * x).all()
            assert cc.all_reduce(ends, np.ones(9), algorithm=algorithm)[8] == ends.size
        """,
    )
    wrong_size, unreadable, different = jobs.run(3, script, cwd=tmp_path).stdout.splitlines()
    assert wrong_size.startswith("UsageError") and "4 ranks, but this job has 3" in wrong_size
    assert unreadable.startswith("MismatchError") and "absent.json" in unreadable
    assert different.startswith("MismatchError") and "disagree on the topology" in different
