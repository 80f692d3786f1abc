"""Jobs on the stand-in that change a process for good: contexts, sticky errors and a stuck start of NCCL."""

import json
import textwrap

import pytest
import standin
from support import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or ""),
]

networks = pytest.mark.parametrize("env", [{}, jobs.TCP], ids=["MPI", "TCP"])
roads = pytest.mark.parametrize("backend", ["nccl", "mpi"], ids=["nccl", "staged"])

PRELUDE = """
import standin; standin.install(4, delay_us=200)
import gc, json, pathlib, sys, time
import cupy, numpy as np, pytest, collectives as cc
from support.paths import NETWORK
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The deadline is far below the communicators' timeout, so a job that ends has not waited for that."""
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def run(ranks, source, *arguments, **options):
        script = jobs.write_script(tmp_path, PRELUDE + textwrap.dedent(source))
        return jobs.run(ranks, script, *arguments, cwd=tmp_path, timeout=45, **options)

    return run


def test_our_threads_open_no_context_by_collecting_garbage(run):
    source = """
        from collectives.comm._base.threads import start_thread

        comm, events = cc.init(), []
        events.append(cupy.cuda.Event())
        start_thread("collector", events.clear).join()
        assert standin.contexts() == {comm.rank}
    """
    run(2, source)


def test_a_job_on_the_cpu_opens_no_context(run):
    source = """
        comm = cc.init("mpi")
        part = cc.scatter(comm, None if comm.rank else {"a": np.arange(2)}, async_op=True).wait()
        assert (part["a"].tolist(), standin.contexts()) == ([comm.rank], set())
    """
    run(2, source)


@roads
def test_a_rank_opens_a_context_only_on_its_own_gpu(run, backend):
    source = """
        comm = cc.init(sys.argv[1])
        own, peer = comm.rank, 1 - comm.rank
        if comm.device == "cpu":
            cupy.cuda.Device(own).use()

        def data():
            return cupy.asarray(np.arange(40_000.0))

        def check(step):
            time.sleep(0.1)  # for the background threads to let go of what they hold
            assert standin.contexts() == {own}, f"contexts on {standin.contexts()} after {step}"

        check("init")
        for async_op in (False, True):
            with cupy.cuda.Stream(non_blocking=True):
                results = [
                    cc.all_reduce(comm, data(), "mean", async_op=async_op),
                    cc.all_reduce(comm, [data()[::2], data()], algorithm="ring", async_op=async_op),
                    cc.all_gather(comm, data(), async_op=async_op),
                    cc.scatter(comm, None if own else data(), async_op=async_op),
                    cc.all_reduce(comm, data() if own else np.arange(40_000.0), async_op=async_op),  # staged
                ]
                results = [result.wait() for result in results if async_op]
            check(f"collectives with {async_op=}")

        cc.all_gather(comm, data(), async_op=True)  # a background thread is the last to refer to all of it
        comm.sync()
        check("a dropped handle")

        cc.send_recv(comm, data(), peer, peer)
        cc.send(comm, data()[:5], peer)
        cc.recv(comm, peer)
        handles = [cc.recv(comm, peer, out=data(), async_op=True), cc.send(comm, data(), peer, async_op=True)]
        for handle in handles:
            handle.wait()
        check("messages")

        part = comm.split(0)
        cc.all_reduce(part, data(), async_op=True).wait()
        cc.all_reduce(comm.host, data(), async_op=True).wait()
        del part, handle, handles, results
        gc.collect()
        comm.close()
        check("closing")
    """
    run(2, source, backend, env={"COLLECTIVES_GPU_SEND_WAIT": "5"})


@roads
@pytest.mark.parametrize(
    "when",
    ["ahead of the call", *(pytest.param(w, marks=pytest.mark.slow) for w in ("earlier", "background"))],
)
def test_a_device_side_assert_is_reported_at_once_on_every_rank(run, tmp_path, backend, when):
    source = """
        comm, when = cc.init(sys.argv[1], timeout=600), sys.argv[2]
        cupy.cuda.Device(comm.rank).use()
        x, stream = cupy.asarray(np.arange(5000.0)), cupy.cuda.get_current_stream()
        cc.all_reduce(comm, x)
        comm.sync()
        cc.barrier(comm)
        if comm.rank == 1:
            standin.set_delay(0 if when == "earlier" else 300_000)
            standin.device_side_assert(stream)
            while when == "earlier" and cupy.cuda.runtime.streamQuery(stream.ptr) != 710:
                time.sleep(0.001)
        try:
            if when == "background":
                cc.all_reduce(comm, x, async_op=True).wait()
            else:
                cc.all_reduce(comm, x)
            comm.sync()
            heard = ["no error", ""]
        except Exception as error:
            heard = [type(error).__name__, str(error)]
        report = pathlib.Path(f"{comm.rank}.part")
        report.write_text(json.dumps(heard))
        report.rename(report.with_suffix(".json"))
        while len(list(pathlib.Path().glob("*.json"))) < comm.size:  # the first exit may end the job
            time.sleep(0.01)
    """
    done = run(3, source, backend, when, check=False)
    reports = sorted(tmp_path.glob("*.json"))
    assert len(reports) == 3, done.stderr
    kinds, texts = zip(*(json.loads(report.read_text()) for report in reports), strict=True)
    assert kinds == ("PeerLostError", "DistributedError", "PeerLostError"), texts
    for text in texts:
        assert "CUDA failed" in text
        assert "device-side assert triggered" in text


@networks
@pytest.mark.parametrize("culprit", [1, 0])
def test_one_ranks_failure_to_start_nccl_reaches_the_ranks_that_wait_for_it(run, env, culprit):
    source = """
        rank, culprit = cc.init(NETWORK).rank, int(sys.argv[1])
        if rank == culprit:
            standin.fail_next_nccl_start(2)
        with pytest.raises(cc.BackendUnavailableError, match=f"rank {culprit}.*unhandled system error"):
            cc.init("nccl", timeout=600)

        if rank == culprit:
            standin.fail_next_nccl_start(2)
        comm = cc.init(timeout=600)
        assert comm.backend == NETWORK
        cupy.cuda.Device(rank).use()
        assert cc.all_reduce(comm, cupy.asarray(np.ones(1))).get() == comm.size
    """
    done = run(3, source, culprit, env=env)
    assert f"NCCL did not start on rank {culprit}" in done.stderr


def test_a_start_of_nccl_that_never_returns_ends_at_the_timeout(run):
    source = """
        from collectives.comm._backends.nccl import joining

        joining._LEAST_TIMEOUT = 0
        host = cc.init(NETWORK)
        if host.rank == 1:
            standin.stall_next_nccl_start()
        with pytest.raises(cc.BackendUnavailableError, match="did not return within 2 s"):
            cc.init("nccl", timeout=2)
        cc.barrier(host)
        print("ended", end="")
    """
    assert run(2, source, check=False).stdout == "ended" * 2
