"""JSON files, and saved nvidia-smi output."""

import json
import os

import pytest

from collectives.topology import Place, Topology
from collectives.topology._errors import UsageError

SMI = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV4\tSYS\tPXB\t0-7,16-23\t0\t\tN/A
GPU1\tNV4\t X \tPHB\tPXB\t0-7,16-23\t0\t\tN/A
GPU2\tSYS\tPHB\t X \tSYS\t8-15\t1\t\tN/A
NIC0\tPXB\tPXB\tSYS\t X \t\t\t

Legend:

  X    = Self
  NV#  = Bonded NVLinks

NIC Legend:

  NIC0: mlx5_0
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "links.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Topology.load(path)

    return load


def test_nvidia_smi_output(load):
    topology = load(SMI)
    assert [place[1:] for place in topology.places] == [(0, "cuda:0"), (0, "cuda:1"), (1, "cuda:2")]
    assert [topology.kind(*pair) for pair in ((0, 1), (1, 2), (2, 0))] == ["nvlink", "pcie", "cross_pcie"]
    assert topology.bandwidth(1, 0) == 4 * 20e9


@pytest.mark.parametrize(
    "text",
    [
        SMI.replace("\n", "\r\n"),
        SMI.expandtabs(),
        SMI.lstrip(),
        "\ufeff" + SMI,
        "me@GPU0:~$ nvidia-smi topo -m\n" + SMI + "me@GPU0:~$ ",
        "GPU0 is the slow one\n" + SMI + "GPU2 was replaced in May\n",
        SMI.replace("\tGPU0", "\t\x1b[4mGPU0").replace("ID\n", "ID\x1b[0m\n"),
        SMI.replace("\tGPU0", "\t[4mGPU0").replace("ID\n", "ID[0m\n"),
        SMI.replace("\n", "\n\n"),
        SMI.replace("SYS", "SOC").replace("NIC0", "mlx5_0"),
        SMI.partition("\nNIC0")[0],
    ],
)
def test_nvidia_smi_output_as_people_save_it(load, text):
    assert load(text) == load(SMI)


def test_old_headers_have_no_numa_column(load):
    topology = load("\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tPIX\t0-5\nGPU1\tPIX\t X \t0-5\n")
    assert ([place.numa for place in topology.places], topology.kind(0, 1)) == ([None, None], "pcie")
    assert load("\tGPU0\tCPU Affinity\tNUMA Affinity\nGPU0\t X \t0-5\tN/A\n").size == 1


def test_an_empty_cell_does_not_shift_the_numa_node(load):
    assert load(SMI.replace("8-15\t1\t\tN/A", "\t1\t\t7")).places[2].numa != 7


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("hello", "neither"),
        ('// mine\n{"format": "collectives-topology"}', "malformed JSON"),
        (SMI.partition("\n")[2], "column titles"),
        (SMI.partition("GPU2\tSYS")[0], "row of GPU2 is missing"),
        (SMI.partition("\tPHB\t X")[0], "line 4: GPU2 has 1 links"),
        (SMI.replace("NV4", "NV0"), "'NV0'"),
        (SMI.replace("NV4", "NV2", 1), "way back"),
        (SMI.replace("GPU1\tNV4", "GPU0\tNV4"), "second row"),
        (SMI.replace("NV4\t X ", " X \tNV4"), "its own column"),
        (SMI + SMI, "second matrix"),
        (SMI.encode("utf-16"), "UTF-8"),
        ('{"format": "collectives-topology", ', "malformed JSON"),
        ('{"a":' * 100_000, "malformed JSON"),
        ('{"name": "my-package"}', "not a topology"),
        ('{"version": 1, "version": 2}', "twice"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_malformed_files_name_the_file_and_the_cause(load, content, cause):
    with pytest.raises(UsageError, match=f"links.txt: .*{cause}"):
        load(content)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version is 2"),
        ({"ranks": []}, "number of ranks"),
        ({"ranks": [{"numa": 0}]}, 'rank 0 has no "host"'),
        ({"ranks": [{"host": 7}]}, "must be a name"),
        ({"ranks": [{"host": "a", "device": "CPU"}]}, "device of rank 0"),
        ({"within_host": {}}, 'unknown key "within_host"'),
        ({"between_hosts": {"bandwidth": 1e9}}, 'no "latency"'),
        ({"between_hosts": {"bandwidth": 0, "latency": 0}}, "disconnected"),
        ({"between_hosts": {"bandwidth": "1 Gb/s", "latency": 0}}, "only numbers"),
        ({"between_hosts": {"bandwidth": [[0, True], [1, 0]], "latency": 0}}, "row 0 has True"),
        ({"between_hosts": {"bandwidth": [[0, 1], [False, 0]], "latency": 0}}, "row 1 has False"),
        ({"between_hosts": {"bandwidth": 1, "latency": [[0, 1], [None, 0]]}}, "row 1 has None"),
        ({"between_hosts": {"bandwidth": [[0]], "latency": 0}}, "2 x 2"),
        ({"within_hosts": {"host0": {"bandwidth": 1, "latency": 0, "kind": "wifi"}}}, "kind must be"),
    ],
)
def test_bad_json_fields(load, tmp_path, change, cause):
    Topology.cluster(2, 2).save(tmp_path / "good.json")
    with pytest.raises(UsageError, match=cause):
        load(json.dumps(json.loads((tmp_path / "good.json").read_text()) | change))


def test_saving_keeps_every_link(load, tmp_path):
    places = [Place("é", 0), Place("b"), Place("é", 1), Place("é", 1)]
    mixed = Topology.from_places(places, bandwidth=[[0, 1e9 / 3], [2e8, 0]], latency=1e-4)
    for topology in (mixed, load(SMI), Topology.tree(5), Topology.cluster(1, 1)):
        topology.save(tmp_path / "saved.json")
        copy = Topology.load(tmp_path / "saved.json")
        assert (copy.places, copy.fingerprint) == (topology.places, topology.fingerprint)
        for query in (Topology.bandwidth, Topology.latency, Topology.kind):
            for a in range(copy.size):
                assert all(query(copy, a, b) == query(topology, a, b) for b in range(copy.size))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    Topology.ring(4).save(tmp_path / "saved.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        Topology.ring(5).save(tmp_path / "saved.json")
    assert os.listdir(tmp_path) == ["saved.json"]
    assert Topology.load(tmp_path / "saved.json").size == 4


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        Topology.load(tmp_path / "absent.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate((64 << 20) + 1)
    with pytest.raises(UsageError, match="limit of 64 MiB"):
        Topology.load(tmp_path / "huge.json")


def test_another_rank_count_names_both_counts_and_the_file(load):
    load(SMI).require_size(3)
    with pytest.raises(UsageError, match=r"links\.txt describes 3 ranks, but this job has 2"):
        load(SMI).require_size(2)
