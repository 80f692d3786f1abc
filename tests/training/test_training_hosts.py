"""GradientSync across hosts, with and without compression."""

import pytest
from support import jobs

pytest.importorskip("torch")

JOB = """
    import torch
    import collectives as cc
    from collectives.comm._runtime import frames
    from collectives.comm._runtime.control_plane import ControlPlane

    sent, transfer = [], ControlPlane.transfer

    def counting(self, sends, *rest):
        sent.extend(buffer.nbytes for _, buffer in sends)
        transfer(self, sends, *rest)

    ControlPlane.transfer = counting
    frames._INLINE_BYTES = frames._INLINE_BYTES_OF_A_PAIR = 1 << 12  # so that all gradients pass through it
    world = cc.init(timeout=60)
    assert world.local_size == 2

    def gradients(rank, step):
        generator = torch.Generator().manual_seed(10 * rank + step)
        return [torch.randn(length, generator=generator) for length in (1 << 18, 1 << 14, 1 << 11)]

    def check(comm, **options):
        model = torch.nn.ParameterList(map(torch.zeros_like, gradients(0, 0)))
        sync, nbytes = cc.GradientSync(comm, model, **options), []
        tolerance = 0.04 if options.get("compress") else 1e-5
        uneven = list(range(comm.size))
        steps = [("weight", [2] * comm.size)] * 2 + [("weight", uneven), ("count", uneven)]
        for step, (kind, amounts) in enumerate(steps):
            model.zero_grad()
            sent.clear()
            with sync(**{kind: amounts[comm.rank]}):
                sum(p @ g for p, g in zip(model, gradients(comm.rank, step))).backward()
            nbytes.append(cc.all_reduce(comm, sum(sent)))
            factors = [(amount if kind == "weight" else amount > 0) / sum(amounts) for amount in amounts]
            for p, *parts in zip(model, *(gradients(rank, step) for rank in range(comm.size))):
                wanted = sum(factor * part for factor, part in zip(factors, parts))
                torch.testing.assert_close(p.grad, wanted, rtol=0, atol=tolerance)
                assert torch.equal(p.grad, cc.broadcast(comm, p.grad.clone()))

        try:
            with sync():
                model[0].sum().backward()
                assert comm.rank != comm.size - 1, "gave up"
        except (AssertionError, cc.MismatchError) as error:
            assert "gave up" in str(error)
        else:
            raise SystemExit("the failure did not arrive")
        model.zero_grad()
        with sync():
            model[0].sum().backward()
        torch.testing.assert_close(model[0].grad, torch.ones(1 << 18), rtol=0.01, atol=0)
        sync.close()
        return nbytes

    for ranks in (4, 3, 2):  # two ranks on each host; two and one; one on each
        if comm := world.split(0 if world.rank < ranks else None):
            full = 2 * sum(g.nbytes for g in gradients(0, 0))
            assert check(comm) == [full] * 4
            assert check(comm, compress="bfloat16") == [full // 2] * 4
    assert check(world, overlap=False, compress="bfloat16") == [full // 2] * 4
    assert check(world.host, compress="bfloat16", overlap=True) == [0] * 4
    print("done")
"""


@pytest.mark.skipif(jobs.VENDOR != "mpich", reason="only MPICH can pretend to have two hosts")
@pytest.mark.slow
def test_two_hosts_get_the_mean_and_compression_halves_the_bytes(tmp_path):
    assert jobs.run(4, jobs.write_script(tmp_path, JOB), env=jobs.TWO_HOSTS).stdout.count("done") == 4
