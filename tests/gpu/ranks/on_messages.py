"""Both roads of a GPU message. test_gpu_jobs.py runs these on the ranks of a job."""

import gc
import threading
import time
import weakref
from functools import partial

import cupy
import numpy as np
import pytest
import standin
from stream_tools import eventually
from support.values import assert_same, counting

import collectives as cc
from collectives.comm._backends.nccl import messages
from collectives.comm._runtime import payloads

N = 40_000


@pytest.fixture
def patient(monkeypatch):
    """Senders wait for their receivers, however busy the machine is."""
    monkeypatch.setattr(messages, "READY_TIMEOUT", 20)


def data(seed):
    array = cupy.asarray(counting(seed, N))
    cupy.cuda.runtime.deviceSynchronize()
    return array


def roads(comm):
    paths = comm.stats()["paths"]
    return {road for road in ("nccl", "staged") if paths[road]}


def test_a_waiting_receiver_gets_it_over_nccl_and_no_host_waits(comm, patient):
    x = data(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with standin.hold(stream):
            if comm.rank == 0:
                cc.send(comm, x, 1, tag=5)
                x.fill(-1)
            elif comm.rank == 1:
                assert cc.probe(comm) == (0, 5)
                x = cc.recv(comm, 0, tag=5)
        assert_same(x.get(), counting(0, N) if comm.rank else np.full(N, -1.0))
    assert roads(comm) == ({"nccl"} if comm.rank < 2 else set())


def test_a_ring_goes_over_nccl_in_place(comm, patient):
    x = data(comm.rank)
    for step in range(1, 8):
        time.sleep(0.003 * (comm.rank == step % comm.size))
        assert cc.send_recv(comm, x, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, out=x) is x
    assert_same(x.get(), counting((comm.rank - 7) % comm.size, N))
    assert roads(comm) == {"nccl"}


def test_send_recv_meets_a_recv_and_a_send(comm, patient):
    if comm.rank == 0:
        assert_same(cc.send_recv(comm, data(3), 1, 1).get(), counting(3, N))
    elif comm.rank == 1:
        cc.send(comm, cc.recv(comm, 0), 0)
    assert "staged" not in roads(comm)


def test_head_to_head_sends_and_tags_out_of_order_are_staged(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for number, tag in enumerate([1, 2, 1]):
        cc.send(comm, data(comm.rank + number), after, tag)
    cc.barrier(comm)
    assert cc.probe(comm) == (before, 1)
    for number, tag in [(1, 2), (0, 1), (2, 1)]:
        assert_same(cc.recv(comm, before, tag).get(), counting(before + number, N))
    assert roads(comm) == {"staged"}


def test_a_late_answer_does_not_count_for_the_next_message(comm):
    for seed in range(3):
        if comm.rank == 0:
            cc.send(comm, data(seed), 1)
        cc.barrier(comm)
        if comm.rank == 1:
            assert_same(cc.recv(comm, 0).get(), counting(seed, N))
        cc.barrier(comm)
    assert "nccl" not in roads(comm)


def test_a_wrong_out_leaves_the_message(comm, patient):
    if comm.rank == 0:
        cc.send(comm, data(0), 1)
    elif comm.rank == 1:
        with pytest.raises(cc.MismatchError, match="still there"):
            cc.recv(comm, 0, out=cupy.empty(N + 1))
        wide = cupy.zeros((N, 2))
        cc.recv(comm, 0, out=wide[:, 1])
        assert_same(wide.get(), np.stack([np.zeros(N), counting(0, N)], axis=1))


def test_out_may_be_on_the_other_side(comm):
    if comm.rank == 0:
        cc.send(comm, data(1), 1)
        cc.send(comm, counting(2, N), 1)
    elif comm.rank == 1:
        assert_same(cc.recv(comm, 0, out=np.empty(N)), counting(1, N))
        assert_same(cc.recv(comm, 0, out=cupy.empty(N)).get(), counting(2, N))
    assert "nccl" not in roads(comm)


def test_a_message_may_cross_a_background_collective(comm):
    x = data(comm.rank)
    if comm.rank == 1:
        assert_same(cc.recv(comm, 0).get(), counting(9, N))
    handle = cc.all_reduce(comm, x, "max", async_op=True)
    if comm.rank == 0:
        cc.send(comm, data(9), 1)
    assert_same(handle.wait().get(), counting(comm.size - 1, N))


def test_a_message_outlives_its_senders_communicator(comm, patient):
    if comm.rank == 0:
        cc.send(comm, data(4), 1)
        comm.close()
    elif comm.rank == 1:
        with standin.hold(cupy.cuda.get_current_stream()):
            x = cc.recv(comm, 0)
            time.sleep(0.1)
        assert_same(x.get(), counting(4, N))


@pytest.mark.parametrize("receives_first", [True, False])
def test_background_messages_go_over_nccl_in_any_order(comm, patient, receives_first):
    """As in torch's `batch_isend_irecv`: two messages to each neighbour, and two from each."""
    peers = [(comm.rank + step) % comm.size for step in (1, -1)]
    outs = {(peer, tag): cupy.zeros((N, 2))[:, 1] for peer in peers for tag in (1, 2)}
    sends = [partial(cc.send, comm, data(comm.rank + tag), peer, tag) for peer, tag in outs]
    recvs = [partial(cc.recv, comm, peer, tag, out=out) for (peer, tag), out in reversed(outs.items())]
    cc.wait_all([call(async_op=True) for call in (recvs + sends if receives_first else sends + recvs)])
    for (peer, tag), out in outs.items():
        assert_same(out.get(), counting(peer + tag, N))
    assert roads(comm) == {"nccl"}


def test_a_background_message_follows_the_calls_stream_and_leads_the_waits(comm, patient):
    given, x = data(5), data(0)
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    if comm.rank < 2:
        with standin.hold(first):
            with first:
                cupy.copyto(x, given if comm.rank == 0 else x[::-1])
                call = partial(cc.recv, comm, 0, out=x) if comm.rank else partial(cc.send, comm, x, 1)
                handle = call(async_op=True)
            with second:
                handle.wait()
                seen = x.copy()
        assert_same(seen.get(stream=second), counting(5, N))
        assert roads(comm) == {"nccl"}


def test_a_send_that_nobody_waits_for_is_staged_at_its_deadline(comm, tmp_path):
    flag = cc.broadcast_object(comm, tmp_path) / "received"
    if comm.rank == 0:
        handle = cc.send(comm, data(6), 1, async_op=True)
        while not flag.exists():
            time.sleep(0.005)
        handle.wait()
    elif comm.rank == 1:
        assert_same(cc.recv(comm, 0).get(), counting(6, N))
        flag.touch()
    assert roads(comm) == ({"staged"} if comm.rank < 2 else set())


@pytest.mark.parametrize("make_out", [lambda: None, lambda: np.zeros(N)], ids=["no out", "a host out"])
def test_a_receiver_that_cannot_use_nccl_says_so_at_once(comm, monkeypatch, make_out):
    monkeypatch.setattr(messages, "READY_TIMEOUT", 3600)
    handle = cc.recv(comm, 0, out=make_out(), async_op=True) if comm.rank == 1 else None
    cc.barrier(comm)
    if comm.rank == 0:
        cc.send(comm, data(7), 1)
    elif handle:
        assert_same(cupy.asnumpy(handle.wait()), counting(7, N))


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_messages_and_collectives_arrives(comm, seed):
    """Pauses near the senders' deadline make each message take either road."""
    plan, pauses = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank])
    for _ in range(12):
        pairs = [plan.choice(comm.size, 2, replace=False) for _ in range(5)]
        handles, outs = [], {}
        for tag in pauses.permutation(len(pairs)):
            time.sleep(pauses.choice([0, 0, 0.002, 0.008]))
            if pairs[tag][0] == comm.rank:
                handles.append(
                    cc.send(comm, cupy.asarray(counting(tag, N)), pairs[tag][1], tag, async_op=True)
                )
            elif pairs[tag][1] == comm.rank:
                outs[tag] = cupy.zeros(N)
                handles.append(cc.recv(comm, pairs[tag][0], tag, out=outs[tag], async_op=True))
        x, is_early = cupy.asarray(counting(comm.rank, 3)), plan.random() < 0.3
        total = cc.all_reduce(comm, x, "min", async_op=True) if is_early else None
        while handles:
            handles.pop(cc.wait_any(handles) if pauses.random() < 0.5 else -1).wait()
        assert_same((total.wait() if total else cc.all_reduce(comm, x, "min")).get(), counting(0, 3))
        for tag, out in outs.items():
            assert_same(out.get(), counting(tag, N))


