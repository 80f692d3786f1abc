from types import SimpleNamespace

from collectives.comm._runtime.packets import CONTROL, FRONT
from collectives.comm._runtime.point_to_point import PointToPoint
from collectives.comm._runtime.progress import ProgressEngine


def test_a_poll_ends_although_packets_keep_coming():
    def next_packet(memory):
        assert len(heard) < 100_000, "the poll goes on for ever"
        FRONT.pack_into(memory, 0, CONTROL, 1, 0, 0, 0, 0)
        return True

    heard = []
    transport = SimpleNamespace(size=2, poll=next_packet, set_wary=lambda is_wary: None)
    PointToPoint(transport, ProgressEngine(), lambda *message: heard.append(message), print).poll()
    assert heard
