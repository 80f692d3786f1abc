"""Arrays with physical units are never combined as bare numbers."""

import numpy as np
import pytest

import collectives as cc

units = pytest.importorskip("astropy.units")

CALLS = [cc.all_reduce, cc.broadcast, cc.reduce, cc.reduce_scatter, cc.all_gather, cc.gather, cc.all_to_all]


@pytest.mark.parametrize("odd", [units.km, units.s, 1], ids=["km", "s", "plain"])
@pytest.mark.parametrize("call", [*CALLS, lambda comm, x: cc.all_reduce(comm, {"length": x})])
def test_ranks_must_agree_on_the_unit(comm, call, odd):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    x = np.arange(4.0) * (odd if comm.rank == 1 else units.m)
    with pytest.raises(cc.MismatchError, match=r"(?s)disagree on the unit.*: +m .*rank 1: +(km|s|\(none\)) "):
        call(comm, x)
    assert np.asarray(x).tolist() == [0, 1, 2, 3]


def test_equal_units_work_however_they_are_spelt(comm):
    x = np.arange(2.0) * (units.N if comm.rank else units.kg * units.m / units.s**2)
    assert (cc.all_reduce(comm, x) == [0, comm.size] * units.N).all()
    ratio = np.ones(1) * (units.dimensionless_unscaled if comm.rank else 1)
    assert np.asarray(cc.all_reduce(comm, ratio, "prod")).tolist() == [1]


def test_a_result_never_gets_a_wrong_unit(comm):
    x = np.arange(2.0) * units.m
    with pytest.raises(cc.UsageError, match="out is in km, but the result is in m"):
        cc.all_reduce(comm, x, out=np.zeros(2) * units.km)
    for given in (x, [x]):
        with pytest.raises(cc.UsageError, match="would change the unit"):
            cc.all_reduce(comm, given, "prod")


def test_astropys_masked_arrays_are_refused_like_numpys(comm):
    from astropy.utils.masked import Masked

    with pytest.raises(cc.UsageError, match="lose its mask"):
        cc.all_reduce(comm, Masked(np.arange(2.0), mask=[True, False]))