def test_a_result_may_be_read_before_the_other_handles_are_waited_for(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for seed in range(40):
        out = cupy.zeros(N)
        received = cc.recv(comm, before, out=out, async_op=True)
        sent = cc.send(comm, data(seed + comm.rank), after, async_op=True)
        assert_same(received.wait().get(), counting(seed + before, N))
        sent.wait()


def test_a_message_may_be_staged_behind_one_that_went_over_nccl(comm):
    peer = 1 - comm.rank
    for seed in range(0, 80 * (comm.rank < 2), 2):
        handles = [cc.recv(comm, peer, out=cupy.zeros(N), async_op=True) for _ in range(2)]
        cc.send(comm, cupy.asarray(counting(seed, N)), peer)
        cc.send(comm, cupy.asarray(counting(seed + 1, N)), peer, async_op=True)
        for step, got in enumerate(cc.wait_all(handles)):
            assert_same(got.get(), counting(seed + step, N))


def test_messages_arrive_although_nccl_blocks_the_host(comm, monkeypatch):
    """At a connection's first use it does, until the peer has got as far. Here it does so every time."""

    def transfer_and_block(watchdog, sends, recvs, transfer=messages.transfer):
        transfer(watchdog, sends, recvs)
        cupy.cuda.get_current_stream().synchronize()

    monkeypatch.setattr(messages, "transfer", transfer_and_block)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for seed in range(40):
        got = cc.send_recv(comm, data(seed + comm.rank), after, before)
        assert_same(got.get(), counting(seed + before, N))


def test_two_threads_use_two_communicators(comm):
    with comm.split(0) as other:
        for seed in range(10 * (comm.rank < 2)):
            outgoing, incoming = (comm, other) if comm.rank else (other, comm)
            sender = threading.Thread(target=cc.send, args=(outgoing, data(seed), 1 - comm.rank))
            sender.start()
            assert_same(cc.recv(incoming, 1 - comm.rank).get(), counting(seed, N))
            sender.join()


def test_a_message_that_comes_as_a_wait_gives_up_is_not_lost(comm):
    out, asked = cupy.zeros(8), []

    def enough():
        asked.append(True)
        if len(asked) == 2:
            cc.barrier(comm)
            cc.barrier(comm)
        return len(asked) > 1

    if comm.rank == 1:
        handle = cc.recv(comm, 0, out=out, async_op=True)
        handle.settle(enough)
        assert_same(handle.wait().get(), counting(3, 8))
    else:
        cc.barrier(comm)
        if comm.rank == 0:
            cc.send(comm, cupy.asarray(counting(3, 8)), 1)
        cc.barrier(comm)


def test_a_posted_receive_takes_its_data_without_a_wait(comm, monkeypatch):
    monkeypatch.setattr(payloads, "BUFFER_LIMIT", 0)
    handles = [cc.recv(comm, 0, out=cupy.zeros(N), async_op=True) for _ in range(3 * (comm.rank == 1))]
    cc.barrier(comm)
    for seed in range(3 * (comm.rank == 0)):
        cc.send(comm, data(seed), 1)
    cc.barrier(comm)
    for seed, handle in enumerate(handles):
        assert_same(handle.wait().get(), counting(seed, N))


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(("length", "is_late"), [(8, False), (N, False), (N, True)])
def test_a_message_that_has_ended_holds_no_tensor(comm, length, is_late, async_op):
    x = cupy.zeros(length)
    alive = weakref.ref(x)
    gc.disable()
    try:
        time.sleep(0.05 * is_late * comm.rank)
        if comm.rank < 2:
            call = partial(cc.recv, comm, 0, out=x) if comm.rank else partial(cc.send, comm, x, 1)
            call(async_op=True).wait() if async_op else call()
            del call
        del x
        eventually(lambda: alive() is None)
    finally:
        gc.enable()
