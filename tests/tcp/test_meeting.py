"""Ranks that are started one by one, with the right settings and with wrong ones."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest
from support import jobs

import collectives as cc
from collectives.comm._bootstrap.addresses import Address, avoid_pacing, is_same_user
from collectives.comm._bootstrap.meeting import meet
from collectives.comm._bootstrap.seat import Seat
from collectives.comm._bootstrap.witness import Card

RANK = """
import os, sys, time
import collectives as cc
{before}
try:
    with cc.init("tcp", {arguments}) as comm:
        {inside}
        print(comm.backend, comm.rank, comm.size, cc.all_reduce(comm, comm.rank + 1))
except cc.DistributedError as error:
    ranks = getattr(error, "missing_ranks", None) or getattr(error, "lost_ranks", "")
    print(f"{{type(error).__name__}}: {{error}}", ranks)
"""
WAIT_FOR_GO = "open('in', 'w').close(); [time.sleep(0.01) for _ in iter(lambda: os.path.exists('go'), True)]"


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


class Ranks:
    def __init__(self, folder, port):
        self.folder, self.port, self.started = folder, port, []

    def start(self, rank, size=2, host="127.0.0.1", secret="", timeout=60, before="", inside="", **env):
        arguments = f"address='{host}:{self.port}', rank={rank}, size={size}, timeout={timeout}"
        source = RANK.format(before=before, arguments=arguments, inside=inside)
        env |= {"COLLECTIVES_SECRET": secret, "MPI4PY_LIBMPI": "no-such-library"}
        self.started.append(jobs.start(None, "-c", source, env=env, cwd=self.folder))
        return self.started[-1]


@pytest.fixture
def ranks(tmp_path):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        reserved.bind(("127.0.0.1", 0))
        yield (ranks := Ranks(tmp_path, reserved.getsockname()[1]))
    for process in ranks.started:
        process.kill()
        process.communicate()


def said(process):
    done = jobs.finish(process)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def sockets_of(process, status):
    return [each for each in psutil.Process(process.pid).net_connections("tcp") if each.status == status]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def wait_until_seated(guest):
    """It opens its listeners just before it asks for its seat."""
    eventually(lambda: len(sockets_of(guest, psutil.CONN_LISTEN)) == 2)
    time.sleep(0.2)


@pytest.mark.parametrize(
    ("host", "secret"),
    [
        ("localhost", ""),
        ("127.0.0.1", "s"),
        pytest.param("[::1]", "", marks=pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")),
    ],
)
def test_ranks_meet_in_any_order_and_listen_only_on_loopback(ranks, host, secret):
    two = ranks.start(2, 3, host, secret)
    zero = ranks.start(0, 3, host, secret)
    wait_until_seated(two)
    listening = [each.laddr.ip for process in (zero, two) for each in sockets_of(process, psutil.CONN_LISTEN)]
    assert listening == ["::1" if ":" in host else "127.0.0.1"] * 5
    one = ranks.start(1, 3, host, secret)
    assert [said(each) for each in (zero, one, two)] == [f"tcp {rank} 3 6" for rank in range(3)]


OTHER_VERSION = "import collectives.comm._base.version as v; v.VERSION = '99.1'"
MISFITS = [
    ({"secret": "wrong"}, "has another secret than rank 2. Set COLLECTIVES_SECRET"),
    ({"secret": ""}, "has another secret than rank 2"),
    ({"rank": 1}, "two processes claim to be rank 1"),
    ({"rank": 0}, "Address already in use. Another program has the port, or another process is rank 0 too"),
    ({"size": 4}, "rank 2 was told that the job's size is 4, and rank 0 that it is 3"),
    ({"rank": 3, "size": 4}, "size is 4"),
    ({"before": OTHER_VERSION}, "rank 2 has version 99.1 of tensor-collectives, and rank 0 has "),
    (
        {"before": "os.environ['COLLECTIVES_INTERFACE'] = 'nic9'"},
        "'nic9', but the interfaces of this host are lo",
    ),
]


def test_only_the_rank_that_does_not_fit_gets_the_error(ranks):
    zero, one = (ranks.start(rank, 3, secret="right") for rank in (0, 1))
    wait_until_seated(one)
    misfits = [ranks.start(**{"rank": 2, "size": 3, "secret": "right"} | how) for how, _ in MISFITS]
    for process, (_, words) in zip(misfits, MISFITS, strict=True):
        assert (text := said(process)).startswith("LaunchError: init: ") and words in text, text
    two = ranks.start(2, 3, secret="right\r\n", COLLECTIVES_INTERFACE="lo")
    assert [said(each) for each in (zero, one, two)] == [f"tcp {rank} 3 6" for rank in range(3)]


def test_a_secret_is_checked_even_if_rank_0_has_none_and_its_deadline_tells_of_that(ranks):
    refused = ranks.start(1, secret="mine")
    zero = ranks.start(0, timeout=5)
    assert "has another secret" in said(refused)
    assert said(zero) == (
        "CollectiveTimeoutError: init: rank 1 did not call it within 5 s. "
        "A process was turned away: its COLLECTIVES_SECRET differs. [1]"
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_without_a_secret_another_user_cannot_join(ranks):
    zero = ranks.start(0)
    load_first = "cc.init('tcp').close(); import encodings.idna; os.seteuid(65534)"
    assert "another user is listening at" in said(ranks.start(1, before=load_first))
    unchecked = "; import collectives.comm._bootstrap.addresses as a; a.is_same_user = lambda sock: True"
    assert said(ranks.start(1, before=load_first + unchecked)).startswith("PeerLostError")
    assert [said(each) for each in (ranks.start(1), zero)] == ["tcp 1 2 3", "tcp 0 2 3"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_callers_with_the_same_port_are_told_apart_by_their_addresses():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as ours:
        os.seteuid(65534)
        try:
            theirs = socket.socket()
        finally:
            os.seteuid(0)
        with theirs:
            ours.bind(("127.0.0.2", 0))
            theirs.bind(("127.0.0.3", ours.getsockname()[1]))
            for caller in (ours, theirs):
                caller.connect(listener.getsockname())
                with listener.accept()[0] as accepted:
                    assert is_same_user(accepted) == (caller is ours)


def test_one_ranks_deadline_names_the_missing_ones_to_all(ranks):
    zero = ranks.start(0, 4, timeout=None)
    eventually(lambda: len(sockets_of(zero, psutil.CONN_LISTEN)) == 3)
    two = ranks.start(2, 4, timeout=1)
    expected = "CollectiveTimeoutError: init: ranks 1, 3 did not call it before rank 2's deadline. [1, 3]"
    assert said(zero) == said(two) == expected


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_the_others_come_is_named(ranks, victim):
    started = [ranks.start(rank, 3) for rank in (0, 1)]
    wait_until_seated(started[1])
    started.pop(victim).kill()
    text = said(started[0])
    assert text.startswith(f"PeerLostError: init: rank {victim} has left") and text.endswith(f"[{victim}]")


def test_a_meeting_point_that_is_closed_or_someone_elses_is_named(ranks):
    text = said(ranks.start(1, timeout=0.2))
    assert text.startswith("CollectiveTimeoutError") and f"127.0.0.1:{ranks.port}: Connection refused" in text
    with socket.create_server(("127.0.0.1", ranks.port)) as server:
        guest, host = ranks.start(1, timeout=0), ranks.start(0)
        with server.accept()[0] as sock:
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "another kind of program is listening there" in said(guest)
        assert f"cannot listen at 127.0.0.1:{ranks.port}: Address already in use" in said(host)


def test_a_silent_program_at_the_meeting_point_is_named(ranks):
    with socket.create_server(("127.0.0.1", ranks.port)):
        assert "a program is listening there, but does not answer" in said(ranks.start(1, timeout=0))


def test_a_stopped_rank_0_is_not_said_to_have_left(ranks):
    zero = ranks.start(0, 3)
    eventually(lambda: len(sockets_of(zero, psutil.CONN_LISTEN)) == 3)
    stop_rank_0 = f"""
