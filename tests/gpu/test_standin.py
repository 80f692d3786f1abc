"""The GPU stand-in computes correctly, and exposes the faults that it promises to."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import standin
from standin import build

pytestmark = pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or "")

AN_HOUR = str(3600 * 10**6)

PRELUDE = """
import standin
machine = standin.install()
import ctypes, os, threading, time
from concurrent.futures import ThreadPoolExecutor
import cupy, ml_dtypes, numpy as np
from cupy.cuda import Stream, nccl, runtime
from numpy.testing import assert_array_equal as same

F32, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM

def floats(*values):
    array = cupy.asarray(np.array(values, np.float32))
    runtime.deviceSynchronize()
    return array

def is_poisoned(host_array):
    return (host_array.view(np.uint8) == standin.POISON).all()

def status_of(call, *arguments):
    try:
        call(*arguments)
    except (nccl.NcclError, runtime.CUDARuntimeError) as error:
        return error.status
    return 0

def on_new_thread(call, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result()
"""

JOIN = """
from mpi4py import MPI
world = MPI.COMM_WORLD
rank, size = world.rank, world.size

def join():
    return nccl.NcclCommunicator(size, world.bcast(nccl.get_unique_id() if rank == 0 else None), rank)

cupy.cuda.Device(rank).use()
comm = join()
"""


def run(body, ranks=None, status=0, **settings):
    command = [sys.executable, "-c", PRELUDE + (JOIN if ranks else "") + textwrap.dedent(body)]
    if ranks:
        mpirun = Path(sys.executable).with_name("mpirun")
        if not mpirun.exists():
            pytest.skip("needs mpirun beside the interpreter")
        command = [mpirun, "-n", str(ranks), sys.executable, "-m", "mpi4py", *command[1:]]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STANDIN_", "CUDA_"))}
    environment = inherited | settings | {"PYTHONPATH": str(Path(standin.__file__).parents[1])}
    environment["MPIEXEC_TIMEOUT"] = "50"
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Exception ignored" not in result.stderr
    return result


def test_collectives_match_numpy():
    run(
        """
        dtypes = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
        for code, dtype in enumerate(dtypes):
            rows = (np.arange(15).reshape(3, 5) % 7 - 1).astype(dtype)
            for op, ufunc in enumerate([np.add, np.multiply, np.maximum, np.minimum]):
                x = cupy.asarray(rows[rank])
                comm.allReduce(x.data.ptr, x.data.ptr, 5, code, op, 0)
                same(x.get(), ufunc.reduce(rows, dtype=dtype))

        n = 50_000  # more than one chunk of the transport
        rows = np.arange(9 * n, dtype=np.float32).reshape(3, 3 * n)
        mine = slice(rank * n, (rank + 1) * n)
        x, y = cupy.asarray(rows[rank]), cupy.empty(3 * n, np.float32)
        comm.allReduce(x.data.ptr, y.data.ptr, 3 * n, F32, 4, 0)
        np.testing.assert_allclose(y.get(), rows.mean(0), rtol=1e-6)
        comm.broadcast(x.data.ptr if rank == 2 else 0, y.data.ptr, 3 * n, F32, 2, 0)
        same(y.get(), rows[2])
        comm.reduce(x.data.ptr, y.data.ptr, 3 * n, F32, SUM, 1, 0)
        same(y.get(), rows.sum(0) if rank == 1 else rows[2])
        nccl.groupStart()
        for part in 0, 1, 2:
            comm.send(x[part * n :].data.ptr, n, F32, (rank + 1) % size, 0)
            comm.recv(y[part * n :].data.ptr, n, F32, (rank - 1) % size, 0)
        nccl.groupEnd()
        same(y.get(), rows[rank - 1])
        comm.reduceScatter(x.data.ptr, x[mine].data.ptr, n, F32, SUM, 0)
        comm.allGather(x[mine].data.ptr, x.data.ptr, n, F32, 0)
        same(x.get(), rows.sum(0))

        pair = comm.commSplit(-1 if rank == 1 else 7, -rank)
        assert (pair and (pair.rank_id(), pair.size())) == [(1, 2), None, (0, 2)][rank]
        open_files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        assert not any("nccl-stand-in" in name for name in open_files)
        """,
        ranks=3,
        STANDIN_DELAY_US="1000",
    )


def test_stalls_end_only_by_abort():
    result = run(
        """
        side = Stream(non_blocking=True)

        def stalls_until_aborted(comm):
            time.sleep(0.2)
            assert not side.done
            comm.check_async_error()
            world.Barrier()
            comm.abort()
            side.synchronize()

        x, y = floats(1, 2), floats(0, 0)
        comm.send(x.data.ptr, 2, F32, 1 - rank, side.ptr)  # not grouped, and nothing buffers it
        comm.recv(y.data.ptr, 2, F32, 1 - rank, side.ptr)
        stalls_until_aborted(comm)
        same(y.get(), [0, 0])

        comm = join()
        comm.allReduce(x.data.ptr, x.data.ptr, 1 + rank, F32, SUM, side.ptr)
        stalls_until_aborted(comm)
        assert is_poisoned(x.get()[:1])

        cupy.cuda.Device(0).use()
        assert status_of(join) == 5
        """,
        ranks=2,
    )
    assert "does not match" in result.stderr
    assert "two ranks are on one GPU" in result.stderr


def test_nccl_refuses_bad_calls_and_reports_injected_errors():
    run("""
        comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        x, host, pinned = floats(1, 2, 3), np.zeros(3, np.float32), cupy.cuda.alloc_pinned_memory(12)
        with cupy.cuda.Device(1):
            elsewhere, foreign_stream = floats(1, 2, 3), Stream()
        good = x.data.ptr

        def all_reduce(source, count=2, dtype=F32, stream=0):
            return status_of(comm.allReduce, source, good, count, dtype, SUM, stream)

        assert all_reduce(good) == 0
        for bad in host.ctypes.data, pinned.ptr, elsewhere.data.ptr, 0, good + 4:
            assert all_reduce(bad) == 4
        assert all_reduce(good, count=1 << 20) == 4
        assert all_reduce(good, dtype=10) == 4
        assert all_reduce(good, stream=foreign_stream.ptr) == 1
        assert status_of(comm.send, good, 1, F32, 0, 0) == 5
        assert status_of(cupy.cuda.Event().record, foreign_stream) != 0

        for status in 6, 0:
            standin.inject_async_error(status)
            assert status_of(comm.check_async_error) == status
    """)


def test_a_missing_wait_gives_stale_data():
    run(
        """
        comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        x, side = floats(1), Stream(non_blocking=True)
        for produce in (
            lambda y: comm.allReduce(x.data.ptr, y.data.ptr, 1, F32, SUM, side.ptr),
            lambda y: cupy.copyto(y, x),
            lambda y: cupy.copyto(y, 1.0),
        ):
            y = floats(0)
            with side:
                produce(y)
            same(y.get(), [0])
            Stream.null.wait_event(side.record())
            same(y.get(), [1])

        # The default stream and a blocking stream wait for each other unasked.
        y, z, blocking = floats(0), floats(0), Stream()
        with blocking:
            cupy.copyto(y, x)
        assert not Stream.null.done
        cupy.copyto(z, y)
        same(z.get(stream=blocking), [1])

        # Pageable memory is read at the call, pinned memory when the stream gets there.
        pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.float32, 1)
        for host, expected in (np.zeros(1, np.float32), 5), (pinned, 6):
            host[0] = 5
            y.data.copy_from_host_async(host.ctypes.data, 4)
            host[0] = 6
            same(y.get(), [expected])

        standin.set_delay(0)
        with side, standin.hold(side):
            cupy.copyto(y, x)
            same(y.get(stream=Stream.null), [6])
        same(y.get(stream=side), [1])
        with np.testing.assert_raises(AssertionError), standin.hold(side, timeout=0.01):
            side.synchronize()
        """,
        STANDIN_DELAY_US=AN_HOUR,
    )


def test_a_second_stream_overtakes_the_first():
    run("""
        x, y, z = floats(1), floats(0), floats(-1)
        first, second = Stream(non_blocking=True), Stream(non_blocking=True)
        standin.set_delay(10**6)
        with first:
            cupy.copyto(y, x)
        with second:
            cupy.copyto(z, y)
        while not second.done:
            time.sleep(0.01)
        same(z.get(), [0])
    """)


def test_memory_is_poisoned_and_released():
    run("""
        import psutil
        assert is_poisoned(cupy.empty(100).get())

        x, y, side = floats(1, 2), floats(0, 0), Stream(non_blocking=True)
        with side, standin.hold(side):
            cupy.copyto(y, x)
            del x  # too early
            Stream.null.synchronize()
        assert is_poisoned(y.get(stream=side))

        pinned = cupy.cuda.alloc_pinned_memory(8)
        address = pinned.ptr
        ctypes.memset(address, 0, 8)
        del pinned
        assert ctypes.string_at(address, 8) == bytes([standin.POISON]) * 8

        process = psutil.Process()
        before = process.memory_info().rss, process.num_threads()
        for _ in range(20):
            with Stream():
                cupy.empty(8 << 20, np.uint8)
            cupy.get_default_memory_pool().free_all_blocks()
        assert process.memory_info().rss < before[0] + (32 << 20)
        assert process.num_threads() <= before[1] + 2
    """)


def test_the_host_cannot_read_device_memory():
    run(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = floats(1)
        ctypes.string_at(x.data.ptr, 4)
        """,
        status=-signal.SIGSEGV,
    )


