"""A communicator's methods, called as if they were the operations of the same names."""

import inspect

import numpy as np
import pytest

import collectives as cc

#: Each mistake, and the function that its error must point to.
MISTAKES = {
    "send(x, dest=1)": "send",
    "send(x, 1)": "send",
    "send(x, 1, 0, None)": "send",
    "send(b'text', 1, tag=0)": "send",
    "send(x=x, dest=1)": "send",
    "send(data=x, dest=1)": "send",
    "recv()": "recv",
    "recv(0)": "recv",
    "recv(source=0, tag=0)": "recv",
    "recv(0, 0, x)": "recv",
    "recv(0, out=x)": "recv",
    "broadcast(x)": "broadcast",
    "broadcast(x, 0, None)": "broadcast",
    "broadcast(None, root=0)": "broadcast",
    "broadcast(buffer=x, root=0)": "broadcast",
    "all_reduce(x)": "all_reduce",
    "all_reduce(3, op='sum')": "all_reduce",
    "all_reduce(x, x, 'sum', None)": "all_reduce",
    "reduce_scatter(x, 'sum')": "reduce_scatter",
    "reduce_scatter(x, x[:2], [2, 2], 'sum')": "reduce_scatter",
    "all_gather(x)": "all_gather",
    "all_gather(x[:2], x, [2, 2], None)": "all_gather",
    "exchange(x)": "all_to_all",
    "exchange(x, x)": "all_to_all",
    "exchange([x, x], [x, x])": "all_to_all",
    "exchange([1, 2], recvs=[1, 2])": "all_to_all",
    "exchange([], [(1, x)])": "all_to_all",
}
METHODS = sorted({mistake.partition("(")[0] for mistake in MISTAKES})


@pytest.mark.parametrize(("mistake", "function"), MISTAKES.items(), ids=MISTAKES)
def test_the_error_points_to_the_function_and_the_communicator_goes_on(mistake, function):
    def job(comm):
        x = np.arange(4.0)
        if comm.rank == 0:
            with pytest.raises(cc.UsageError, match=rf"cc\.{function}\(comm, "):
                eval(f"comm.{mistake}")
        return cc.all_reduce(comm, x).tolist()

    assert cc.testing.run(2, job) == [[0, 2, 4, 6]] * 2


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("backend", [cc.NoOpCommunicator, cc.MPICommunicator, cc.NCCLCommunicator])
def test_every_back_end_refuses_a_tensor_and_keeps_the_protocols_parameters(backend, name):
    method = getattr(backend, name)
    with pytest.raises(cc.UsageError, match=rf"comm\.{name} .* call cc\."):
        method(backend.__new__(backend), np.ones(2))
    assert [*inspect.signature(method).parameters] == [
        *inspect.signature(getattr(cc.Communicator, name)).parameters
    ]


def test_buffers_may_be_passed_by_keyword():
    from collectives.comm._base.buffer import bytes_buffer

    with cc.init() as comm:
        received = bytearray(2)
        comm.send(header=b"head", data=bytes_buffer(b"ab"), dest=0, tag=1)
        envelope = comm.recv(source=0, tag=1, accept=lambda _: bytes_buffer(received))
    assert (envelope.header, received) == (b"head", b"ab")