from collectives.comm._bootstrap import meeting
def ask(*args, usual=meeting._Guest._ask):
    os.kill({zero.pid}, {signal.SIGSTOP})
    return usual(*args)
meeting._Guest._ask = ask"""
    assert "rank 0 has gone silent before all ranks had met" in said(
        ranks.start(1, 3, timeout=1, before=stop_rank_0)
    )


def disturb(stack, port):
    """Silent connections, and some that say too little or the wrong thing."""
    for words in [b"", b"", b"cc-tcp-1", b"GET / HTTP/1.1\r\n\r\n", b"cc-tcp-1" + b"\xff" * 100_000] * 40:
        sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        with suppress(ConnectionError):
            sock.sendall(words)


def test_strangers_disturb_neither_the_meeting_nor_the_job(ranks, tmp_path):
    inside = f"cc.barrier(comm); {WAIT_FOR_GO}; cc.send_recv(comm, x, 3 - comm.rank, 3 - comm.rank)"
    options = {"secret": "s", "before": "import numpy; x = numpy.ones(3)", "inside": inside}
    started = [ranks.start(0, 4, **options, COLLECTIVES_SHARED_MEMORY="0")]
    zero = psutil.Process(started[0].pid)
    eventually(lambda: len(sockets_of(zero, psutil.CONN_LISTEN)) == 3)
    with ExitStack() as stack:
        disturb(stack, ranks.port)
        started += [ranks.start(rank, 4, **options) for rank in (1, 2, 3)]
        eventually((tmp_path / "in").exists)
        memory, descriptors = zero.memory_info().rss, zero.num_fds()
        for process in (started[0], started[3]):  # these two have yet to connect
            for listener in sockets_of(process, psutil.CONN_LISTEN):
                disturb(stack, listener.laddr.port)
        time.sleep(0.3)
        assert zero.memory_info().rss - memory < 2 << 20 and zero.num_fds() - descriptors <= 40
        (tmp_path / "go").touch()
        assert [said(each) for each in started] == [f"tcp {rank} 4 10" for rank in range(4)]


def test_jobs_come_and_go_at_one_address_and_leave_nothing_open(ranks):
    before = """
