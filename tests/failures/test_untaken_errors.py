"""The error of a background call that nobody waits for must not let the job end well."""

import pytest
from scenes import scene

import collectives as cc

FAULTS = {
    "mismatch": "cc.all_reduce(comm, np.ones(2 + comm.rank), async_op=True)",
    "exit": "comm.rank or cc.all_reduce(comm, np.ones(2), async_op=True)",
    "deadline": "comm.rank or cc.barrier(comm, timeout=0.2, async_op=True); time.sleep(3 * comm.rank)",
    "message": "comm.rank or cc.recv(comm, 1, out=np.ones(1), async_op=True); "
    "comm.rank and cc.send(comm, np.ones(2), 0); cc.barrier(comm); cc.poll(comm)",
}
ERRORS = {"exit": "PeerLostError", "deadline": "CollectiveTimeoutError"}


@scene(
    """
    comm = cc.init()
    VARIANT
    """,
    variants=FAULTS,
)
def test_it_is_printed_at_exit_and_fails_the_job(ran, request):
    fault = request.node.callspec.id.partition("-")[0]
    ran.ended_badly(
        "a background call failed, and nobody waited", f"collectives.{ERRORS.get(fault, 'MismatchError')}: "
    )


@scene(
    """
    comm = cc.init()
    cc.recv(comm, 0, out=np.ones(1), async_op=True)
    cc.send(comm, np.ones(2), 0)
    """,
    None,
)
def test_it_fails_a_process_that_is_alone(ran):
    ran.ended_badly("nobody waited", "collectives.MismatchError: recv: rank 0 sent float64[2]")


@scene(
    """
    comm = cc.init()
    if comm.rank == 0:
        cc.barrier(comm, async_op=True)
        try:
            comm.sync()
        except cc.PeerLostError as error:
            say(error)
    """
)
def test_sync_takes_it(ran):
    ran.ended_well(
        "barrier (collective #1): rank 1 has exited. Every rank must make the same collective calls"
    )


def test_testing_run_raises_it_for_any_communicator_of_a_rank():
    def rank(comm):
        cc.all_reduce(comm.split(0), [0] * (1 + comm.rank), async_op=True)

    with pytest.raises(cc.MismatchError, match="ranks disagree"):
        cc.testing.run(2, rank)
