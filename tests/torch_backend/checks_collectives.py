"""Collectives through `torch.distributed`: what torch's own suite leaves out."""

import os
from datetime import timedelta
from functools import reduce

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from check_tools import (
    all_gather_single,
    everyone,
    functional_all_gather,
    functional_reduce_scatter,
    needs,
    premul_sum,
    reduce_scatter_single,
    same,
    values,
)
from support.stalled_worker import stalled_after
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp
from torch.fx.experimental.proxy_tensor import make_fx

import collectives as cc


def check_rank_and_environment(comm):
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (
        comm.rank,
        comm.size,
        "collectives",
    )
    told = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    assert told == [comm.rank, comm.size, comm.local_rank, comm.local_size]
    assert dist.get_backend_config() == "cpu:collectives,cuda:collectives"


def check_every_op_in_every_reduction(comm):
    n, r = comm.size, comm.rank
    ints, floats = everyone(comm, n, 3, dtype=torch.int32), everyone(comm, n, 3)
    bools, large = ints % 3 == 0, (ints % 9 + 110).to(torch.int8)
    cases = [
        (ReduceOp.AVG, floats * n, floats.sum(0)),
        (ReduceOp.AVG, ints, (ints.sum(0) / n).trunc().int()),
        (ReduceOp.AVG, large, (large.sum(0) // n).to(torch.int8)),
        (ReduceOp.BAND, ints, reduce(torch.bitwise_and, ints)),
        (ReduceOp.BOR, ints, reduce(torch.bitwise_or, ints)),
        (ReduceOp.BXOR, ints, reduce(torch.bitwise_xor, ints)),
        (ReduceOp.SUM, bools, bools.any(0)),
        (ReduceOp.PRODUCT, bools, bools.all(0)),
        (ReduceOp.BXOR, bools, bools.sum(0) % 2 == 1),
        (premul_sum(0.5), floats, floats.sum(0) / 2),
        (
            premul_sum(torch.tensor([r + 1.0])),
            floats,
            sum(x * (i + 1) for i, x in enumerate(floats)),
        ),
    ]
    for op, inputs, expected in cases:
        x = inputs[r].clone()
        dist.all_reduce(x, op)
        same(x, expected)
        x = inputs[r].clone()
        dist.reduce(x, n - 1, op, async_op=True).wait()
        same(x, expected if r == n - 1 else inputs[r])
        out = torch.empty_like(x[0])
        reduce_scatter_single(out, inputs[r], op)
        same(out, expected[r])


def check_undefined_ops_are_refused(comm):
    for op, dtype in [(ReduceOp.BOR, torch.float32), (ReduceOp.AVG, torch.bool)]:
        with pytest.raises(cc.UsageError, match=f"all_reduce: {op.name} is not defined"):
            dist.all_reduce(values(0, 3, dtype=dtype), op)


def check_strided_tensors(comm):
    x = values(comm.rank, 3, 2)
    dist.all_reduce(x[:, 0])
    same(x, torch.stack([everyone(comm, 3, 2).sum(0)[:, 0], values(comm.rank, 3, 2)[:, 1]], 1))
    out = torch.empty(3, 2 * comm.size).T
    all_gather_single(out, values(comm.rank, 2, 3))
    same(out, everyone(comm, 2, 3).flatten(0, 1))
    out = torch.empty(3, 2).T
    reduce_scatter_single(out, values(comm.rank, 2 * comm.size, 3))
    same(out, everyone(comm, comm.size, 2, 3).sum(0)[comm.rank])


def check_gathering_and_scattering_in_place(comm):
    whole = torch.zeros(comm.size, 5000)
    whole[comm.rank] = values(comm.rank, 5000)
    all_gather_single(whole, whole[comm.rank])
    same(whole, everyone(comm, 5000))
    reduce_scatter_single(whole[comm.rank], whole)
    same(whole[comm.rank], comm.size * values(comm.rank, 5000))


def check_uneven_lists(comm):
    outs = [torch.empty(rank, 2) for rank in range(comm.size)]
    dist.all_gather(outs, values(comm.rank, comm.rank, 2))
    same(outs, [values(rank, rank, 2) for rank in range(comm.size)])
    out = torch.empty(comm.rank, 2)
    dist.reduce_scatter(out, [values(comm.rank, rank, 2) for rank in range(comm.size)])
    same(out, everyone(comm, comm.rank, 2).sum(0))


def check_versions_stay_as_in_torch(comm):
    leaf = values(comm.rank, 4).requires_grad_()
    loss = (leaf * leaf).sum()
    dist.all_reduce(leaf)
    dist.broadcast(leaf, 0, async_op=True).wait()
    loss.backward()
    same(leaf.detach(), everyone(comm, 4).sum(0))


def check_inference_mode(comm):
    with torch.inference_mode():
        outs = [torch.empty(3) for _ in range(comm.size)]
        dist.all_gather(outs, values(comm.rank, 3), async_op=True).wait()
    same(torch.stack(outs), everyone(comm, 3))


def check_functional_collectives(comm):
    n, world = comm.size, dist.group.WORLD
    x, inputs = values(comm.rank, n, 2), everyone(comm, n, 2)
    same(functional.all_reduce(x, "max", world).wait(), inputs.amax(0))
    same(functional_all_gather(x, 0, world).wait(), inputs.flatten(0, 1))
    same(functional_reduce_scatter(x, "sum", 0, world).wait()[0], inputs.sum(0)[comm.rank])
    same(functional.all_to_all_single(x, None, None, world).wait(), inputs[:, comm.rank])


def check_short_forms_on_the_group(comm):
    world, last, minute = dist.group.WORLD, comm.size - 1, timedelta(minutes=1)
    xs, inputs = [values(comm.rank, 3) for _ in range(5)], everyone(comm, 3)
    world.allreduce(xs[0], ReduceOp.MIN).wait()
    world.allreduce(xs[1], op=ReduceOp.MAX, timeout=minute).wait()
    world.broadcast(xs[2], last).wait()
    world.broadcast(xs[3], root=last).wait()
    world.reduce(xs[4], last, ReduceOp.MAX, minute).wait()
    world.barrier(timeout=minute).wait()
    reduced = inputs.amax(0) if comm.rank == last else inputs[comm.rank]
    same(xs, [inputs.amin(0), inputs.amax(0), inputs[last], inputs[last], reduced])


@needs(since="2.14")
def check_gathering_into_one_tensor(comm):
    last, out = comm.size - 1, torch.zeros(2 * comm.size)
    dist.gather_single(values(comm.rank, 2), out if comm.rank == last else None, last)
    same(out, everyone(comm, 2).flatten() * (comm.rank == last))


def check_background_calls_keep_their_order(comm):
    x = values(comm.rank, 1000)
    works = [dist.all_reduce(x, async_op=True), dist.all_reduce(x, async_op=True)]
    outs = [torch.empty(1000) for _ in range(comm.size)]
    dist.all_gather(outs, x)
    same(outs[-1], comm.size * everyone(comm, 1000).sum(0))
    assert all(work.is_completed() and work.is_success() for work in works)
    assert works[0].get_future().wait()[0] is x


@needs(2)
def check_a_background_call_does_not_wait_for_its_peers(comm):
    x = values(comm.rank, 3)
    if comm.rank == 1:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if comm.rank == 0:
        assert not work.is_completed()
        dist.send(torch.ones(1), 1)
    work.wait()
    same(x, everyone(comm, 3).sum(0))


@needs(2)
def check_mismatches_leave_everything_usable(comm):
    n, odd = comm.size, comm.rank == 1
    x, ints = values(comm.rank, 6), values(comm.rank, 6, dtype=torch.int32)
    out = torch.zeros(6 * n)
    parts = list(out.view(n, 6))
    calls = [
        ("the shape", lambda: dist.all_reduce(x[:5] if odd else x)),
        ("the shape", lambda: dist.all_reduce(x.view(3, 2) if odd else x.view(2, 3), async_op=True).wait()),
        ("the dtype", lambda: dist.all_reduce(ints if odd else x, async_op=True).get_future().wait()),
        ("the op", lambda: dist.all_reduce(ints, ReduceOp.AVG if odd else ReduceOp.SUM)),
        ("the op", lambda: dist.all_reduce(ints, ReduceOp.BOR if odd else ReduceOp.BAND)),
        ("the root", lambda: dist.broadcast(x, comm.rank)),
        ("the call", lambda: dist.broadcast(x, 0) if odd else dist.all_reduce(x)),
        (
            "the shape",
            lambda: all_gather_single(out[: 5 * n], x[:5]) if odd else dist.all_gather(parts, x),
        ),
        ("the shape", lambda: dist.scatter(x[:5] if odd else x, None if comm.rank else parts, 0)),
        ("which expects", lambda: dist.all_to_all_single(out[: n * (1 + odd)], x[:n])),
    ]
    for subject, call in calls:
        with pytest.raises(cc.MismatchError, match=subject):
            call()
    same([x, ints, out], [values(comm.rank, 6), values(comm.rank, 6, dtype=torch.int32), torch.zeros(6 * n)])
    dist.all_reduce(x)
    same(x, everyone(comm, 6).sum(0))


@needs(2)
def check_an_error_in_a_future_is_not_raised_again(comm):
    def start():
        return dist.all_reduce(torch.ones(1 + comm.rank), async_op=True).get_future()

    own = dist.group.WORLD._comm
    with stalled_after(own, start) as future:
        with pytest.raises(cc.MismatchError, match="the shape"):
            future.wait()
        own.sync()


def check_bad_arguments_reach_the_other_ranks(comm):
    n, bad, x = comm.size, comm.rank == 0, values(comm.rank, 2)
    calls = {
        r"the output is float32\[\d+\], but must": lambda: all_gather_single(torch.empty(2 * n + bad), x),
        r"the input is float32\[\d+\], but must": lambda: reduce_scatter_single(x, torch.ones(2 * n + bad)),
        "must hold a tensor for each": lambda: dist.all_gather([x.clone() for _ in range(n + bad)], x),
        r"gather_list\[0\] is float32\[3\]": lambda: dist.gather(x, [torch.empty(3)] * n if bad else None, 0),
        "cannot be split": lambda: dist.all_to_all_single(torch.empty(n), torch.ones(n), None, [1 + bad] * n),
    }
    for problem, call in calls.items():
        with pytest.raises(cc.UsageError if bad else cc.MismatchError, match=problem):
            call()
    dist.barrier()


def check_tensors_stay_resizable(comm):
    """FSDP frees a parameter by resizing its storage."""
    n, after, before = comm.size, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    made = []

    def new(length=n, dtype=torch.float32):
        made.append(torch.ones(length, dtype=dtype))
        return made[-1]

    def one_each():
        return [new() for _ in range(n)]

    for async_op in (False, True):
        dist.all_reduce(new(), async_op=async_op)
        dist.all_reduce(new(dtype=torch.int32), ReduceOp.BOR, async_op=async_op)
        dist.reduce(new(), 0, async_op=async_op)
        dist.broadcast(new(), 0, async_op=async_op)
        dist.all_gather(one_each(), new(), async_op=async_op)
        all_gather_single(new(n * n), new(), async_op=async_op)
        reduce_scatter_single(new(1), new(), async_op=async_op)
        dist.gather(new(), None if comm.rank else one_each(), 0, async_op=async_op)
        dist.scatter(new(), None if comm.rank else one_each(), 0, async_op=async_op)
        dist.all_to_all_single(new(), new(), async_op=async_op)
    for length in (3, 5000):
        for work in (dist.isend(new(length), after), dist.irecv(new(length), before)):
            work.wait()
    dist.barrier()
    assert [index for index, x in enumerate(made) if not x.untyped_storage().resizable()] == []


def check_the_result_of_a_functional_collective_as_an_argument(comm):
    """It is a tensor subclass that has not been waited for."""
    total, n = everyone(comm, 3).sum(0), comm.size

    def pending():
        return functional.all_reduce(values(comm.rank, 3), "sum", dist.group.WORLD)

    x, outs, received = pending(), [torch.empty(3) for _ in range(n)], pending()
    dist.all_reduce(x)
    dist.all_gather(outs, pending(), async_op=True).wait()
    for work in (dist.isend(x, (comm.rank + 1) % n), dist.irecv(received, (comm.rank - 1) % n)):
        work.wait()
    same([x + 0, outs[-1], received + 0], [n * total, total, n * total])


def check_meta_tensors_move_nothing(comm):
    """A model that is built on the meta device makes such calls."""
    x = torch.empty(comm.size, device="meta")
    dist.all_reduce(x)
    dist.broadcast(x, 0, async_op=True).wait()
    all_gather_single(x, x[:1])
    assert comm.stats()["bytes"] == 0
    if comm.size > 1:
        with pytest.raises(cc.MismatchError, match="meta"):
            dist.broadcast(x if comm.rank else torch.ones(comm.size), 0)


def check_a_dry_run_on_fake_tensors_needs_no_peers(comm):
    calls = comm.stats()["calls"]
    with FakeTensorMode():
        dist.all_reduce(torch.ones(3))
    assert comm.stats()["calls"] == calls


def check_a_tracer_cannot_drop_a_call(comm):
    if hasattr(torch.jit, "trace"):
        with pytest.raises(cc.UsageError, match=r"all_reduce: torch\.jit\.trace would leave this call out"):
            torch.jit.trace(lambda x: dist.all_reduce(x) or x, torch.ones(3))
    with pytest.raises(cc.UsageError, match="all_reduce: make_fx would leave this call out"):
        make_fx(lambda x: dist.all_reduce(x))(torch.ones(3))


def check_functional_operators_that_write_in_place(comm):
    """Inductor turns functional collectives into these."""
    n, ops, name = comm.size, torch.ops._c10d_functional, dist.group.WORLD.group_name
    x, y = values(comm.rank, 3), values(comm.rank, 3)
    same(ops.wait_tensor(ops.all_reduce_(x, "sum", name)), everyone(comm, 3).sum(0))
    same(ops.wait_tensor(ops.broadcast_(y, n - 1, name)), values(n - 1, 3))


@needs(since="2.14")
def check_the_functional_operator_that_gathers_into_a_tensor(comm):
    ops, name, out = torch.ops._c10d_functional, dist.group.WORLD.group_name, torch.empty(3 * comm.size)
    ops.wait_tensor(ops.all_gather_into_tensor_out(values(comm.rank, 3), comm.size, name, out=out))
    same(out, everyone(comm, 3).flatten())


@needs(since="2.14")
def check_the_operators_beneath_the_calls(comm):
    x = values(comm.rank, 3)
    _, work = torch.ops.c10d.broadcast_([x], dist.group.WORLD.boxed(), comm.size - 1, 0, True, -1)
    work.wait()
    same(x, values(comm.size - 1, 3))


def check_the_coalescing_manager(comm):
    n = comm.size
    for async_ops in (False, True):
        xs, outs = [values(comm.rank, 2), values(comm.rank, 3)], [torch.empty(2 * n), torch.empty(3 * n)]
        with dist._coalescing_manager(async_ops=async_ops) as gathering:
            for out, x in zip(outs, xs, strict=True):
                all_gather_single(out, x)
        gathering.wait()
        with dist._coalescing_manager(async_ops=async_ops) as summing:
            for x in xs:
                dist.all_reduce(x)
        summing.wait()
        same(outs, [everyone(comm, 2).flatten(), everyone(comm, 3).flatten()])
        same(xs, [everyone(comm, 2).sum(0), everyone(comm, 3).sum(0)])
