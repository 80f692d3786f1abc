"""Profiles, counters and binding on real ranks. Each job prints its findings from rank 0."""

import json
import os
import textwrap

import pytest
import standin
from support import jobs

pytestmark = pytest.mark.skipif(not jobs.MPIRUN, reason="needs mpirun")
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
two_hosts = pytest.mark.skipif(jobs.VENDOR != "mpich", reason="only MPICH can pretend to be two hosts")
gpus = pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))

PRELUDE = """
import json, os, threading, time
import numpy as np
import collectives as cc

def report(**found):
    everyone = cc.all_gather_object(comm, found)
    if comm.rank == 0:
        print(json.dumps(everyone))
"""


@pytest.fixture
def run(tmp_path):
    def run(ranks, source, env=None, first=""):
        script = jobs.write_script(tmp_path, first + PRELUDE + textwrap.dedent(source))
        return json.loads(jobs.run(ranks, script, env=env, cwd=tmp_path).stdout)

    return run


def about(word, advice):
    return [sentence for sentence in advice if word in sentence]


@two_cores
def test_a_healthy_run(run):
    """The fast path records nothing, so a call that took it would be missing."""
    found = run(
        2,
        """
        from collectives.comm._group.communicator import communicator_for

        comm = cc.init()
        early, x = comm.split(0), np.ones(1 << 16)
        with cc.profile(comm) as profile:
            late = comm.split(0)
            family = [comm, comm.host, early, late, late.host]
            cc.all_reduce(late.host, x[:0])
            family.append(communicator_for(type(comm), comm._group.subgroup([1, 0], 60)))
            for each in family:
                time.sleep(0.2)
                cc.all_reduce(each, x)
                cc.barrier(each)
        try:
            with cc.profile(comm):
                comm.split(0).close()
                raise KeyError
        except KeyError:
            pass
        for each in family:
            cc.all_reduce(each, x)
        fast = [each._group.endpoint.fast_path_calls for each in family]
        report(advice=profile.advice(), totals=profile.totals(), fast=fast, stats=late.stats())
        """,
    )[1]
    assert found["advice"] == []
    assert [(r["communicator"], r["path"]) for r in found["totals"] if r["rank"] == 0 and r["bytes"]] == [
        (name, "shared_memory") for name in ("comm", "host", "split 1", "split 2", "split 2.host", "split 3")
    ]
    assert found["fast"] == [1] * 6
    assert found["stats"]["operations"]["all_reduce"] == {"calls": 2, "bytes": 1 << 20}
    assert {path: n for path, n in found["stats"]["paths"].items() if n} == {"shared_memory": 3}


def test_the_fast_path_off_and_the_paths_counted(run):
    found = run(
        2,
        """
        found = {}
        for setting in ("COLLECTIVES_FAST_PATH", "COLLECTIVES_SHARED_MEMORY"):
            if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
                os.environ[setting] = "0"
            comm = cc.init()
            with cc.profile(comm) as profile:
                for length in (1, 100_000):
                    cc.all_reduce(comm, np.ones(length))
                cc.all_reduce(comm, np.ones(3), algorithm="native")
            found[setting] = profile.advice(), {k: n for k, n in comm.stats()["paths"].items() if n}
        report(**found)
        """,
    )[0]
    advice, paths = found["COLLECTIVES_FAST_PATH"]
    [sentence] = about("fast path", advice)
    assert "off on rank 1, because COLLECTIVES_FAST_PATH is 0" in sentence
    assert paths == {"shared_memory": 2, "mpi": 1}
    advice, paths = found["COLLECTIVES_SHARED_MEMORY"]
    [sentence] = about("fast path", advice)
    assert "on rank 1, COLLECTIVES_SHARED_MEMORY is 0" in sentence
    assert paths == {"fallback": 2, "mpi": 1}


@two_cores
def test_oversubscribed_cores(run):
    found = run(
        2,
        """
        comm = cc.init()
        x = np.ones((700, 700))
        with cc.profile(comm) as threaded:
            for _ in range(5):
                x @ x
        os.sched_setaffinity(0, {int(os.environ["CORE"])})
        with cc.profile(comm) as crowded:
            cc.barrier(comm)
        report(threaded=threaded.advice(), crowded=crowded.advice())
        """,
        env={"OPENBLAS_NUM_THREADS": "2", "CORE": str(min(os.sched_getaffinity(0)))},
        first=f"import os; os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[:2]})",
    )[0]
    [threaded], [oversubscribed] = (about("oversubscribed", advice) for advice in found.values())
    assert "2 ranks run 4 compute threads on 2 cores. Set OMP_NUM_THREADS to 1" in threaded
    assert "2 ranks take turns on 1 of them" in oversubscribed


