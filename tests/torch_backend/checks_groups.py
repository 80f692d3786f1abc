"""Subgroups, deadlines, and the end of a process group."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from check_tools import everyone, needs, same, values
from torch.distributed.device_mesh import init_device_mesh

import collectives as cc

SHORT = timedelta(seconds=0.2)


def check_subgroups(comm):
    for ranks in (
        range(comm.size),
        range(0, comm.size, 2),
        range(comm.size // 3, comm.size),
        [comm.size - 1],
    ):
        group = dist.new_group(list(ranks))
        if comm.rank not in ranks:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
            continue
        x = values(comm.rank, 3)
        dist.all_reduce(x, group=group)
        same(x, everyone(comm, 3)[list(ranks)].sum(0))
        assert dist.get_process_group_ranks(group) == list(ranks)
        dist.destroy_process_group(group)
        with pytest.raises(cc.UsageError, match="closed"):
            group.allreduce([x])
    dist.barrier()


@needs(3)
def check_only_members_need_come(comm):
    if comm.rank in (0, 2):
        x = values(comm.rank, 2)
        dist.all_reduce(x, group=dist.new_group([0, 2], use_local_synchronization=True))
        same(x, values(0, 2) + values(2, 2))
    dist.barrier()


@needs(3, since="2.13")
def check_members_in_any_order(comm):
    if comm.rank in (0, 2):
        group = dist.new_group([2, 0], use_local_synchronization=True, sort_ranks=False)
        outs = [torch.empty(2), torch.empty(2)]
        dist.all_gather(outs, values(comm.rank, 2), group)
        same(outs, [values(2, 2), values(0, 2)])
    dist.barrier()


@needs(2, since="2.13")
def check_members_that_disagree(comm):
    if comm.rank < 2:
        with pytest.raises(cc.MismatchError, match=r"new_group: .* asked for \[\d, \d\]"):
            dist.new_group([comm.rank, 1 - comm.rank], use_local_synchronization=True, sort_ranks=False)
    dist.barrier(dist.new_group())


def check_a_subgroup_that_asks_for_gloo(comm):
    group, x = dist.new_group(backend="gloo"), values(comm.rank, 3)
    dist.monitored_barrier(group)
    dist.all_reduce(x, group=group)
    same(x, everyone(comm, 3).sum(0))
    assert group.name() == ("collectives" if torch.__version__ >= "2.13" else "gloo")


@needs(2, since="2.14")
def check_a_monitored_barrier_names_the_missing_ranks(comm):
    group = dist.new_group()
    dist.monitored_barrier()
    if comm.rank == 0:
        with pytest.raises(cc.CollectiveTimeoutError) as caught:
            dist.monitored_barrier(group, SHORT)
        assert caught.value.missing_ranks == list(range(1, comm.size))
    dist.barrier()


@needs(2, since="2.16")
def check_split_group(comm):
    halves = [list(range(parity, comm.size, 2)) for parity in (0, 1)]
    group, x = dist.split_group(split_ranks=halves), values(comm.rank, 3)
    dist.all_reduce(x, group=group)
    same(x, everyone(comm, 3)[halves[comm.rank % 2]].sum(0))
    first = dist.split_group(group, [[0]])
    assert (first == dist.GroupMember.NON_GROUP_MEMBER) == (comm.rank > 1)


@needs(4)
def check_a_mesh_of_two_dimensions(comm):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    for name, ranks in [
        ("rows", [comm.rank % 2, comm.rank % 2 + 2]),
        ("columns", [comm.rank & 2, comm.rank | 1]),
    ]:
        x = values(comm.rank, 3)
        dist.all_reduce(x, group=mesh[name].get_group())
        same(x, everyone(comm, 3)[ranks].sum(0))


def check_a_group_counts_its_collectives(comm):
    group = dist.new_group()
    dist.barrier(group)
    dist.all_reduce(torch.ones(1), group=group)
    assert group._get_sequence_number_for_group() == 2


def check_the_store_is_shared(comm):
    store, other = dist.distributed_c10d._get_default_store(), dist.new_group().get_group_store()
    store.set(f"from {comm.rank}", str(comm.rank))
    assert [int(store.get(f"from {rank}")) for rank in range(comm.size)] == list(range(comm.size))
    assert sorted(cc.all_gather_object(comm, store.add("tickets", 1))) == list(range(1, comm.size + 1))
    assert not other.check(["tickets"])
    dist.barrier()  # the store may go with rank 0's group


@needs(2)
def check_a_store_that_is_not_shared_says_so(comm):
    dist.destroy_process_group()
    with mock.patch("fcntl.flock", side_effect=OSError if comm.rank == 1 else None):
        cc.torch_backend.init(comm)
    store = dist.distributed_c10d._get_default_store()
    calls = [lambda: store.set("key", "value"), lambda: store.get("key"), lambda: store.wait(["key"], SHORT)]
    if torch.__version__ < "2.13":
        calls.append(lambda: dist.new_group(backend="gloo"))
    for call in calls:
        with pytest.raises(cc.UsageError, match=r"rank 1 cannot open and lock\. Set TMPDIR"):
            call()
    dist.barrier(dist.new_group())


@needs(2)
def check_deadlines(comm):
    by_group, by_call, by_setting, of_recv = [dist.new_group(timeout=t) for t in (SHORT, None, None, SHORT)]
    by_setting.set_timeout(SHORT)
    if comm.rank == 0:
        calls = [
            lambda: dist.all_reduce(torch.ones(1), group=by_group),
            lambda: by_call.barrier(timeout=SHORT).wait(),
            lambda: dist.broadcast(torch.ones(1), 0, by_setting, async_op=True).wait(),
            lambda: dist.recv(torch.ones(1), group=of_recv),
        ]
        for call in calls:
            with pytest.raises(cc.CollectiveTimeoutError, match=r"within 0\.2 s") as caught:
                call()
            assert caught.value.missing_ranks == list(range(1, comm.size))
    dist.barrier()


@needs(2, since="2.13")
def check_the_deadline_of_a_barrier(comm):
    group = dist.new_group()
    if comm.rank == 0:
        with pytest.raises(cc.CollectiveTimeoutError, match=r"within 0\.2 s"):
            dist.barrier(group, timeout=SHORT)
    dist.barrier()


@needs(2)
def check_a_collective_outlasts_a_short_wait(comm):
    x = values(comm.rank, 3)
    if comm.rank == 1:
        dist.recv(torch.empty(1), 0)
    work = dist.all_reduce(x, async_op=True)
    if comm.rank == 0:
        with pytest.raises(cc.CollectiveTimeoutError, match="It goes on"):
            work.wait(timedelta(seconds=0.02))
        dist.send(torch.ones(1), 1)
    work.wait()
    same(x, everyone(comm, 3).sum(0))


@needs(2)
def check_peers_learn_of_a_group_that_has_gone(comm):
    for end in (dist.destroy_process_group, lambda group: group.abort()):
        group = dist.new_group()
        if comm.rank == 1:
            end(group)
        else:
            with pytest.raises(cc.PeerLostError, match="rank 1"):
                dist.barrier(group)
    dist.barrier()


@needs(2)
def check_polling_ends_when_the_sender_has_gone(comm):
    group = dist.new_group()
    if comm.rank == 1:
        dist.destroy_process_group(group)
    else:
        work = dist.irecv(torch.empty(1), 1, group)
        while not work.is_completed():
            pass
        assert isinstance(work.exception(), cc.PeerLostError)
    dist.barrier()


def check_starting_again(comm):
    with pytest.raises(cc.UsageError, match="already been started"):
        cc.torch_backend.init(comm)
    x = values(comm.rank, 3)
    dist.all_reduce(x, async_op=True)
    unanswered = dist.irecv(torch.empty(1), tag=9)
    dist.irecv(dropped := torch.zeros(3), tag=8)
    dist.destroy_process_group()
    same(x, everyone(comm, 3).sum(0))
    cc.barrier(comm)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    same(cc.send_recv(comm, values(comm.rank, 3), after, before, 8), values(before, 3))
    assert not dropped.any()
    with pytest.raises(cc.UsageError, match="destroyed"):
        unanswered.wait()
    cc.torch_backend.init(comm.host)
    assert dist.get_world_size() == comm.local_size
    dist.barrier()