def test_kernels_pack_cast_and_divide_in_stream_order():
    run(
        """
        from numpy.testing import assert_raises
        host = np.arange(24, dtype=np.int16).reshape(4, 6)
        x, packed = cupy.asarray(host), cupy.empty((3, 4), np.float32)
        cupy.copyto(packed, x[::-1, ::2].T)
        cupy.divide(packed, 4, out=packed)
        narrow = cupy.empty((3, 4), ml_dtypes.bfloat16)
        cupy.copyto(narrow, packed, casting="unsafe")
        same(narrow.get().astype(float), host[::-1, ::2].T / 4)
        assert cupy.asarray(np.array(3.5)).item() == 3.5
        same(cupy.ones(2, ml_dtypes.bfloat16).get(), [1, 1])
        x[:, 1] = 7
        same(x.copy().get()[:, 1], [7] * 4)

        assert_raises(TypeError, cupy.copyto, x[:3, :4], packed)
        assert_raises(TypeError, cupy.divide, x, 2, out=x)
        with cupy.cuda.Device(1):
            assert_raises(ValueError, cupy.divide, packed, 2, out=packed)
        cupy.divide(packed, 2, out=packed)  # still queued at exit, which must not wait for it
        """,
        STANDIN_DELAY_US=AN_HOUR,
    )


