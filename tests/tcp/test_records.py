"""The framing of the TCP transport: two networks in one process, with the test as the wire between them."""

import os
import random
import socket
import struct
import time
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.comm._base.extension import HAVE_CORE, core

pytestmark = pytest.mark.skipif(not HAVE_CORE, reason="needs the C core")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

PACKET, AGREEMENT, DATA, PAYLOAD = 0, 1, 2, 16
WANTED, CONNECTED, LEFT, BROKEN, DISMISSED = 1, 2, 3, 4, 5
HEAD = struct.Struct("<QIHBB")  # the context, the length, the tag, the kind, and whether the sender is wary
LONG = 3 << 20  # more than a socket takes at once


class Pair:
    """Ranks 0 and 1. `carry` moves their bytes, in pieces of any length."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        tags = {"packet_tag": PACKET, "agreement_tag": AGREEMENT, "first_payload_tag": PAYLOAD}
        self.networks = [core.Network(2, **tags, short_packet_bytes=100) for _ in range(2)]
        self.wires, self._in_flight = [], [b"", b""]

    def connect(self):
        for rank, network in enumerate(self.networks):
            inner, outer = socket.socketpair()
            outer.setblocking(False)
            network.connect(1 - rank, inner.detach())
            self.wires.append(outer)
        return self

    def channels(self, context=7):
        return [core.Channel(network, context, [0, 1], rank) for rank, network in enumerate(self.networks)]

    def carry(self):
        for rank in (0, 1):
            with suppress(BlockingIOError):
                self._in_flight[rank] = self._in_flight[rank] or self.wires[rank].recv(1 << 18)
                piece = self._in_flight[rank][: self.random.choice([1, 7, 16, 17, 1000, 1 << 18, 1 << 18])]
                self._in_flight[rank] = self._in_flight[rank][self.wires[1 - rank].send(piece) :]
        for network in self.networks:
            network.sleep(0)

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.carry()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (*self.networks, *self.wires):
            each.close()


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).bytes(nbytes)


def next_packet(pair, channel, nbytes):
    memory = bytearray(nbytes)
    pair.until(lambda: channel.poll(memoryview(memory)))
    return memory


transfers = st.tuples(
    st.integers(0, 1),
    st.integers(0, 1),
    st.sampled_from([PACKET, AGREEMENT, DATA, PAYLOAD, PAYLOAD + 1]),
    st.sampled_from([0, 1, 15, 16, 17, 5000, 16_368, 16_384, 70_000, 262_143, 262_144, 400_000]),
)


@seeded
@given(st.lists(transfers, max_size=12), st.integers())
def test_every_transfer_gets_its_own_bytes_however_they_are_cut(planned, seed):
    with Pair(seed).connect() as pair:
        channels = [pair.channels(context) for context in (7, 8)]
        sends, receives, packets, started = [], [], [], []
        for number, (sender, which, tag, nbytes) in enumerate(planned):
            data, ends = noise(nbytes, number), channels[which]
            sends.append((ends[sender].isend, data, 1 - sender, tag))
            if tag == PACKET:
                packets.append((ends[1 - sender], data))
            else:
                room = bytearray(nbytes + 100 * (tag == AGREEMENT))
                receives.append((ends[1 - sender].irecv, room, sender, tag, data))
        expected = [(room, data) for _, room, _, _, data in receives]
        while waiting := [each for each in (sends, receives) if each]:
            post, memory, peer, tag, *_ = pair.random.choice(waiting).pop(0)
            started.append(post(memory, peer, tag))
            for _ in range(pair.random.choice([0, 0, 1, 5])):
                pair.carry()
        pair.until(lambda: all(each.Test() for each in started))
        assert all(room == data.ljust(len(room), b"\0") for room, data in expected)
        assert all(next_packet(pair, channel, len(data)) == data for channel, data in packets)
        assert not any(end.poll(memoryview(bytearray(8))) for ends in channels for end in ends)


heads = st.builds(
    HEAD.pack,
    st.sampled_from([7, 9]),
    st.integers(0, 40) | st.integers(0, 2**32 - 1),
    st.sampled_from([PACKET, DATA, PAYLOAD, 65535]),
    st.integers(0, 7),
    st.integers(0, 2),
)


@settings(seeded, max_examples=300)
@given(st.lists(heads | st.binary(max_size=60), max_size=8).map(b"".join))
def test_arbitrary_bytes_stay_inside_the_memory_of_receives(data):
    with Pair().connect() as pair:
        channel, memory = pair.channels()[0], bytearray(64)
        view = memoryview(memory)
        receives = [channel.irecv(view[:8], 1, DATA), channel.irecv(view[16:24], 1, PAYLOAD)]
        pair.wires[0].sendall(data)
        pair.wires[0].shutdown(socket.SHUT_WR)
        while channel.poll(view[32:40]) or pair.networks[0].state(1)[0] == CONNECTED:
            pass
        assert not any(memory[8:16] + memory[24:32] + memory[40:]), receives


@pytest.mark.parametrize(
    "head",
    [
        (7, 0, DATA, 0, 0),
        (7, 0, DATA, 9, 0),
        (7, 2**31, DATA, 1, 0),
        (7, LONG, PACKET, 1, 0),
        (7, 1, 0, 4, 0),
    ],
)
def test_an_impossible_head_ends_the_connection(head):
    with Pair().connect() as pair:
        pair.wires[0].sendall(HEAD.pack(*head))
        pair.networks[0].sleep(0)
        assert pair.networks[0].state(1)[0] == BROKEN


@pytest.mark.parametrize("peer", [-1, 0, 2])
def test_a_transfer_with_no_other_rank_is_refused(peer):
    with Pair().connect() as pair:
        channel = pair.channels()[0]
        for post in (channel.isend, channel.irecv):
            with pytest.raises(ValueError, match=f"8 bytes between ranks 0 and {peer}"):
                post(bytearray(8), peer, DATA)


def test_traffic_waits_for_its_connection_and_its_channel():
    with Pair() as pair:
        sender = core.Channel(pair.networks[0], 7, [0, 1], 0)
        sends = [sender.isend(data, 1, PACKET) for data in (b"first", b"other")]
        assert pair.networks[0].state(1)[0] == WANTED and not sends[0].Test()
        pair.connect()
        for _ in range(100):
            pair.carry()
        receiver = core.Channel(pair.networks[1], 7, [0, 1], 1)
        assert [next_packet(pair, receiver, 5) for _ in sends] == [b"first", b"other"]


def test_a_payload_stays_at_its_sender_until_it_is_asked_for():
    with Pair().connect() as pair:
        sender, receiver = pair.channels()
        send = sender.isend(b"payload", 1, PAYLOAD)
        for _ in range(100):
            pair.carry()
        assert not send.Test()
        receive = receiver.irecv(room := bytearray(7), 0, PAYLOAD)
        pair.until(lambda: send.Test() and receive.Test())
        assert room == b"payload"


@pytest.mark.parametrize("way", ["wary", "cancelled", "dropped"])
def test_memory_that_is_taken_back_never_arrives_changed_before_the_packet_that_says_so(way):
    with Pair().connect() as pair:
        (sender, receiver), data = pair.channels(), [bytearray(noise(LONG, seed)) for seed in (0, 1)]
        rooms = [bytearray(LONG) for _ in data]
        receives = [receiver.irecv(room, 0, PAYLOAD) for room in rooms]
        sends = [sender.isend(each, 1, PAYLOAD) for each in data]
        pair.until(lambda: any(rooms[0][:16]))
        assert not sends[0].Test()
        {
            "wary": lambda: sender.set_wary(True),
            "cancelled": sends[0].Cancel,
            "dropped": lambda: sends.pop(0),
        }[way]()
        sends.append(sender.isend(b"cancel", 1, PACKET))
        for each in data:
            each[:] = bytes(LONG)
        assert next_packet(pair, receiver, 6) == b"cancel"
        assert rooms[0] == noise(LONG, 0) and not receives[1].Test()


def test_the_rest_of_a_cancelled_receive_is_skipped():
    with Pair().connect() as pair:
        sender, receiver = pair.channels()
        receive = receiver.irecv(room := bytearray(LONG), 0, PAYLOAD)
        sends = [sender.isend(noise(LONG), 1, PAYLOAD)]
        pair.until(lambda: any(room[:16]))
        receive.Cancel()
        sends.append(sender.isend(b"next", 1, PACKET))
        assert next_packet(pair, receiver, 4) == b"next"
        assert not any(room[-16:])


def test_a_wary_rank_says_so_to_the_sender_of_a_long_packet():
    with Pair().connect() as pair:
        sender, receiver = pair.channels()
        receiver.set_wary(True)
        sends = [sender.isend(noise(101), 1, PACKET)]
        pair.until(lambda: sender.is_wary(1))
        receiver.set_wary(False)
        sends.append(receiver.isend(b"", 0, PACKET))
        pair.until(lambda: not sender.is_wary(1))


@pytest.mark.parametrize("state", [LEFT, DISMISSED])
def test_a_peer_that_hangs_up_says_why_and_its_last_packet_is_kept(state):
    with Pair().connect() as pair:
        sender, receiver = pair.channels()
        assert sender.isend(b"last", 1, PACKET).Test()
        pair.networks[0].close() if state == LEFT else pair.networks[0].dismiss(1)
        pair.wires[1].sendall(pair.wires[0].recv(1000))
        pair.networks[1].sleep(0)
        assert pair.networks[1].state(0)[0] == state
        assert receiver.poll(memoryview(last := bytearray(4))) and last == b"last"
        assert not receiver.irecv(bytearray(4), 0, DATA).Test()


def test_pings_are_answered_until_the_network_closes():
    with Pair() as pair:
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        listener.setblocking(False)
        pair.networks[0].answer_pings(descriptor := listener.detach())
        for _ in range(3):
            with socket.create_connection(address, timeout=60) as ping:
                assert ping.recv(1) == b""
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
