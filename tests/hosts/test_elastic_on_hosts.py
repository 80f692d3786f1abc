"""cc.Elastic between virtual hosts, each with a `collectives run` of its own."""

import json
from pathlib import Path

import pytest
from support import elastic
from support.elastic import WithNumpy

pytestmark = pytest.mark.slow

SOURCE = """
    import socket
    HOST, LOCAL_RANK = int(socket.gethostname().removeprefix("node")), int(os.environ["LOCAL_RANK"])
    def hook(step, point):
        if (HOST, step.index, point, IS_NEWCOMER) == ({host}, 10, "backward", False):
            {trouble}
        if point == "committed" and step.index > 9 and step.comm.size {is_waiting}:
            time.sleep(0.1)
    try:
        say("result", **train(WithNumpy(), {steps}, hook, heartbeat_timeout=1))
    except cc.PeerLostError as error:
        say("error", text=str(error))
        raise
"""


@pytest.fixture
def run(on_hosts, tmp_path):
    """The job takes small steps while its size `is_waiting`."""

    def run(hosts, each, host, trouble, *options, steps=40, is_waiting="> 0"):
        source = SOURCE.format(host=host, trouble=trouble, steps=steps, is_waiting=is_waiting)
        command = elastic.run_command(each, "--hosts", hosts, "--address", "192.0.2.1:29600", *options)
        wrapper, script = Path(__file__).with_name("troubled_host.py"), elastic.write_script(tmp_path, source)
        lines = on_hosts(("--tcp", "--hosts", hosts, "--rate", 10_000), wrapper, *command, script).lines
        ran = elastic.Ran(0, list(map(json.loads, lines)), "")
        for result in ran.all("result"):
            elastic.assert_undisturbed(result, WithNumpy)
            assert result["steps"] == steps
        return ran

    return run


def ask_for(trouble, seconds):
    return f"LOCAL_RANK or say('', trouble={trouble!r}, seconds={seconds})"


def hosts_with(ran, event):
    return sorted(each["host"] for each in ran.all(event))


def statuses(ran):
    return [bool(each["status"]) for each in ran.all("status")]


@pytest.mark.parametrize(
    ("trouble", "host", "seconds"),
    [("freeze", 0, 3), ("freeze", 2, 8), ("unplug", 0, 8), ("unplug", 1, 3)],
)
def test_the_majority_goes_on_and_the_rest_get_an_error(run, trouble, host, seconds):
    ran = run(3, 2, host, ask_for(trouble, seconds))
    assert hosts_with(ran, "result") == sorted([each for each in range(3) if each != host] * 2)
    assert hosts_with(ran, "error") == [host] * 2 and statuses(ran) == [each == host for each in range(3)]
    assert all("cannot go on" in each["text"] for each in ran.all("error"))


def test_of_two_hosts_that_lose_each_other_one_goes_on_with_the_third(run):
    ran = run(3, 1, 1, ask_for("cut_link_to_host_0", 8))
    assert hosts_with(ran, "result") in ([0, 2], [1, 2]) and len(ran.all("error")) == 1


def test_two_equal_hosts_both_stop(run):
    ran = run(2, 2, 1, ask_for("unplug", 8))
    assert hosts_with(ran, "error") == [0, 0, 1, 1] and statuses(ran) == [True, True]
    for error in ran.all("error"):
        assert "only 2 of 4 ranks" in error["text"]


@pytest.mark.parametrize("host", [0, 1])
def test_a_launcher_vouches_for_the_death_of_its_only_rank_and_replaces_it(run, host):
    ran = run(2, 1, host, "send()", "--restarts", 1, steps=300, is_waiting="< 2")
    assert hosts_with(ran, "result") == [0, 1] and statuses(ran) == [False, False]
    assert sorted(each["sizes"] for each in ran.all("result")) == [[2], [2, 1, 2]]


def test_a_whole_host_is_preempted(run):
    ran = run(2, 2, 0, "send(signal.SIGTERM)")
    assert hosts_with(ran, "result") == [1, 1] and statuses(ran) == [False, False]
    assert [each["repeats"] for each in ran.all("result")] == [0, 0]