def test_visible_devices():
    cards = standin.Machine(4).cards
    run(
        """
        import uuid
        assert runtime.getDeviceCount() == 2
        for index, card in enumerate([machine.cards[3], machine.cards[1]]):
            assert cupy.cuda.Device(index).pci_bus_id == card.pci_id
            assert f"GPU-{uuid.UUID(bytes=runtime.getDeviceProperties(index)['uuid'])}" == card.uuid
        assert status_of(cupy.cuda.Device(2).use) == 101
        """,
        STANDIN_DEVICES="4",
        CUDA_VISIBLE_DEVICES=f"0,{cards[1].uuid[:12]},9,1",
    )


def test_contexts_open_on_the_current_gpu_of_the_calling_thread():
    run("""
        assert (runtime.getDevice(), runtime.getDeviceCount(), cupy.cuda.Device(5).id) == (0, 8, 5)
        runtime.getDeviceProperties(1), runtime.deviceGetPCIBusId(1)
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        assert standin.contexts() == set()

        runtime.setDevice(3)
        event, arrays = Stream.null.record(), [floats(1).copy()]
        assert on_new_thread(runtime.getDevice) == 0
        on_new_thread(arrays.clear)  # back to the pool, which is no call to CUDA
        on_new_thread(lambda: (runtime.setDevice(3), event.done))
        assert standin.contexts() == {3}
        on_new_thread(lambda: event.done)
        assert standin.contexts() == {0, 3}
    """)


def test_the_driver_does_not_start_without_gpus():
    run('assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 100', CUDA_VISIBLE_DEVICES="")


def test_a_device_side_assert_is_sticky():
    run("""
        comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        x, first, second = floats(1), Stream(non_blocking=True), Stream(non_blocking=True)
        ran = []
        with standin.hold(first):
            standin.kernels.launch(lambda: ran.append("before"), first)
            standin.device_side_assert(first)
            standin.kernels.launch(lambda: ran.append("after"), first)
            event = first.record()
            second.wait_event(event)
            standin.kernels.launch(lambda: ran.append("elsewhere"), second)
            assert runtime.eventQuery(event.ptr) == runtime.streamQuery(first.ptr) == 600
        assert status_of(second.synchronize) == 710
        time.sleep(0.05)
        assert ran == ["before"]
        assert runtime.eventQuery(event.ptr) == runtime.streamQuery(0) == 710
        assert not event.done and not second.done
        for call in (
            *(event.synchronize, runtime.deviceSynchronize, event.record, first.is_capturing, x.get),
            *(lambda: runtime.malloc(8), lambda: x.fill(1), lambda: first.priority),
            *(lambda: first.wait_event(event), runtime.streamCreate),
        ):
            assert status_of(call) == 710
        assert status_of(comm.allReduce, x.data.ptr, x.data.ptr, 1, F32, SUM, 0) == 1
        comm.check_async_error()
        comm.abort()
        assert runtime.getDevice() == 0
        os._exit(0)  # CuPy's destructors would complain
    """)


