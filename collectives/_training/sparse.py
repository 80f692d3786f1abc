"""Averaging of sparse gradients: every rank gets all ranks' entries, and adds them up."""

import torch
from torch import Tensor

from collectives._operations.shards import all_gather
from collectives.comm._api.base import Communicator

from .tensors import gradient_dtype
from .weighting import Scaling


@torch.no_grad()
def average_sparse(comm: Communicator, parameter: Tensor, sparse_dim: int, scaling: Scaling) -> None:
    """The result has the entries that any rank with data has, which are the rows that SparseAdam updates."""
    dtype = gradient_dtype(parameter)
    wide = torch.promote_types(dtype, torch.float32)
    if parameter.grad is not None and scaling.factor:
        mine = parameter.grad.to(wide).coalesce()
        indices, values = mine.indices().T, mine.values() * scaling.factor
    else:
        indices = torch.empty((0, sparse_dim), dtype=torch.int64, device=parameter.device)
        values = torch.empty((0, *parameter.shape[sparse_dim:]), dtype=wide, device=parameter.device)
    indices, values = all_gather(comm, indices), all_gather(comm, values)
    total = torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False).coalesce()
    total.values().div_(scaling.divisor * (comm.size if scaling.op == "mean" else 1))
    parameter.grad = total.to(dtype)
