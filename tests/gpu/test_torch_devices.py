"""The adapter for torch tensors on other devices, as far as a machine without one can take it.

It copies with torch alone, so a CPU tensor can take the road that an `mps` or `xpu` tensor does.
"""

import numpy as np
import pytest
from support.libraries import LIBRARIES
from support.values import DTYPES, assert_same, random

import collectives as cc

torch = pytest.importorskip("torch")

from collectives._arrays.torch_device import TorchDeviceTensor, allocate  # noqa: E402

lib = LIBRARIES["torch"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_data_goes_out_and_comes_back_through_the_host(dtype, shape):
    first, second = (random(rank, shape, dtype) for rank in range(2))
    x = lib.tensor(first)
    tensor = TorchDeviceTensor(x)
    staged = tensor.read()
    assert_same(staged.owner, first.reshape(-1))
    staged.owner[...] = second.reshape(-1)
    assert_same(lib.numpy(x), first)
    tensor.commit(staged)
    assert_same(lib.numpy(x), second)
    made = tensor.new((2, 5)).source
    assert (made.shape, made.dtype) == ((2, 5), x.dtype)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, 1], torch.conj, lambda x: x.conj().imag])
def test_a_view_is_read_and_written_by_value(view):
    x = lib.tensor(random(0, (4, 3), "complex64"))
    want = x.clone()
    view(want).mul_(2)
    tensor = TorchDeviceTensor(view(x))
    tensor.check_writable("x")
    staged = tensor.read()
    assert_same(staged.owner, lib.numpy(view(x)).reshape(-1))
    np.multiply(staged.owner, 2, out=staged.owner)
    tensor.commit(staged)
    assert torch.equal(x, want)


def test_a_parameter_is_written_as_data():
    x = torch.nn.Parameter(torch.arange(3.0))
    tensor, version = TorchDeviceTensor(x), x._version
    assert tensor.needs_gradients
    staged = tensor.reserve()
    staged.owner[...] = [5, 6, 7]
    tensor.commit(staged)
    assert (x.tolist(), x.is_leaf, x._version) == ([5, 6, 7], True, version + 1)


def test_an_inference_tensor_can_be_written_outside_its_mode():
    with torch.inference_mode():
        tensor = TorchDeviceTensor(torch.zeros(2))
    staged = tensor.reserve()
    staged.owner[...] = [5, 6]
    tensor.commit(staged)
    assert tensor.source.tolist() == [5, 6]


def test_an_expanded_tensor_is_no_target():
    with pytest.raises(cc.UsageError, match="elements overlap"):
        TorchDeviceTensor(torch.ones(1).expand(4)).check_writable("x")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that has no GPU")
def test_gpu_data_for_a_torch_without_gpus_is_refused():
    with pytest.raises(cc.UsageError, match=r"cuda:0.*pass out="):
        allocate((2,), TorchDeviceTensor(torch.ones(1)).dtype, "cuda:0", None)
