"""A context takes hundreds of megabytes, and lasts. So this comes last, and judges the whole job."""

import collectives as cc


def test_no_context_is_opened_on_another_gpu(comm, kit):
    cc.all_reduce(comm, kit.zeros(10_000), "mean", async_op=True).wait()
    comm.sync()
    assert kit.gpus_with_a_context() == {cc.Device(comm.device).index}