@two_hosts
def test_two_hosts_with_different_clocks(run, tmp_path):
    found = run(
        4,
        """
        comm = cc.init()
        with cc.profile(comm) as profile:
            for step in range(4):
                time.sleep(0.03 * (comm.rank == step))
                cc.barrier(comm)
        profile.save("trace.json")

        transfer = comm._control.transfer
        comm._control.transfer = lambda *args: (time.sleep(0.02), transfer(*args))
        with cc.profile(comm) as slow:
            for _ in range(2):
                cc.all_reduce(comm, np.ones(1 << 17))
        host = cc.all_gather(comm.host, np.array([comm.rank])).tolist()
        report(advice=slow.advice(), host=host, hosts=[r["host"] for r in comm.stats(gather=True)["ranks"]])
        """,
        env=jobs.TWO_HOSTS,
        first="import os, time; real = time.perf_counter; skew = int(os.environ['PMI_RANK']) % 2 * 1234.5\n"
        "time.perf_counter = lambda: real() + skew",
    )
    trace = json.loads((tmp_path / "trace.json").read_text())
    error = trace["otherData"]["clock_error_us"]
    barriers = [
        [e for e in trace["traceEvents"] if (e["name"], e["pid"]) == ("barrier", r)] for r in range(4)
    ]
    assert 0 < error < 1e6 and len(barriers[0]) == 4
    for events in zip(*barriers, strict=True):  # no rank leaves before the last has come
        assert max(e["ts"] for e in events) <= min(e["ts"] + e["dur"] for e in events) + 2 * error

    [sentence] = about("Bandwidth", found[0]["advice"])
    assert "default guess at the network" in sentence
    assert about("fast path", found[0]["advice"]) == []
    assert [rank["host"] for rank in found] == [[0, 2], [1, 3]] * 2
    hosts = found[0]["hosts"]
    assert hosts[0] == hosts[2] != hosts[1] == hosts[3]


@two_cores
@pytest.mark.parametrize("ranks, cores, shares", [(2, [0, 1], [1, 1]), (3, [0, 1, 0], [0.5, 1, 0.5])])
def test_binding(run, ranks, cores, shares):
    allowed = sorted(os.sched_getaffinity(0))[:2]
    found = run(
        ranks,
        """
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        comm = cc.init(bind=True)
        threads = {cpu for tid in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(tid))}
        known = [[sorted(info.cores) for info in each._group.ranks.infos] for each in (comm, comm.host)]
        share = comm._group.ranks.core_share
        report(threads=sorted(threads), known=known, share=share, calls=comm.stats()["calls"])
        """,
        first=f"import os; os.sched_setaffinity(0, {allowed})",
    )
    expected = [[allowed[core]] for core in cores]
    assert found == [
        {"threads": mine, "known": [expected] * 2, "share": share, "calls": 0}
        for mine, share in zip(expected, shares, strict=True)
    ]


@two_cores
def test_binding_does_not_make_a_default_thread_count_look_chosen(run):
    """The ranks may use 2 of 64 cores, so 2 threads are torch's default, though each is pinned to one."""
    found = run(
        2,
        """
        import psutil, torch
        psutil.cpu_count = lambda logical=True: 64
        torch.set_num_threads(2)
        comm = cc.init(bind=True)
        report(threads=torch.get_num_threads())
        """,
        env=dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], ""),
        first=f"import os; os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[:2]})",
    )
    assert found == [{"threads": 1}] * 2


@gpus
@pytest.mark.skipif(not os.sched_getaffinity(0) >= {0, 1}, reason="needs CPUs 0 and 1")
def test_gpus(run, tmp_path):
    """Rank 0 has card 7, near CPU 1, and rank 1 has card 0, near CPU 0."""
    found = run(
        2,
        """
        import cupy

        def observe(comm):
            with cc.profile(comm) as profile:
                cc.all_reduce(comm, cupy.asarray(np.arange(1 << 17, dtype=float)))
            paths = {path: count for path, count in comm.stats()["paths"].items() if count}
            return profile, {"advice": profile.advice(), "totals": profile.totals(), "paths": paths}

        comm = cc.init("mpi", device="cuda")
        profile, staged = observe(comm)
        profile.save("trace.json")
        comm = cc.init("nccl", bind=True)
        cores, direct = sorted(os.sched_getaffinity(0)), observe(comm)[1]
        os.sched_setaffinity(0, {0})
        far, ranks = observe(comm)[1], comm.stats(gather=True)["ranks"]
        report(staged=staged, cores=cores, direct=direct, far=far, ranks=ranks)
        """,
        env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "7,0"},
        first="import os, standin; os.sched_setaffinity(0, {0, 1})\n"
        "standin.machine.CPUS_PER_NODE = 1; standin.install(8)",
    )
    staged, direct, far, ranks = (found[0][name] for name in ("staged", "direct", "far", "ranks"))
    [sentence] = about("staged", staged["advice"])
    assert "on ranks 0, 1: up to 1 MiB to the host and 1 MiB to the device" in sentence
    assert [(row["to_host_bytes"], row["to_device_bytes"]) for row in staged["totals"]] == [
        (1 << 20,) * 2
    ] * 2
    names = [e["name"] for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["pid"]]
    assert names[-2:] == ["copy to host", "copy to device"]
    assert (staged["paths"], direct["paths"]) == ({"shared_memory": 1, "staged": 1}, {"nccl": 1})

    [sentence] = about("NUMA", staged["advice"])
    assert sentence.startswith("rank 0 may run far from its GPU: cuda:0 is on NUMA node 1, and 1 of the")
    assert [rank["cores"] for rank in found] == [[1], [0]]
    assert about("NUMA", direct["advice"]) == about("staged", direct["advice"]) == []
    [sentence] = about("NUMA", far["advice"])
    assert sentence.startswith("rank 0 runs far") and "rank 1" not in sentence

    assert [(rank["device"], rank["utilization"]["device"]) for rank in ranks] == [
        ("cuda:0", 75),
        ("cuda:1", 5),
    ]
    assert [rank["memory"]["device_total"] - rank["memory"]["device_free"] for rank in ranks] == [
        8 << 20,
        1 << 20,
    ]
    assert ranks[0]["pool"]["hits"] + ranks[0]["pool"]["misses"] > 0
