"""What torch asks a process group about itself. Its own groups get the answers from a C++ back end."""

# mypy: disable-error-code="override"

from datetime import timedelta
from types import SimpleNamespace
from typing import Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from collectives.comm._api.group import Backend, group_of

from ._names import DEVICES, NAME


class Identity(dist.ProcessGroup):
    """It is its own back end on every device."""

    supports_splitting = True
    supports_coalescing = supports_time_estimate = False

    def __init__(self, comm: Backend, store: Store, name: str, description: str) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self._comm, self._rank_group, self._store = comm, group_of(comm), store
        self._name, self._description = name, description
        self._collectives_started = 0

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(name) for name in DEVICES]

    def _get_backend(self, device: torch.device) -> Self:
        return self

    def get_backend(self, device: torch.device) -> Self:
        return self

    def eager_connect_single_device(self, device: torch.device) -> None:
        """torch calls it for a `device_id`. The ranks have connected already."""

    @property
    def options(self) -> SimpleNamespace:
        seconds = self._rank_group.timeout
        return SimpleNamespace(_timeout=timedelta(seconds=seconds) if seconds else dist.default_pg_timeout)

    def get_group_store(self) -> Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives_started

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
