"""Who gets past the handshake, with both ends on one reactor."""

import socket
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.comm._bootstrap import handshake
from collectives.comm._bootstrap.reactor import Reactor, read, write

KEY = b"the key"
GREETING_BYTES, PROOF_BYTES = 44, 32


def converse(*sides):
    """Runs `side(sock)` at each end of a connection, and returns their results or errors."""
    outcomes = {}

    def run(side, sock):
        with sock:
            sock.setblocking(False)
            try:
                outcomes[side] = yield from side(sock)
            except OSError as error:
                outcomes[side] = error

    with closing(Reactor()) as reactor:
        for side, sock in zip(sides, socket.socketpair(), strict=True):
            reactor.start(run(side, sock))
        while len(outcomes) < 2:
            reactor.turn()
    return [outcomes[side] for side in sides]


def listener(sock):
    return handshake.answer(sock, KEY, 3)


def test_both_ends_learn_who_the_other_is():
    assert converse(lambda sock: handshake.call(sock, KEY, 5, 3), listener) == [None, 5]
    refusal, _ = converse(lambda sock: handshake.call(sock, KEY, 5, 4), listener)
    assert str(refusal) == "rank 3 is listening there"


@pytest.mark.parametrize("key", [b"", b"another key"])
def test_both_ends_notice_a_wrong_key(key):
    for error in converse(lambda sock: handshake.call(sock, key, 5, 3), listener):
        assert isinstance(error, handshake.WrongKeyError)


def test_a_recorded_call_cannot_be_played_again():
    def record(sock):
        greeting = handshake._new_greeting(5)
        yield from write(sock, greeting)
        proof = handshake._proof(KEY, b"caller", greeting, (yield from read(sock, GREETING_BYTES)))
        yield from write(sock, proof)
        yield from read(sock, PROOF_BYTES)
        return greeting + proof

    def replay(sock):
        yield from write(sock, recording)
        return (yield from read(sock, GREETING_BYTES + PROOF_BYTES))

    recording, caller = converse(record, listener)
    heard, refusal = converse(replay, listener)
    assert caller == 5 and isinstance(refusal, handshake.WrongKeyError)
    assert heard[GREETING_BYTES:] == bytes(PROOF_BYTES)


def test_a_listener_cannot_give_the_callers_proof_back():
    def mirror(sock):
        for nbytes in (GREETING_BYTES, PROOF_BYTES):
            yield from write(sock, (yield from read(sock, nbytes)))

    refusal, _ = converse(lambda sock: handshake.call(sock, KEY, 5, 5), mirror)
    assert isinstance(refusal, handshake.WrongKeyError)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from([b"", b"cc-tcp-1"]),
    st.binary(max_size=200),
    st.sampled_from([listener, lambda sock: handshake.call(sock, KEY, 5, 3)]),
)
def test_arbitrary_bytes_are_refused_after_a_fixed_number(start, rest, side):
    def stranger(sock):
        yield from write(sock, start + rest + bytes(1000))
        with suppress(OSError):
            yield from read(sock, 1000)

    def count_unread(sock):
        with pytest.raises(handshake.HandshakeError):
            yield from side(sock)
        return len(sock.recv(2000))

    _, unread = converse(stranger, count_unread)
    assert len(start + rest) + 1000 - unread <= GREETING_BYTES + PROOF_BYTES


@pytest.mark.parametrize("data", [b"\xff\xff\xff\xff", b"\x02\0\0\0\x01\x02", b"\x01\0\0\0(", b"\0\0\0\0"])
def test_a_message_that_cannot_be_read_is_an_error_of_its_connection(data):
    _, error = converse(lambda sock: write(sock, data), handshake.read_message)
    assert isinstance(error, handshake.HandshakeError)