import contextlib, psutil
held = []
for turn in range(12):
    with cc.init("tcp", address="127.0.0.1:PORT", rank=RANK, size=2) as comm:
        assert cc.all_reduce(comm, turn + comm.rank) == 2 * turn + 1
        if turn % 2:  # a job that has failed goes too
            with contextlib.suppress(cc.DistributedError):
                cc.barrier(comm, timeout=0.01) if comm.rank else cc.recv(comm, 1)
        time.sleep(0.05)
        held.append((psutil.Process().num_fds(), psutil.Process().num_threads()))
assert min(held[-4:]) <= max(held[:3]), held
""".replace("PORT", str(ranks.port))
    started = [ranks.start(rank, before=before.replace("RANK", str(rank))) for rank in (0, 1)]
    assert [said(each) for each in started] == ["tcp 0 2 3", "tcp 1 2 3"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"address": "host"}, 'address must be "host:port"'),
        ({"address": "host:0"}, "a port from 1 to 65535"),
        ({"address": ":80"}, "not ':80'"),
        ({"address": ("host", 80)}, "address must be"),
        ({"rank": 2}, "rank must be an integer from 0 to 1, not 2"),
        ({"rank": None}, "pass both `rank` and `size`"),
        ({"size": 0}, "size must be an integer from 1 to 65536"),
        ({"size": 10**9}, "size must be"),
        ({"heartbeat_timeout": -1}, "heartbeat_timeout must be seconds"),
        ({"backend": "mpi"}, 'are for the "tcp" back end'),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_opened(arguments, words):
    with pytest.raises(cc.UsageError, match=r"^init: ") as caught:
        cc.init(**{"backend": "tcp", "address": "127.0.0.1:1", "rank": 0, "size": 2} | arguments)
    assert words in str(caught.value)


@pytest.mark.parametrize("text", ["node-1:80", "[2001:db8::1]:29500", "10.0.0.1:1"])
def test_an_address_reads_back_as_it_was_written(text):
    assert str(Address.parse(f" {text}\r\n")) == str(Address.parse(f"tcp://{text}")) == text


def test_a_bad_heartbeat_timeout_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("COLLECTIVES_HEARTBEAT_TIMEOUT", "10s")
    with pytest.raises(cc.UsageError, match="COLLECTIVES_HEARTBEAT_TIMEOUT must be a number of seconds"):
        cc.init("tcp")


@pytest.mark.parametrize(("usual", "chosen"), [(b"bbr", b"reno"), (b"cubic", b"cubic")])
def test_only_bbr_is_replaced_for_a_nearby_peer(usual, chosen):
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as sock:
        try:
            sock.setsockopt(*option, usual)
        except OSError:
            pytest.skip(f"{usual} cannot be had here")
        sock.connect(server.getsockname())
        with server.accept()[0] as peer:
            for _ in range(5):  # the least round trip counts, so a busy machine does no harm
                sock.sendall(b"?"), peer.sendall(peer.recv(1)), sock.recv(1)
            avoid_pacing(sock)
        assert sock.getsockopt(*option, 16).rstrip(b"\0") == chosen


def test_one_rank_needs_no_address():
    assert said(jobs.start(None, "-c", RANK.format(before="", arguments="", inside=""))) == "tcp 0 1 1"


def test_of_two_rank_0s_in_a_store_the_first_is_told_and_the_second_meets_the_job():
    values = {}
    store = SimpleNamespace(set=values.__setitem__, get=lambda key: values.get(key, b""))

    def join(rank):
        directory = meet(Seat(rank, 2, Address("127.0.0.1", 0), store), Card("", "", (), None), 60, os.close)
        directory.listener.close()
        return directory.addresses

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(join, 0)
        eventually(lambda: values)
        second = pool.submit(join, 0)
        with pytest.raises(cc.LaunchError, match="two processes claim to be rank 0"):
            first.result()
        assert join(1) == second.result()


def test_rank_0_does_not_take_the_meeting_port_for_its_own_listener(ranks):
    """Asked for any free port, the system may give that one."""
    before = f"""
from collectives.comm._bootstrap import addresses
def listen(ip, port, usual=addresses.listen):
    try:
        return usual(ip, {ranks.port})
    except OSError:
        return usual(ip, port)
addresses.listen = listen"""
    started = [ranks.start(0, before=before), ranks.start(1)]
    assert [said(each) for each in started] == ["tcp 0 2 3", "tcp 1 2 3"]
