"""The communicator, its work queue and its handles."""

from collectives.comm._engines.shared_memory import NO_CORE, SWITCHED_OFF
from collectives.comm._group.agreement import (
    COUNTS,
    DTYPE,
    SHAPE,
    Signature,
    call_site,
    fingerprint_of,
    format_tensor,
)
from collectives.comm._group.communicator import Backend, communicator_for, follows_membership, group_of
from collectives.comm._group.foreign import queue_of
from collectives.comm._group.group import TopologySource
from collectives.comm._group.guard import Attempt
from collectives.comm._group.handles import EndedHandle, Handle, JointHandle, wait_all, wait_any
from collectives.comm._group.patterns import NOTHING, Pattern, move, only
from collectives.comm._group.stats import own_gpu
from collectives.comm._group.work_queue import WorkItem, WorkQueue
from collectives.comm._group.worker import Worker
from collectives.comm._runtime.packets import EAGER_BYTES
from collectives.comm._runtime.progress import PROGRESS, Polled
from collectives.comm._runtime.waiting import wait_for_stream
