"""Several launchers: on loopback, and on virtual hosts."""

import signal
import socket
import sys

import psutil
import pytest
from support import jobs

pytestmark = pytest.mark.slow

SUM = "comm = cc.init(); say(rank, os.environ['LOCAL_RANK'], comm.size, cc.all_reduce(comm, 1))"


def start_first(launchers, line, env=None):
    """It has the address by the time that this returns."""
    first = launchers.start(line, env)
    launchers.wait_to_hear(first, "hosts to call this one")
    return first


def test_hosts_may_differ_in_size(launchers, address):
    launchers.write(SUM)
    started = [launchers.start(f"-n {n} --hosts 2 --address {address} job.py") for n in (1, 2)]
    outputs = [sorted(launchers.finish(each).stdout.splitlines()) for each in started]
    assert outputs in ([["0 0 3 3"], ["1 0 3 3", "2 1 3 3"]], [["2 0 3 3"], ["0 0 3 3", "1 1 3 3"]])


def test_misfits_get_the_error_and_the_job_keeps_waiting(launchers, address):
    launchers.write(SUM)
    line, secret = f"-n 1 --hosts 2 --address {address} job.py", {"COLLECTIVES_SECRET": "right"}
    first = start_first(launchers, line, secret)
    assert "another secret" in launchers.run(line, 2, {"COLLECTIVES_SECRET": "wrong"}).stderr
    assert "it has --hosts 3" in launchers.run(line.replace("hosts 2", "hosts 3"), 2, secret).stderr
    assert "interfaces of this host" in launchers.run(line, 2, secret | {"COLLECTIVES_INTERFACE": "?"}).stderr
    assert launchers.run(line, 0, secret).stdout == "1 0 2 2\n"
    launchers.finish(first)


def test_ctrl_c_ends_the_wait_and_frees_the_place(launchers, address):
    launchers.write(SUM)
    line = f"-n 1 --hosts 3 --address {address} job.py"
    first, second = start_first(launchers, line), launchers.start(line)
    launchers.wait_to_hear(second, "waiting for all 3 hosts")
    second.send_signal(signal.SIGINT)
    assert launchers.finish(second, 130).stderr == ""
    for launcher in [launchers.start(line), launchers.start(line), first]:
        assert launchers.finish(launcher).stdout.endswith(" 0 3 3\n")


def test_the_wait_is_bounded(launchers, address):
    done = launchers.run(f"-n 1 --hosts 3 --address {address} --timeout 0.2 --no-python true", 1)
    assert "waited 0.2 s for 2 of the 3 hosts" in done.stderr


def test_a_busy_port_is_named(launchers):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        launcher = launchers.start(f"-n 1 --hosts 2 --address 127.0.0.1:{server.getsockname()[1]} -m this")
        with server.accept()[0] as caller:
            caller.sendall(b"HTTP/1.1 400 Bad Request\r\n")
            assert "another program is listening" in launchers.finish(launcher, 2).stderr


def test_a_failure_before_the_ranks_have_met_reaches_all_hosts(launchers, address):
    launchers.write("sys.exit(3) if rank == 2 else cc.init()")
    started = [launchers.start(f"-n 1 --hosts 3 --address {address} job.py") for _ in range(3)]
    results = sorted((done.returncode, done.stderr) for done in map(jobs.finish, started))
    assert [status for status, _ in results] == [1, 1, 3]
    assert all("on another host, rank 2 exited with status 3" in stderr for _, stderr in results[:2])


def test_a_job_without_elastic_refuses_a_late_launcher(launchers, address):
    launchers.write("mark('ready'); wait_for('refused')")
    first = launchers.start(line := f"-n 1 --hosts 1 --address {address} job.py")
    launchers.wait_for("ready")
    assert "takes no newcomers" in launchers.run(line, 1).stderr
    launchers.mark("refused")
    launchers.finish(first)


def test_a_late_launcher_brings_newcomers_and_the_job_outlives_the_first_host(launchers, address, training):
    launchers.write(training(until="os.path.exists('end')", then="mark(f'ready-{rank}')"))
    started = [launchers.start(line := f"-n 1 --hosts 2 --address {address} job.py") for _ in range(2)]
    launchers.wait_for("ready-0", "ready-1")
    late = launchers.start(line)
    launchers.wait_for("ready-2")
    port = int(address.partition(":")[2])
    first, second = sorted(started, key=lambda each: not listens_at(each, port))
    first.kill()
    launchers.finish(first, -signal.SIGKILL)
    launchers.mark("end")
    assert [launchers.finish(each).stdout for each in (second, late)] == [
        "1 of 2 agrees\n",
        "2 of 2 agrees\n",
    ]


def listens_at(launcher, port):
    return any(each.laddr.port == port for each in psutil.Process(launcher.pid).net_connections())


def test_on_virtual_hosts_by_a_name_that_is_loopback_on_its_own_host(launchers, tmp_path, training):
    """The lost rank is alone on its host, so only its launcher can confirm the death."""
    launchers.write(training(until="link.is_newcomer", then="if rank == 1 and not link.is_newcomer: die()"))
    for host, ip in enumerate(["192.0.2.2", "127.0.1.1"]):
        (tmp_path / f"hosts-{host}").write_text(f"{ip} node1\n")
    launch = f"{sys.executable} -m collectives run -n 1 --restarts 1 --hosts 2 --address node1:29400 job.py"
    command = ["unshare", "--mount", "sh", "-ec", f"mount --bind hosts-$RANK /etc/hosts; exec {launch}"]
    builder = jobs.ROOT / "tests" / "hosts" / "virtual_hosts.py"
    done = jobs.run(None, builder, "--tcp", "--", *command, cwd=tmp_path, check=False)
    if done.returncode == 77:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["0 of 2 agrees", "1 of 2 agrees"]
