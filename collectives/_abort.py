"""abort."""

from typing import NoReturn

from collectives.comm._api.backends import abort_job
from collectives.comm._api.base import Communicator, UsageError, checked_int, named
from collectives.comm._api.group import queue_of


def abort(comm: Communicator, status: int = 1) -> NoReturn:
    """End every rank of the job, and not only those of `comm`, with that exit status. One rank calls it.

    `comm` may have failed or been closed. On the no-op communicator it raises SystemExit, and in `spawn` and
    `testing.run` their caller gets a DistributedError.
    """
    queue_of(comm, "abort")  # refuses what is no communicator
    try:
        abort_job(comm, checked_int("status", status, 0, 255))
    except UsageError as error:
        raise named("abort", error) from None
