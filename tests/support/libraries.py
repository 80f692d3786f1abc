"""The array libraries that the suite runs on. Each turns NumPy arrays into its own tensors, and back."""

import numpy as np


class NumPy:
    name = "numpy"

    def tensor(self, array):
        return np.array(array, order="C")

    def numpy(self, tensor):
        assert isinstance(tensor, np.ndarray)
        return tensor


class Torch:
    name = "torch"
    device = "cpu"

    def tensor(self, array):
        import torch

        array = np.array(array, order="C")
        if not array.size:
            return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=self.device)
        raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
        return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(self.device, copy=True)

    def numpy(self, tensor):
        import torch

        assert isinstance(tensor, torch.Tensor)
        assert tensor.device.type == self.device
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return dense.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


class TorchCuda(Torch):
    name = "torch-cuda"
    device = "cuda"


class CuPy:
    name = "cupy"

    def tensor(self, array):
        import cupy

        array = np.array(array, order="C")
        if array.dtype.name.startswith("float8"):  # CuPy has these only as views
            return cupy.asarray(array.view(np.uint8)).view(array.dtype)
        return cupy.asarray(array)

    def numpy(self, tensor):
        import cupy

        assert isinstance(tensor, cupy.ndarray)
        bits = tensor.view(np.uint8) if tensor.dtype.name.startswith("float8") else tensor
        return bits.get().view(tensor.dtype)


LIBRARIES = {library.name: library for library in (NumPy(), Torch(), TorchCuda(), CuPy())}
