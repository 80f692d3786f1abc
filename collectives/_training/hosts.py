"""An all-reduce in two levels: each host's ranks in shared memory, and then one rank for each host."""

from typing import Any

import torch
from torch import Tensor

from collectives._operations.copies import barrier, broadcast
from collectives._operations.reductions import all_reduce
from collectives.comm._api.group import Backend, group_of

_COMPRESSED = (torch.float32, torch.float64)


class ByHost:
    """A `Reduce` for a communicator that spans hosts. Creating it is a collective."""

    def __init__(self, comm: Backend, compress: bool, on_gpu: bool) -> None:
        self._comm, self._compress = comm, compress
        self.leaders = comm.split(0 if comm.local_rank == 0 else None)
        self._hosts_alike = len(set(map(len, group_of(comm).ranks.hosts))) == 1
        # Only a plan that reduces in one step sends bfloat16 as it is; the others widen it.
        self._algorithm = "all_to_all" if compress and not on_gpu else None

    def __call__(self, tensors: Any, op: str) -> None:
        comm = self._comm
        barrier(comm)  # a rank that is missing or has given up shows here, to all the others
        if comm.local_size > 1:
            all_reduce(comm.host, tensors, op)
        if self.leaders:
            with torch.no_grad():
                self._between_hosts(self.leaders, [tensors] if isinstance(tensors, Tensor) else tensors, op)
        if comm.local_size > 1:
            broadcast(comm.host, tensors)

    def _between_hosts(self, leaders: Backend, tensors: list[Tensor], op: str) -> None:
        sent = tensors
        if op == "mean" and not self._hosts_alike:
            sent, op = [each * (self._comm.local_size / self._comm.size) for each in sent], "sum"
        if self._compress:
            sent = [each.bfloat16() if each.dtype in _COMPRESSED else each for each in sent]
        all_reduce(leaders, sent, op, algorithm=self._algorithm)
        for tensor, result in zip(tensors, sent, strict=True):
            if result is not tensor:
                tensor.copy_(result)

    def close(self) -> None:
        if self.leaders:
            self.leaders.close()