def test_which_thread_may_make_an_unsafe_call_during_a_capture():
    run("""
        GLOBAL, THREAD_LOCAL, RELAXED = range(3)
        stream, other, event = Stream(non_blocking=True), Stream(non_blocking=True), Stream.null.record()

        def exchange(mode):
            mode = ctypes.c_int(mode)
            assert ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
            return mode.value

        def query_in(mode):
            assert exchange(mode) == GLOBAL
            status = runtime.eventQuery(event.ptr)
            assert exchange(GLOBAL) == mode
            return status

        for capture_mode in range(3):
            for mode in range(3):
                for call, is_forbidden in (
                    (lambda: query_in(mode), RELAXED not in (capture_mode, mode)),
                    (lambda: on_new_thread(query_in, mode), capture_mode == mode == GLOBAL),
                ):
                    stream.begin_capture(capture_mode)
                    assert (call(), status_of(stream.end_capture)) == ((900, 901) if is_forbidden else (0, 0))

        block = runtime.malloc(8)
        for call in (
            *(other.synchronize, event.synchronize, lambda: runtime.malloc(8), lambda: runtime.free(block)),
            lambda: runtime.hostAlloc(8, 0),
        ):
            runtime.streamBeginCapture(stream.ptr, GLOBAL)
            assert on_new_thread(status_of, call) == 900
            np.testing.assert_raises_regex(RuntimeError, "invalidated", stream.is_capturing)
            assert status_of(stream.record) == status_of(stream.end_capture) == 901
            assert not stream.is_capturing()
    """)


def test_captured_work_does_not_run_and_cannot_be_waited_for():
    run("""
        comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        x, y, earlier = floats(1), floats(0), Stream.null.record()
        stream, other, blocking = Stream(non_blocking=True), Stream(non_blocking=True), Stream()
        with stream:
            stream.begin_capture(runtime.streamCaptureModeGlobal)
            assert stream.is_capturing() and not other.is_capturing() and not Stream.null.is_capturing()
            cupy.copyto(y, x), y.fill(2)
            comm.allReduce(x.data.ptr, y.data.ptr, 1, F32, SUM, stream.ptr)
            other.wait_event(inside := stream.record())
            assert other.is_capturing()
            y.data.memset_async(1, 4, other)
            stream.wait_event(other.record())
            assert on_new_thread(status_of, runtime.streamEndCapture, stream.ptr) == 908
            stream.end_capture()
            same(y.get(), [0])
        assert runtime.eventQuery(inside.ptr) == 907 and not other.is_capturing()
        inside.record(stream)
        inside.synchronize()

        # Not even a relaxed capture survives these.
        for captured, call, status in (
            (stream, stream.synchronize, 900),
            (stream, runtime.deviceSynchronize, 900),
            (stream, lambda: stream.record().synchronize(), 907),
            (stream, lambda: stream.wait_event(earlier), 905),
            (blocking, Stream.null.record, 906),
        ):
            captured.begin_capture()
            assert (status_of(call), status_of(captured.end_capture)) == (status, 901)

        blocking.begin_capture()
        assert (status_of(Stream.null.is_capturing), status_of(blocking.end_capture)) == (906, 0)
        stream.begin_capture()
        other.wait_event(stream.record())
        y.data.memset_async(1, 4, other)
        assert status_of(stream.end_capture) == 904
    """)


def test_a_constructor_that_fails_or_stalls_on_one_rank():
    run(
        """
        def returns(seconds):
            unique_id, made = world.bcast(nccl.get_unique_id() if rank == 0 else None), []

            def construct():
                runtime.setDevice(rank)
                made.append(status_of(nccl.NcclCommunicator, size, unique_id, rank))

            thread = threading.Thread(target=construct, daemon=True)
            thread.start()
            thread.join(seconds)
            return made

        if rank == 0:
            standin.fail_next_nccl_start(2)
        assert returns([30, 0.3][rank]) == [[2], []][rank]
        if rank == 1:
            standin.stall_next_nccl_start()
        assert returns([30, 0.3][rank]) == [[0], []][rank]
        assert returns(30) == [0]
        """,
        ranks=2,
    )


def test_priorities_and_the_stream_of_the_last_nccl_call():
    run("""
        comm, x = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0), floats(1)
        assert [Stream(priority=asked).priority for asked in (None, 3, -1, -100)] == [0, 0, -1, -5]
        assert standin.last_nccl_stream() is None
        urgent = Stream(non_blocking=True, priority=-2)
        for expected in (urgent.ptr, -2, True), (0, 0, False):
            comm.allReduce(x.data.ptr, x.data.ptr, 1, F32, SUM, expected[0])
            assert standin.last_nccl_stream() == expected
    """)


def test_simultaneous_builds_compile_once(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\necho >> "{tmp_path}/runs"; sleep 0.2; for o; do :; done; echo ok > "$o"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: build.build(tmp_path / "cache").read_text(), range(4)))
    assert contents == ["ok\n"] * 4
    assert (tmp_path / "runs").read_text() == "\n"
