"""The ways to ask torch for a group. Each check starts with none, and `referee` is a job of its own."""

import os
import socket
import time
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from check_tools import same, shared_folder
from torch.distributed import init_process_group  # taken before replace_gloo, as a library might
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the back end "fake")

import collectives as cc

SHORT = timedelta(seconds=0.3)


@contextmanager
def started(referee, *args, **named):
    init_process_group(*args, **named)
    try:
        yield
    finally:
        for rank in range(referee.size):  # torch's FileStore may leave its file if ranks go at the same time
            cc.barrier(referee)
            if rank == referee.rank:
                dist.destroy_process_group()
        cc.barrier(referee)


def carries(group=None):
    """Our back end, and no other, sums a tensor over the group."""
    group, x = group or dist.group.WORLD, torch.full((100,), dist.get_rank() + 1.0)
    before = group._comm.stats()["bytes"]
    dist.all_reduce(x, group=group)
    same(x, torch.full((100,), float(sum(rank + 1 for rank in dist.get_process_group_ranks(group)))))
    assert (group.name(), group._comm.backend) == ("collectives", "tcp")
    assert group._comm.stats()["bytes"] >= before + x.nbytes


def place(referee):
    return {"rank": referee.rank, "world_size": referee.size}


def check_the_environment_again_and_again(referee):
    for _ in range(3):
        with started(referee, "collectives"):
            comm = dist.group.WORLD._comm
            carries()
        with pytest.raises(cc.UsageError, match="closed"):
            cc.barrier(comm)


def check_starting_again_while_rank_0_is_a_little_late(referee):
    init_process_group("collectives")
    cc.barrier(referee)
    time.sleep(0.2 if referee.rank == 0 else 0)
    with mock.patch("collectives.torch_backend._making._HEAD_START", 1.5):  # enough on a busy machine
        dist.destroy_process_group()
    with started(referee, "collectives", timeout=timedelta(seconds=20)):
        carries()


def check_an_address_is_free_afterwards(referee):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    port = cc.broadcast_object(referee, port)
    with started(referee, "collectives", f"tcp://127.0.0.1:{port}", **place(referee)):
        carries()
    if referee.rank == 0:
        socket.create_server(("127.0.0.1", port)).close()


def check_a_file_is_gone_afterwards(referee):
    with shared_folder(referee) as folder:
        with started(referee, "collectives", (folder / "store").as_uri(), **place(referee)):
            carries()
        assert not (folder / "store").exists()


def check_one_store_serves_twice(referee):
    with shared_folder(referee) as folder:
        store = dist.FileStore(str(folder / "store"))
        for _ in range(2):
            with started(referee, "collectives", store=store, **place(referee)):
                carries()
        del store  # its destructor opens the file, and waits for minutes if the folder has just gone


def check_a_store_in_python_needs_only_set_get_and_add(referee):
    class Plain(dist.Store):
        def set(self, key, value):
            inner.set(key, value)

        def get(self, key):
            return inner.get(key)

        def add(self, key, amount):
            return inner.add(key, amount)

    with shared_folder(referee) as folder:
        inner, store = dist.FileStore(str(folder / "store")), Plain()
        with started(referee, "collectives", store=store, **place(referee)):
            carries()
        inner = None  # it too must go before the folder


def check_a_file_needs_no_address(referee):
    leftover = mock.patch.dict(os.environ, MASTER_ADDR="no..name")
    with shared_folder(referee) as folder, leftover:
        uri = (folder / "store").as_uri()
        with started(referee, "collectives", uri, **place(referee)):
            carries()


def check_a_world_of_one(referee):
    with started(referee, "collectives", store=dist.HashStore(), rank=0, world_size=1):
        carries()


def check_the_timeout_covers_the_meeting(referee):
    with pytest.raises(cc.CollectiveTimeoutError, match=r"0\.3 s") as caught:
        init_process_group("collectives", store=dist.HashStore(), rank=0, world_size=2, timeout=SHORT)
    assert caught.value.missing_ranks == [1]


def check_the_timeout_covers_calls(referee):
    with started(referee, "collectives", timeout=timedelta(seconds=77)):
        assert dist.group.WORLD.options._timeout == timedelta(seconds=77)


def check_a_mesh(referee):
    with started(referee, "collectives"):
        mesh = init_device_mesh("cpu", (referee.size, 1), mesh_dim_names=("all", "alone"))
        carries(mesh["all"].get_group())
        carries(mesh["alone"].get_group())


def check_subgroups_of_gloo(referee):
    with started(referee, "gloo"):
        for ranks in ([0, 1], [1, 2], [2]):
            group = dist.new_group(ranks, backend="collectives")
            if referee.rank in ranks:
                carries(group)
        assert dist.group.WORLD.name() == dist.new_group().name() == "gloo"


def check_the_package_starts_beside_it(referee):
    with started(referee, "collectives"), cc.init() as comm:
        assert cc.all_reduce(comm, 1) == referee.size
        carries()


# replace_gloo cannot be undone, so the checks that call it come last.


def check_replacing_gloo_under_a_group_of_gloo(referee):
    with started(referee, "gloo"):
        cc.torch_backend.replace_gloo()
        assert dist.group.WORLD.name() == "gloo"
        carries(dist.new_group())


def check_each_way_to_ask_for_gloo(referee):
    cc.torch_backend.replace_gloo()
    hook = dist.distributed_c10d._new_process_group_helper
    cc.torch_backend.replace_gloo()
    assert dist.distributed_c10d._new_process_group_helper is hook
    on_cpus = [] if torch.cuda.is_available() else [None, "cpu:gloo,cuda:nccl"]
    for name in ("gloo", "GLOO", "cpu:gloo", *on_cpus):
        with started(referee, name):
            assert dist.get_backend() == (name or "undefined").lower()
            assert "cpu:gloo" in dist.get_backend_config()
            carries()
            carries(dist.new_group())


def check_a_monitored_barrier_in_place_of_gloo(referee):
    cc.torch_backend.replace_gloo()
    with started(referee, "gloo"):
        dist.monitored_barrier()
        group = dist.new_group([0, 2], backend="gloo")
        if referee.rank == 0:
            with pytest.raises(cc.CollectiveTimeoutError) as caught:
                dist.monitored_barrier(group, SHORT)
            assert caught.value.missing_ranks == [1]


def check_other_back_ends_are_not_replaced(referee):
    cc.torch_backend.replace_gloo()
    with started(referee, "gloo"):
        assert not hasattr(dist.new_group(backend="fake"), "_comm")
        carries(dist.new_group(backend="collectives"))
    with started(referee, "fake", store=dist.HashStore(), rank=0, world_size=1):
        assert not hasattr(dist.group.WORLD, "_comm")
        carries(dist.new_group(backend="gloo"))
    with (
        pytest.warns(RuntimeWarning, match="leaves Gloo in a group that also has fake"),
        started(referee, "cpu:gloo,hpu:fake", store=dist.HashStore(), rank=0, world_size=1),
    ):
        assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "gloo"
