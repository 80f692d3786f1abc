"""host_array gives all ranks of a host one array, or all ranks an error."""

import gc
import resource

import numpy as np
import psutil
import pytest
from support import own_backend
from support.paths import on_processes

import collectives as cc
from collectives.comm._base.extension import HAVE_CORE


@pytest.fixture(autouse=True)
def _only_an_error_without_the_core(comm):
    if not HAVE_CORE and shares_between_processes(comm):
        with pytest.raises(cc.UsageError, match="the C core is not built"):
            cc.host_array(comm, 3, float)
        pytest.skip("processes share memory through the C core")


def shares_between_processes(comm):
    return on_processes(comm) and cc.all_reduce(comm, comm.local_size, "max") > 1


def assert_shared(comm, x):
    """`x` has a row for each rank of `comm`, and only those of this host may show."""
    assert not x.any()
    cc.barrier(comm)
    x[comm.rank] = 1
    cc.barrier(comm)
    neighbours = cc.all_gather_object(comm.host, comm.rank)
    assert [rank for rank in range(comm.size) if x[rank].all()] == neighbours


@pytest.mark.parametrize("length", [1, 100_003])
def test_the_ranks_of_a_host_see_one_array(comm, length):
    x, y = (cc.host_array(comm, (comm.size, length), np.float32) for _ in range(2))
    assert (x.shape, x.dtype) == ((comm.size, length), np.float32)
    assert_shared(comm, x)
    assert_shared(comm, y)


def test_each_part_of_a_split_has_its_own_and_it_outlives_close(comm):
    with comm.split(comm.rank // 2, -comm.rank) as part:
        x = cc.host_array(part, part.size, "int8")
        assert_shared(part, x)
    view, sharers = x[:], part.local_size
    del part, x
    gc.collect(0)
    assert view.sum() == sharers


def test_shapes_without_elements_or_axes(comm):
    assert cc.host_array(comm, (3, 0), float).shape == (3, 0)
    x = cc.host_array(comm, (), int)
    if comm.local_rank == comm.local_size - 1:
        x[()] = 7
    cc.barrier(comm)
    assert x.shape == () and x == 7


def test_a_torch_dtype_gives_a_tensor(comm):
    torch = pytest.importorskip("torch")
    x = cc.host_array(comm, (comm.size, 2), torch.bfloat16)
    assert x.dtype == torch.bfloat16
    assert_shared(comm, x)


def test_errors_reach_all_ranks_and_leave_the_communicator_usable(comm):
    if comm.size > 1:
        with pytest.raises(cc.MismatchError, match="the shape"):
            cc.host_array(comm, 3 + comm.rank, "int8")
        with pytest.raises(cc.MismatchError, match="the dtype"):
            cc.host_array(comm, 3, "int8" if comm.rank else "uint8")
    for shape in [1 << 47, (0, 1 << 62, 4)]:
        with pytest.raises(cc.UsageError, match="host_array: no array can have the shape"):
            cc.host_array(comm, shape, "int8")
    with pytest.raises(cc.UsageError, match=r"host_array: cannot share a [\d,]+-byte array: on rank"):
        cc.host_array(comm, (1 << 47) - 1, "int8")
    assert_shared(comm, cc.host_array(comm, comm.size, bool))


def test_it_holds_no_descriptor_and_goes_with_its_last_view(comm):
    if not shares_between_processes(comm):
        return

    def is_mapped(address):
        with open("/proc/self/maps") as maps:
            return any(line.startswith(f"{address:x}-") and "memfd" in line for line in maps)

    descriptors = psutil.Process().num_fds()
    arrays = [cc.host_array(comm, 1 << 20, "int8") for _ in range(20)]
    assert psutil.Process().num_fds() < descriptors + 20
    address, view = arrays[0].ctypes.data, arrays[0][5:]
    del arrays
    assert is_mapped(address)
    del view
    assert not is_mapped(address)


def test_a_system_error_on_one_rank_reaches_all(comm):
    if not shares_between_processes(comm):
        return
    usual = resource.getrlimit(resource.RLIMIT_AS)
    if comm.rank == comm.size - 1:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (256 << 20), usual[1]))
    try:
        with pytest.raises(cc.UsageError, match=f"on rank {comm.size - 1}, .*Cannot allocate memory"):
            cc.host_array(comm, 1 << 29, "int8")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    assert_shared(comm, cc.host_array(comm, comm.size, bool))


def test_a_users_own_communicator_can_share_only_with_itself(comm):
    def several(own):
        with pytest.raises(cc.UsageError, match="host_array: this needs a built-in communicator"):
            cc.host_array(own, 3, float)
        cc.barrier(own)

    if comm.size == 1:
        own_backend.run(2, several)
        own_backend.run(1, lambda own: cc.host_array(own, 3, float))


def test_records(comm):
    x = cc.host_array(comm, comm.size, [("id", "i8"), ("name", "U2")])
    assert x.dtype.names == ("id", "name")
    assert_shared(comm, x["id"])
