"""A back end that follows docs/back-ends.md. Its ranks are threads, and it imports only public names."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from collectives import CollectiveTimeoutError
from collectives.comm import Envelope

TIMEOUT = 20.0


class Group:
    """What the ranks of one communicator share. `changed` guards the inboxes, and `gate` the posts."""

    def __init__(self, size):
        self.size = size
        self.gate = threading.Barrier(size)
        self.posts = [None] * size
        self.changed = threading.Condition()
        self.inboxes = [[] for _ in range(size)]


class OwnCommunicator:
    """One rank of a group. Whatever it hands to a peer is a copy, so its own buffers are free at once."""

    def __init__(self, group, rank):
        self.rank = rank
        self.size = group.size
        self._group = group

    def all_reduce(self, source, target, op, algorithm):
        self._fold(target, self._share(source.copy()), op)

    def broadcast(self, buffer, root, algorithm):
        posts = self._share(buffer.copy() if self.rank == root else None)
        if self.rank != root:
            buffer.assign(posts[root])

    def reduce_scatter(self, source, target, counts, op, algorithm):
        start = sum(counts[: self.rank])
        parts = [whole.slice(start, start + counts[self.rank]) for whole in self._share(source.copy())]
        self._fold(target, parts, op)

    def all_gather(self, source, target, counts, algorithm):
        for part, count, stop in zip(self._share(source.copy()), counts, accumulate(counts), strict=True):
            target.slice(stop - count, stop).assign(part)

    def exchange(self, sends, recvs):
        posts = self._share([(peer, buffer.copy()) for peer, buffer in sends])
        arrived = [[data for peer, data in post if peer == self.rank] for post in posts]
        for peer, buffer in recvs:
            buffer.assign(arrived[peer].pop(0))
        assert not any(arrived), "a send has no receive"

    def send(self, header, data, dest, tag, meanwhile):
        message = Envelope(self.rank, tag, header, data.nbytes), data.memory().copy()
        with self._group.changed:
            self._group.inboxes[dest].append(message)
            self._group.changed.notify_all()
        if meanwhile is not None:
            meanwhile()

    def recv(self, source, tag, accept, timeout):
        inbox = self._group.inboxes[self.rank]

        def matches():
            return [
                index
                for index, (envelope, _) in enumerate(inbox)
                if source in (None, envelope.source) and tag in (None, envelope.tag)
            ]

        with self._group.changed:
            found = self._group.changed.wait_for(matches, TIMEOUT if timeout is ... else timeout)
            if not found:
                raise CollectiveTimeoutError(f"recv: no message from {source} with tag {tag}")
            envelope, data = inbox[found[0]]
            buffer = accept(envelope)
            if buffer is not None:
                buffer.memory()[:] = data
                del inbox[found[0]]
        return envelope

    def barrier(self, timeout):
        try:
            self._group.gate.wait(TIMEOUT if timeout is ... else timeout)
        except threading.BrokenBarrierError:
            raise CollectiveTimeoutError("a rank did not arrive") from None

    def sync(self):
        """Every method has finished its work when it returns."""

    def split(self, color, key=0):
        wishes = self._share((color, key))
        members = [rank for rank in range(self.size) if wishes[rank][0] == color]
        members.sort(key=lambda rank: wishes[rank][1])
        groups = self._share(Group(len(members)))
        return None if color is None else OwnCommunicator(groups[members[0]], members.index(self.rank))

    def close(self):
        """There is nothing to free."""

    def _share(self, value):
        """Return every rank's value. The second barrier keeps the posts until all have read them."""
        self._group.posts[self.rank] = value
        self.barrier(...)
        posts = list(self._group.posts)
        self.barrier(...)
        return posts

    def _fold(self, target, inputs, op):
        target.fold(inputs, op, self.size if op == "mean" else 1)


def run(size, function):
    """Call `function(comm)` on `size` threads, and return the results in rank order."""
    group = Group(size)
    errors = []

    def main(rank):
        try:
            return function(OwnCommunicator(group, rank))
        except BaseException as error:
            # The first error is the cause. Breaking the gate releases the ranks that wait for this one.
            errors.append(error)
            group.gate.abort()

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(main, range(size)))
    if errors:
        raise errors[0]
    return results
