from collections.abc import Callable, Sequence
from typing import Any, Protocol

MOST_INPUTS: int

def reduce(out: Any, inputs: list[Any], dtype: int, op: int, divisor: int, /) -> None: ...
def kernels(select: str = ..., /) -> str: ...
def memfd_create() -> int: ...
def segment_bytes(size: int, slot_bytes: int, /) -> int: ...
def register_dtype(type_number: int, dtype: int, /) -> None: ...
def register_tensor_types(
    exchange_table: object,
    tensor: type,
    parameter: type,
    is_neg: Callable[[Any], bool],
    is_conj: Callable[[Any], bool],
    requires_grad: Callable[[Any], bool],
    bump_versions: Callable[[Sequence[Any]], object],
    new_tensor: Callable[[Any, tuple[int, ...]], object],
    forward_ad: dict[str, Any],
    level_name: str,
    /,
) -> None: ...

class _WaitHandler(Protocol):
    def watch(self, call: str | None) -> Callable[[], float]: ...
    def fail(self, error: BaseException) -> None: ...

class Mapping:
    def __init__(self, descriptor: int, nbytes: int, /) -> None: ...

class Segment:
    holds: int
    @property
    def running(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def round(self) -> int: ...
    def __init__(
        self,
        mapping: Mapping,
        rank: int,
        size: int,
        slot_bytes: int,
        one_round_bytes: int,
        uncached_bytes: int,
        spins: int,
        oversubscribed: bool,
        wait_handler: _WaitHandler,
        /,
    ) -> None: ...
    def run(
        self,
        call: int,
        source: Any,
        target: Any,
        dtype: int,
        op: int,
        root: int,
        offsets: list[int] | None,
        /,
    ) -> bool: ...
    def all_gather(self, blob: bytes, /) -> list[bytes]: ...
    def region(self, mappings: tuple[Mapping, ...], /) -> Any: ...  # a buffer: this rank's mapping
    def has_posted(self, rank: int, /) -> bool: ...
    def counters(self) -> list[tuple[int, int]]: ...
    def close(self) -> None: ...

class FastPathFunction:
    def __init__(
        self, function: Callable[..., Any], name: str, call: int, backend: type, ops: dict[str, int], /
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
