from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, Protocol

MOST_INPUTS: int

def reduce(out: Any, inputs: list[Any], dtype: int, op: int, divisor: int, /) -> None: ...
def kernels(select: str = ..., /) -> str: ...
def memfd_create() -> int: ...
def segment_bytes(size: int, slot_bytes: int, /) -> int: ...
def queue_bytes(size: int, capacities: tuple[int, int], /) -> int: ...
def yield_if_cheap() -> None: ...
def set_least_wait(seconds: float, /) -> None: ...
def register_arrays(opaque_numbers: dict[Any, int], take_from_pool: Callable[[int], Any], /) -> None: ...
def register_tensor_types(
    exchange_table: object,
    tensor: type,
    parameter: type,
    is_neg: Callable[[Any], bool],
    is_conj: Callable[[Any], bool],
    requires_grad: Callable[[Any], bool],
    bump_versions: Callable[[Sequence[Any]], object],
    new_tensor: Callable[[Any, tuple[int, ...]], object],
    new_plain_tensor: Callable[[Any, tuple[int, ...]], object],
    forward_ad: dict[str, Any],
    level_name: str,
    /,
) -> None: ...

class _WaitHandler(Protocol):
    def watch(self, call: str | None) -> Callable[[], float]: ...

class Mapping:
    def __init__(self, descriptor: int, nbytes: int, /) -> None: ...

class Segment:
    @property
    def running(self) -> bool: ...
    @property
    def size(self) -> int: ...
    @property
    def round(self) -> int: ...
    def __init__(
        self,
        mapping: Mapping,
        rank: int,
        size: int,
        wait_handler: _WaitHandler,
        /,
        slot_bytes: int,
        one_round_bytes: int,
        uncached_bytes: int,
        pull_bytes: int,
        process: int,  # 0 if no rank may read another's memory
        spins: int,
        oversubscribed: bool,
    ) -> None: ...
    def exchange(  # False if the fingerprints differ. -1 is every sender, or no op
        self,
        fingerprint: int,
        source: Any,
        target: Any,
        sender: int,
        dtype: int,
        op: int,
        cuts: list[int] | None,
        /,
    ) -> bool: ...
    def all_gather(
        self, blob: bytes, /
    ) -> list[bytes] | None: ...  # None if a rank has posted something else
    def relay(self, memory: memoryview, nbytes: int, to_leader: bool, /) -> None: ...
    def region(self, mappings: tuple[Mapping, ...], /) -> Any: ...  # a buffer: this rank's mapping
    def has_posted(self, rank: int, /) -> bool: ...
    def close(self) -> None: ...

class Transfer:
    def Test(self) -> bool: ...
    def Cancel(self) -> None: ...

class Queues:
    def __init__(
        self,
        mapping: Mapping,
        capacities: tuple[int, int],
        host_ranks: list[int],
        local_rank: int,
        size: int,
        process: int,
        isend: Callable[[Any, int, int], Any],  # these two are for the ranks of other hosts
        irecv: Callable[[Any, int, int], Any],
        /,
    ) -> None: ...
    def isend(self, memory: Any, rank: int, tag: int, /) -> Transfer: ...
    def irecv(self, memory: Any, rank: int, tag: int, /) -> Transfer: ...
    def poll(self, memory: memoryview, /) -> bool: ...
    def set_wary(self, is_wary: bool, /) -> None: ...
    def advance(self) -> None: ...
    def discard(self) -> None: ...

class Network:
    changes: int  # a descriptor that turns readable when a connection has been wanted or has ended
    def __init__(
        self,
        size: int,
        /,
        *,
        packet_tag: int,
        agreement_tag: int,
        first_payload_tag: int,
        short_packet_bytes: int,
    ) -> None: ...
    def want(self, id: int, /) -> None: ...
    def connect(self, id: int, descriptor: int, /) -> None: ...  # it takes the descriptor, unless it raises
    def dismiss(self, id: int, /) -> None: ...  # ends the connection, and tells the peer if it can
    def answer_pings(self, listener: int, /) -> None: ...  # it takes the descriptor, which must not block
    def state(self, id: int, /) -> tuple[int, float]: ...  # and for how many seconds it has been silent
    def is_drained(self) -> bool: ...
    def sleep(self, seconds: float, /) -> None: ...  # or until something arrives
    def close(self) -> None: ...  # in a forked child, only its copies of the descriptors

