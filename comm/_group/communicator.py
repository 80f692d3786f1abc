"""The public face of a `RankGroup`: the `Communicator` protocol, and the attributes that users read."""

from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from collectives.comm._base.buffer import Buffer
from collectives.comm._base.dtypes import ReduceOp
from collectives.comm._base.errors import UsageError
from collectives.comm.protocol import Accept, Envelope, Meanwhile, Timeout, Transfers

from .group import RankGroup
from .misuse import buffers_only
from .stats import stats
from .work_queue import WorkItem

if TYPE_CHECKING:
    from collectives.topology import Topology


class Backend:
    """A built-in `Communicator`. A subclass only chooses the parts of its group, which has all the state."""

    backend: str
    _follows = False  # see `follow`

    def __init__(self, group: RankGroup) -> None:
        self._group, self._control, self._engines = group, group.control, group.engines
        self._fast_path = group.fast_path  # the C core looks here
        self._host: Any = communicator_for(type(self), group.host) if group.host else None
        ranks = group.ranks
        self.rank, self.size, self.device = ranks.rank, ranks.size, ranks.me.device
        self.local_rank, self.local_size = ranks.neighbours.index(ranks.rank), len(ranks.neighbours)

    @property
    def host(self) -> Self:
        """The communicator of this host's ranks. It closes with this one."""
        host: Self = self._host or self
        return host

    @property
    def topology(self) -> "Topology":
        return self._engines.topology

    @buffers_only
    def all_reduce(self, source: Buffer, target: Buffer, op: ReduceOp, algorithm: str | None = None) -> None:
        self._control.step(self._engines.choose(algorithm, source).all_reduce, source, target, op)

    @buffers_only
    def broadcast(self, buffer: Buffer, root: int, algorithm: str | None = None) -> None:
        self._control.step(self._engines.choose(algorithm, buffer).broadcast, buffer, root)

    @buffers_only
    def reduce_scatter(
        self,
        source: Buffer,
        target: Buffer,
        counts: Sequence[int],
        op: ReduceOp,
        algorithm: str | None = None,
    ) -> None:
        self._control.step(self._engines.choose(algorithm, source).reduce_scatter, source, target, counts, op)

    @buffers_only
    def all_gather(
        self, source: Buffer, target: Buffer, counts: Sequence[int], algorithm: str | None = None
    ) -> None:
        self._control.step(self._engines.choose(algorithm, source).all_gather, source, target, counts)

    @buffers_only
    def exchange(self, sends: Transfers, recvs: Transfers) -> None:
        self._engines.exchange(sends, recvs)

    @buffers_only
    def send(self, header: bytes, data: Buffer, dest: int, tag: int, meanwhile: Meanwhile = None) -> None:
        self._engines.messages.send(header, data, dest, tag, meanwhile)

    @buffers_only
    def recv(self, source: int | None, tag: int | None, accept: Accept, timeout: Timeout = ...) -> Envelope:
        return self._engines.messages.recv(
            source, tag, accept, self._group.timeout if timeout is ... else timeout
        )

    def barrier(self, timeout: Timeout = ...) -> None:
        self._group.queue.run("barrier", lambda: WorkItem({}, lambda piggybacks: None, timeout=timeout))

    def sync(self) -> None:
        """Wait for this rank's background calls and GPU work, and raise an error that nobody took."""
        self._group.sync()

    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Collective: a communicator for each color, ordered by key and then by rank. None opts out."""
        group = self._group.split(color, key)
        return communicator_for(type(self), group) if group else None

    def shrink(self) -> Self:
        """Collective among the ranks that are left: a new communicator of those, in their old order.

        Only a job without MPI can outlive a rank. In any other, it is one of all the ranks.
        """
        if self._group.endpoint.failure:
            raise UsageError(
                f"shrink: a failed communicator can shrink only if its ranks have met over TCP, and this one "
                f'is on "{self.backend}". {self._group.endpoint.failure}'
            )
        self._group.check("shrink")
        return cast(Self, self.split(0, self.rank))

    def stats(self, *, gather: bool = False) -> dict[str, Any]:
        """This rank's calls, bytes, failures and paths on this communicator, and the process's pool.

        With `gather` it is collective, and "ranks" lists the same for every rank, with memory and load.
        """
        return stats(self._group, gather)

    def close(self) -> None:
        """Finish background work and leave, without waiting for the peers to close. Receives whose messages
        have not come are dropped. It raises an error of a background call that nobody took."""
        self._group.close()

    def _fail(self, error: BaseException) -> None:
        """The C core calls this when a signal handler raises just after a collective."""
        self._group.fail(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._group.close_after(error)

    def __reduce__(self) -> Any:
        raise UsageError(
            "a communicator cannot be pickled or copied: it belongs to one rank. "
            "Give a worker process or a checkpoint `comm.rank` and `comm.size` instead"
        )

    def __repr__(self) -> str:
        endpoint = self._group.endpoint
        state = " (failed)" if endpoint.failure else " (closed)" if endpoint.closed else ""
        return f"<{type(self).__name__}: rank {self.rank} of {self.size} on {self.device}{state}>"


B = TypeVar("B", bound=Backend)


def communicator_for(kind: type[B], group: RankGroup) -> B:
    """A communicator of that class round an existing group. Its constructor would make a new group."""
    comm = kind.__new__(kind)
    Backend.__init__(comm, group)
    return comm


def follow(comm: Backend, group: RankGroup) -> None:
    """Make `comm` the face of another group, as when a job's members have changed."""
    Backend.__init__(comm, group)
    comm._follows = True


def follows_membership(comm: object) -> bool:
    """If so, whatever is built on it must be built again when its group changes."""
    return isinstance(comm, Backend) and comm._follows


def group_of(comm: Backend) -> RankGroup:
    return comm._group
