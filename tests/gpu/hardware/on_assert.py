"""After a device-side assert a process can use CUDA no more, so this has a job to itself."""

import time

import pytest

import collectives as cc


@pytest.mark.ruins_cuda
def test_a_device_side_assert_is_reported_within_seconds(comm, kit):
    x, out = kit.zeros(1000), kit.zeros(1000)
    kit.assert_on_device(True)  # loads the kernel
    cc.all_reduce(comm, x, out=out)
    comm.sync()

    start = time.monotonic()
    kit.long_kernel(1)
    kit.assert_on_device(False)
    cc.all_reduce(comm, x, out=out)
    with pytest.raises(cc.DistributedError, match="CUDA failed"):
        comm.sync()
    assert time.monotonic() - start < 10