class Channel:
    def __init__(self, network: Network, context: int, ids: list[int], rank: int, /) -> None: ...
    def isend(self, memory: Any, rank: int, tag: int, /) -> Transfer: ...
    def irecv(self, memory: Any, rank: int, tag: int, /) -> Transfer: ...
    def poll(self, memory: memoryview, /) -> bool: ...
    def is_wary(self, rank: int, /) -> bool: ...
    def set_wary(self, is_wary: bool, /) -> None: ...
    def discard(self) -> None: ...
    def close(self) -> None: ...

class Recipe:
    def __init__(
        self,
        *,
        # Of a collective. C adds each call's lengths to the fingerprint.
        fingerprint: int = ...,
        sender: int = ...,  # by default, every rank
        receiver: int = ...,
        dtype: int = ...,
        op: int = ...,  # by default, the parts are joined
        is_cut: bool = ...,
        in_place: bool = ...,
        keeps_version: bool = ...,  # autograd is not told of the write
        for_engines: object = ...,  # what the hook `move` is given
        on_device: object = ...,  # a `DeviceRecipe`, for a GPU's tensors
        # Of a number: the NumPy dtype that it travels as, and so on.
        carrier: Any = ...,
        number_type: type = ...,
        largest_integer: int = ...,
        # Of a message, or a root's tensor: the headers of x and out, without their shapes.
        header: bytes = ...,
        out_header: bytes = ...,
        prototype: Callable[[bytes], Any] = ...,  # gives a tensor of the kind that a header names
        status_type: type = ...,
        receive: Callable[..., Any] = ...,  # finishes a send_recv whose send has begun
        make_handle: Callable[..., Any] = ...,  # given a deferred receive's arguments: its handle in Python
        unpickle: Callable[[bytes], Any] = ...,  # for a message whose prototype is bytes
        note_failure: Callable[[BaseException, int], object] = ...,  # given the error of that, and the source
    ) -> None: ...

class FastPath:
    hooks: Any
    holds: int
    collective_holds: int
    queued: int
    awaiting_turn: int
    worker: int
    is_watched: bool
    piece_bytes: int
    @property
    def running(self) -> int: ...
    @property
    def deferrals(self) -> int: ...
    @property
    def collectives(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def collectives_alone(self) -> int: ...
    @property
    def messages(self) -> int: ...
    def __init__(
        self,
        rank: int,
        size: int,
        queues: Queues | None,
        /,
        *,
        hooks: object,
        spins: int,
        has_device: bool,
        for_collectives: tuple[Any, ...],
        for_messages: tuple[Any, ...],
    ) -> None: ...
    def counters(self) -> list[tuple[str, int, int]]: ...  # each function's name, calls and bytes
    def close(self) -> None: ...

class FastFunction:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        parameters: tuple[str, ...],
        defaults: tuple[Any, ...],
        positional: int,
        judge: Callable[
            ..., Any
        ],  # given all the arguments: a Recipe, None, or NotImplemented if they are wrong
        prepare: Callable[..., Any],  # given the same: the work item
        backend: type,
        /,
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Deferred:
    _fast_path: FastPath
    _result: Any
    _has_ended: bool
    def _run_here(self) -> bool: ...  # these three return whether `_result` is set
    def _run_in_turn(self) -> bool: ...
    def _receive_here(self) -> bool: ...
    def _make_handle(self) -> Any: ...  # a receive's `MessageHandle`; C then leaves the receive alone
    def _take_call(self) -> tuple[str, Callable[..., Any], tuple[Any, ...], CodeType | None, int]: ...
