"""What a checked call needs from its communicator, whether that is built in or a user's own."""

from typing import Protocol

from collectives.comm._runtime.progress import ProgressEngine
from collectives.comm.protocol import Timeout


class Control(Protocol):
    """A `ControlPlane`, or a `_ForeignControl` for a user's own communicator."""

    rank: int
    progress: ProgressEngine
    call: str | None  # the name of the collective that is running
    timeout: Timeout  # and its deadline
    calls_made: int

    def check(self, call: str) -> None:
        """Raise unless the communicator can be used."""

    def all_gather(self, blob: bytes) -> list[bytes]: ...

    def describe(self) -> str:
        """The running call, as errors name it."""

    def fail(self, error: BaseException) -> None: ...
