"""Point-to-point calls through `torch.distributed`."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from check_tools import needs, same, values

import collectives as cc

LONG = 1 << 20  # elements; far more than any MPI sends before the receiver asks


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def check_batches_in_either_order(comm):
    after, before = neighbours(comm)
    for step in (1, -1):
        out = torch.empty(LONG)
        ops = [dist.P2POp(dist.isend, values(comm.rank, LONG), after), dist.P2POp(dist.irecv, out, before)]
        for work in dist.batch_isend_irecv(ops[::step]):
            work.wait()
        same(out, values(before, LONG))


@needs(2)
def check_all_send_and_then_all_receive(comm):
    after, before = neighbours(comm)
    out = torch.empty(LONG)
    dist.send(values(comm.rank, LONG), after)
    assert dist.recv(out) == before
    same(out, values(before, LONG))


def check_messages_match_in_the_order_of_posting(comm):
    after, before = neighbours(comm)
    lengths = [LONG, 3, 3, 5000]
    outs = [torch.empty(length) for length in lengths]
    recvs = [dist.irecv(out, source) for out, source in zip(outs, [before, None, before, None], strict=True)]
    sends = [dist.isend(values(comm.rank + i, length), after) for i, length in enumerate(lengths)]
    for work in [*reversed(recvs), *sends]:
        work.wait()
    same(outs, [values(before + i, length) for i, length in enumerate(lengths)])
    assert recvs[1].source_rank() == before


def check_tags_overtake(comm):
    after, before = neighbours(comm)
    for tag in (1, 2):
        dist.isend(values(comm.rank + tag, LONG), after, tag=tag)  # nobody keeps the tensor or the handle
    for tag in (2, 1):
        out = torch.empty(LONG)
        dist.irecv(out, before, tag=tag).wait()
        same(out, values(before + tag, LONG))


def check_polling_and_futures(comm):
    after, before = neighbours(comm)
    first, second = torch.empty(LONG), torch.empty(4, 2).T
    polled, awaited = dist.irecv(first, before), dist.irecv(second, before)
    assert not polled.is_completed()
    dist.barrier()
    dist.isend(values(comm.rank, LONG), after)
    dist.isend(values(comm.rank, 2, 4), after)
    future = awaited.get_future()
    while not polled.is_completed():
        pass
    same([first, *future.wait()], [values(before, LONG), values(before, 2, 4)])


def check_a_wrong_receive_loses_nothing(comm):
    after, before = neighbours(comm)
    dist.isend(values(comm.rank, 4), after).wait()
    for wrong in (torch.zeros(5), torch.zeros(4, dtype=torch.int32)):
        with pytest.raises(cc.MismatchError, match=rf"rank {before} sent float32\[4\]"):
            dist.irecv(wrong, before).wait()
        assert not wrong.any()
    with pytest.raises(cc.UsageError, match="recv: tag must be an integer from 0 to 32767"):
        dist.irecv(torch.zeros(4), before, tag=1 << 20)
    out = torch.empty(4)
    dist.irecv(out, before).wait()
    same(out, values(before, 4))


def check_a_receive_from_itself_cannot_hang(comm):
    with pytest.raises(cc.UsageError, match="none can ever come"):
        dist.irecv(torch.empty(1), comm.rank).wait()


@needs(2)
def check_a_receive_outlasts_a_short_wait(comm):
    after, before = neighbours(comm)
    out = torch.empty(3)
    work = dist.irecv(out, before)
    with pytest.raises(cc.CollectiveTimeoutError):
        work.wait(timedelta(seconds=0.02))
    dist.barrier()
    dist.send(values(comm.rank, 3), after)
    work.wait()
    same(out, values(before, 3))
