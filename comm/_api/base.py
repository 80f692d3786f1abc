"""Errors, dtypes, buffers, counters and the protocol."""

from collectives.comm._base import untaken
from collectives.comm._base.arguments import (
    DEFAULT_HEARTBEAT_TIMEOUT,
    DEFAULT_TIMEOUT,
    LAST_TAG,
    checked_algorithm,
    checked_int,
    checked_rank,
    checked_tag,
    checked_timeout,
)
from collectives.comm._base.buffer import (
    Block,
    Buffer,
    bytes_buffer,
    even_counts,
    host_scratch,
    pinned_scratch,
)
from collectives.comm._base.counters import CopyKind, Entry, Listener, note_copy
from collectives.comm._base.descriptions import described
from collectives.comm._base.device import Device
from collectives.comm._base.dtypes import (
    DTYPES,
    FLOAT32,
    OP_CODES,
    OPAQUE_ID,
    UINT8,
    DType,
    ReduceOp,
    checked_op,
    dtype_named,
    dtype_of,
)
from collectives.comm._base.errors import (
    ECHOES,
    BackendUnavailableError,
    CollectiveTimeoutError,
    DistributedError,
    LaunchError,
    MismatchError,
    PeerLostError,
    UsageError,
    format_error,
    in_call,
    is_from_signal_handler,
    mark_as_outcome,
    may_be_loss,
    name_ranks,
    named,
    say_of_ranks,
    tensor_has_moved,
)
from collectives.comm._base.extension import HAVE_CORE, core, require_core
from collectives.comm._base.future import Future, wait_for_any
from collectives.comm._base.gather import all_gather_values
from collectives.comm._base.gpu_work import GpuWork, spare_captures, stream_for_call, this_call
from collectives.comm._base.last_words import announce
from collectives.comm._base.pool import Bytes, empty_pool
from collectives.comm._base.reduce import reduce_into
from collectives.comm._base.threads import this_thread
from collectives.comm.protocol import Communicator, Envelope, Meanwhile, Timeout
