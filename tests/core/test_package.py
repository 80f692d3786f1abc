"""The package's public names, and what importing it loads."""

import inspect
import pickle

import pytest
from support import jobs

import collectives as cc


def test_numpy_users_load_nothing_heavy():
    code = """if True:
        import sys, threading, numpy, collectives as cc
        heavy = {"mpi4py", "torch", "cupy", "rich", "ml_dtypes", "psutil", "matplotlib", "cloudpickle"}
        assert not heavy & set(sys.modules) and threading.active_count() == 1
        assert cc.all_reduce(cc.init(), numpy.ones(2)).tolist() == [1, 1]
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    jobs.run(None, "-c", code)


def test_only_the_intended_names_are_public():
    for name in cc.__all__:
        assert getattr(cc, name).__doc__, name
    assert {name for name in vars(cc) if name[0].isalpha()} - set(cc.__all__) <= {
        *("comm", "topology", "testing", "torch_backend")
    }


@pytest.mark.parametrize("name", ["all_reduce", "scatter", "barrier", "send", "recv"])
def test_functions_with_a_fast_path_look_like_any_other(name):
    function = getattr(cc, name)
    assert function.__name__ == name and inspect.isroutine(function)
    assert next(iter(inspect.signature(function).parameters)) == "comm"
    assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(TypeError, match="comm"):
        function()


def test_pickles_that_name_released_modules_load():
    """As release 0.1.0 wrote them, for a checkpoint that holds its settings."""
    op = b"ccollectives.comm._dtypes\nReduceOp\n(Vmean\ntR."
    envelope = b"ccollectives.comm._protocol\nEnvelope\n(I1\nI2\nVheader\nI3\ntR."
    assert pickle.loads(op) is cc.ReduceOp.MEAN
    assert pickle.loads(envelope) == cc.comm.Envelope(1, 2, "header", 3)
    assert pickle.loads(b"ccollectives.comm._device\nDevice\n.") is cc.Device
    assert pickle.loads(b"ccollectives.comm._inventory\nDeviceInfo\n.") is type(cc.devices()[0])
