"""calibrate, topo and plan in a job that cannot load MPI."""

import pytest
import standin
from support import jobs

from collectives.topology import Topology

TWO_HOSTS = jobs.TCP | jobs.TWO_HOSTS


def test_calibrate_times_links_within_and_between_hosts(job, tmp_path):
    assert "3 ranks on 2 hosts" in job(3, "calibrate", "-o", "links.json", env=TWO_HOSTS).stdout
    assert Topology.load(tmp_path / "links.json").size == 3


@pytest.mark.slow
@pytest.mark.skipif(bool(standin.unavailable()), reason=str(standin.unavailable()))
def test_calibrate_on_gpus_times_the_network_that_the_job_has(job):
    done = job(2, "calibrate", "-o", "links.json", env=jobs.TCP, prelude="import standin; standin.install(2)")
    assert "timed over TCP" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", ["topo", "plan"])
def test_the_job_is_detected_and_shown_once(job, command):
    assert job(2, command, env=TWO_HOSTS).stdout.count("2 ranks on 2 hosts") == 1
