"""A transport between the threads of one process."""

import threading
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any

from collectives.comm._base.wakeup import Wakeup

from .interface import PACKET_TAG, Post, Transport

_ANYONE = -1


class _Transfer:
    def __init__(self, memory: memoryview | None) -> None:
        self.memory = memory  # None once done

    def Test(self) -> bool:
        return self.memory is None

    def Cancel(self) -> None:
        self.memory = None


class Hub:
    """What the ends of one transport share. A rank's wakeup is set when something reaches it."""

    def __init__(self, wakeups: Sequence[Wakeup]) -> None:
        self.wakeups = wakeups
        self.lock = threading.RLock()
        self.unread: dict[tuple[int, int, int], deque[bytes]] = {}
        self.waiting: dict[tuple[int, int, int], deque[_Transfer]] = {}
        self._children: dict[Hashable, tuple[Hub, set[int]]] = {}

    def child(self, key: Hashable, ranks: Sequence[int], rank: int) -> "Hub":
        """The hub that all of `ranks` get when they ask with one key."""
        with self.lock:
            hub, absent = self._children.setdefault(key, (Hub([self.wakeups[r] for r in ranks]), set(ranks)))
            absent.remove(rank)
            if not absent:
                del self._children[key]
            return hub


def _pop(queues: dict[Any, deque[Any]], key: Hashable) -> Any:
    queue = queues.get(key)
    if queue is None:
        return None
    if len(queue) == 1:
        del queues[key]
    return queue.popleft()


class ThreadTransport(Transport):
    name = "threads"
    thread_safe = True
    spins = 0  # nothing can arrive while we hold the GIL

    def __init__(self, hub: Hub, rank: int) -> None:
        self._hub, self.rank, self.size = hub, rank, len(hub.wakeups)
        self._children: Counter[tuple[int, ...]] = Counter()  # how many each list of members has made
        self.isend: Post = self._send
        self.irecv: Post = self._receive

    def _send(self, memory: Any, peer: int, tag: int) -> _Transfer:
        hub, key = self._hub, (_ANYONE if tag == PACKET_TAG else self.rank, peer, tag)
        with hub.lock:
            while transfer := _pop(hub.waiting, key):
                if (target := transfer.memory) is not None:  # else it was cancelled
                    target[: len(memory)] = memory
                    transfer.memory = None
                    break
            else:
                hub.unread.setdefault(key, deque()).append(bytes(memory))
        hub.wakeups[peer].set()
        return _Transfer(None)

    def _receive(self, memory: Any, peer: int, tag: int) -> _Transfer:
        hub, key, view = self._hub, (peer, self.rank, tag), memoryview(memory)
        with hub.lock:
            data = _pop(hub.unread, key)
            if data is None:
                hub.waiting.setdefault(key, deque()).append(transfer := _Transfer(view))
                return transfer
        view[: len(data)] = data
        return _Transfer(None)

    def poll(self, memory: memoryview) -> bool:
        with self._hub.lock:
            unread, key = self._hub.unread, (_ANYONE, self.rank, PACKET_TAG)
            if not (packets := unread.get(key)):
                return False
            memory[: len(packets[0])] = packets[0]
            packets.popleft()
            return True

    def pause(self, seconds: float) -> None:
        self._hub.wakeups[self.rank].wait(max(seconds, 1e-3))

    def split(self, members: Sequence[int]) -> "ThreadTransport | None":
        return self.subgroup(members) if members else None

    def subgroup(self, members: Sequence[int]) -> "ThreadTransport":
        key = tuple(members)
        self._children[key] += 1
        hub = self._hub.child((key, self._children[key]), members, self.rank)
        return ThreadTransport(hub, members.index(self.rank))

    def discard(self) -> None:
        """Unread messages go with the hub."""

    def free(self) -> None:
        """The hub goes with its last transport."""
