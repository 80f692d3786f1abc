"""Large and odd files are loaded, or refused in a few words, in bounded memory."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.topology import Place, Topology, _json_reader, plan
from collectives.topology._errors import UsageError

MB = 1_000_000
SMI = "\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\nGPU0\t X \tPIX\t0-5\t0\nGPU1\tPIX\t X \t6-9\t1\n"


def document(ranks='[{"host": "a"}, {"host": "b"}]', bandwidth="1e9", version="1", more=""):
    return (
        f'{{"format": "collectives-topology", "version": {version}, "ranks": {ranks}, '
        f'"between_hosts": {{"bandwidth": {bandwidth}, "latency": 0}}{more}}}'
    )


def repeated(item, count):
    return f"[{(item + ',') * (count - 1)}{item}]"


def filled(item, size):
    return repeated(item, size // (len(item) + 1))


def within(kind):
    return f', "within_hosts": {{"a": {{"bandwidth": 1, "latency": 0, "kind": {kind}}}}}'


# Each makes a text of about `n` characters.
ODD = {
    "bare lists": (lambda n: filled("[]", n), "neither"),
    "lists run together": (lambda n: "[]" * (n // 2), "neither"),
    "lists as ranks": (lambda n: document(filled("[]", n)), "number of ranks"),
    "objects as ranks": (lambda n: document(filled("{}", n)), "number of ranks"),
    "numbers as ranks": (lambda n: document(filled("0", n)), "number of ranks"),
    "strings as ranks": (lambda n: document(filled('"]"', n)), "number of ranks"),
    "too many ranks": (lambda n: document(filled('{"host":"a"}', n)), "number of ranks"),
    "lists of lists": (lambda n: document(filled(repeated("[]", 999), n)), "more entries"),
    "many keys": (lambda n: "{" + '"key":0,' * (n // 8) + '"":0}', "keys"),
    "deep lists": (lambda n: document("[" * n), "Nested"),
    "deep objects": (lambda n: '{"a":' * (n // 5), "Nested"),
    "key": (lambda n: document(more=f', "{"k" * n}": 0'), 'unknown key "kkk'),
    "key twice": (lambda n: document(more=f', "{"k" * (n // 2)}": 0' * 2), "twice"),
    "unknown host": (lambda n: document(more=f', "within_hosts": {{"{"h" * n}": 0}}'), "no rank is on"),
    "version": (lambda n: document(version=f'"{"v" * n}"'), "version is"),
    "version list": (lambda n: document(version=filled("1", n)), "version is"),
    "device": (lambda n: document(f'[{{"host": "a", "device": "{"d" * n}"}}]'), "device of rank 0"),
    "host list": (lambda n: document(f'[{{"host": {filled("1", n)}}}]'), "host of rank 0"),
    "node": (lambda n: document(f'[{{"host": "a", "numa": {"9" * n}}}]'), "NUMA node of rank 0"),
    "number": (lambda n: document(bandwidth="9" * n), "bandwidth is inf"),
    "number in a row": (lambda n: document(bandwidth=f"[[0, {'9' * n}], [1, 0]]"), r"\[0\]\[1\] is inf"),
    "string in a row": (lambda n: document(bandwidth=f'[[0, "{"s" * n}"], [1, 0]]'), "only numbers"),
    "kind": (lambda n: document(more=within(f'"{"k" * n}"')), "kind must be"),
    "long row": (lambda n: document(bandwidth=f"[[0, 1], {filled('1.5', n)}]"), "2 x 2 matrix, but row 1"),
    "matrix": (lambda n: document(bandwidth=filled(repeated("1.5", 4000), n)), "2 x 2 matrix"),
    "unended string": (lambda n: '{"' + "s" * n, "Unterminated"),
    "spaces": (lambda n: "{" + " " * n, "cut short"),
    "empty lines": (lambda n: "\n" * n + "GPU", "neither"),
    "colours": (lambda n: "GPU0" + "[m" * (n // 2), "limit of"),
    "long titles": (lambda n: "GPU0 " * (n // 5), "limit of"),
    "many titles": (lambda n: "GPU0\n" * (n // 5), "limit of"),
    "many rows": (lambda n: SMI + "GPU1 PIX X\n" * (n // 11), "limit of"),
    "label": (lambda n: SMI.replace("PIX", "P" * (n // 30), 1), "GPU 0 to GPU 1 is 'PPP"),
    "affinity": (lambda n: SMI.replace("6-9\t1", "1," * (n // 60)), "NUMA node of GPU1"),
}


@pytest.mark.parametrize("size", [5 * MB, pytest.param(60 * MB, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ODD)
def test_odd_files_get_a_short_refusal(tmp_path, name, size):
    make, cause = ODD[name]
    (tmp_path / "odd").write_text(make(size))
    outcome = capped(REFUSAL, tmp_path / "odd") if size > 5 * MB else refusal(tmp_path / "odd")
    (tmp_path / "odd").unlink()
    assert re.search(cause, outcome)
    assert len(outcome) < 500


REFUSAL = """
try:
    Topology.load(sys.argv[1])
except UsageError as error:
    print(error)
"""


def refusal(path):
    with pytest.raises(UsageError) as caught:
        Topology.load(path)
    return str(caught.value)


def capped(code, *arguments, stdin=None):
    """What the code prints, in a process that may grow by 512 MiB."""
    start = (
        "import resource, sys, psutil, numpy\n"
        "from collectives.topology import Topology\n"
        "from collectives.topology._errors import UsageError\n"
        "cap = psutil.Process().memory_info().vms + (512 << 20)\n"
        "resource.setrlimit(resource.RLIMIT_AS, (cap, cap))\n"
    )
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_60_mb_of_empty_lists(tmp_path):
    (tmp_path / "odd").write_text(document(filled("[]", 60 * MB)))
    assert "number of ranks" in capped(REFUSAL, tmp_path / "odd")


def test_a_pipe_that_never_ends():
    with subprocess.Popen(["yes", "GPU0"], stdout=subprocess.PIPE) as source:
        assert "limit of 64 MiB" in capped(REFUSAL, "/dev/stdin", stdin=source.stdout)


@pytest.mark.parametrize("nodes", [2, pytest.param(4096, marks=pytest.mark.slow)])
def test_the_most_ranks_on_differing_nodes(tmp_path, nodes):
    ranks = [{"host": f"h{host}", "numa": host + seat % nodes} for host in range(16) for seat in range(4096)]
    measured = ', "within_hosts": {"h1": {"bandwidth": 3e9, "latency": 0}}'
    (tmp_path / "big").write_text(document(json.dumps(ranks), more=measured))
    code = """
Topology.load(sys.argv[1]).save(sys.argv[1])
big = Topology.load(sys.argv[1])
print(big.size, big.kind(65534, 65535), big.bandwidth(0, 1), big.kind(4096, 4097), big.bandwidth(4096, 4097))
print(big.subset([0, 2]).kind(0, 1))
"""
    near = "shared_memory" if nodes == 2 else "cross_numa"
    expected = ["65536", "cross_numa", "5000000000.0", "cross_numa", "3000000000.0", near]
    assert capped(code, tmp_path / "big").split() == expected


def test_estimates_by_place_equal_their_saved_matrices(tmp_path):
    places = [Place("ab"[r % 2], [0, 1, None][r % 3], "cpu" if r % 5 else "cuda:0") for r in range(600)]
    for topology in (Topology.from_places(places), Topology.from_places(places[:20])):
        topology.save(tmp_path / "t.json")
        copy = Topology.load(tmp_path / "t.json")
        assert copy == topology
        assert copy.subset([7, 1, 2, 3]) == topology.subset([7, 1, 2, 3])
    assert plan(copy, "all_reduce", 1 << 20).seconds == plan(topology, "all_reduce", 1 << 20).seconds


def test_fingerprints_stay_as_released():
    assert (
        Topology.from_places([Place("a", r % 3) for r in range(300)]).fingerprint
        == "b961db2caa4dfc372b9b746a54cc5968"
    )
    assert Topology.tree(300).fingerprint == "dfdabb2d0d735d2eabf4956062f394b7"


@pytest.mark.parametrize("host", ["[" * MB, '"]}\\,:{' * 1000, "[::1]"], ids=range(3))
def test_any_host_name_is_kept_whole(tmp_path, host):
    topology = Topology.from_places([Place(host, 0), Place(host, 1), Place("b"), Place(host)])
    topology.save(tmp_path / "t.json")
    assert Topology.load(tmp_path / "t.json") == topology


def test_a_matrix_in_a_long_log(tmp_path):
    log = "step 1 took 20 ms on the GPU\n" * 200_000 + "#" * (5 * MB) + "\n"
    (tmp_path / "log").write_text(log + SMI + log)
    assert [place.numa for place in Topology.load(tmp_path / "log").places] == [0, 1]


@pytest.mark.slow
def test_a_topology_too_large_to_save_is_not_built_first(tmp_path):
    code = "try: Topology.tree(4000).save(sys.argv[1])\nexcept UsageError as error: print(error)"
    assert "limit of 64 MiB" in capped(code, tmp_path / "t.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        "Topology.ring(3600)",
        "Topology.from_places([(f'h{r // 8}', r % 2) for r in range(65536)], within=UNEVEN)",
    ],
    ids=["longest rows", "most rows"],
)
def test_the_largest_files_that_can_be_saved_load_again(tmp_path, build):
    uneven = "UNEVEN = {f'h{h}': (numpy.arange(1, 65).reshape(8, 8),) * 2 for h in range(8192)}\n"
    saved = capped(f"{uneven}t = {build}\nt.save(sys.argv[1])\nprint(t.fingerprint)", tmp_path / "t.json")
    assert len(saved) > 32
    assert capped("print(Topology.load(sys.argv[1]).fingerprint)", tmp_path / "t.json") == saved


@pytest.mark.parametrize(
    "call",
    [
        lambda long: Topology.load(long),
        lambda long: Topology.load(long + "\0"),
        lambda long: Topology.ring(3).save(long),
        lambda long: Topology.ring(3).subset([0] * len(long)),
        lambda long: Topology.ring(10 ** len(long)),
        lambda long: Topology.from_places([long]),
        lambda long: Topology.from_places([Place("a")], within={long: (1, 1)}),
        lambda long: Topology.from_places([Place(long)] * 2, within={long: (0, 1)}),
        lambda long: Topology.from_places([Place(long)] * 2, within={long: (-1, 1)}),
        lambda long: plan(Topology.ring(3), long, 8),
    ],
)
def test_long_arguments_are_clipped(call):
    with pytest.raises(UsageError) as caught:
        call("x" * 10_000)
    assert len(str(caught.value)) < 500


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-999, 999) | st.text('a[]{}",:\\'),
        lambda inner: st.lists(inner) | st.dictionaries(st.text('a[]{}",:\\'), inner),
        max_leaves=10,
    ),
    st.sampled_from([None, 2]),
)
@settings(deadline=None, database=None)
def test_the_reader_agrees_with_the_json_module(value, indent):
    assert json.loads(json.dumps(_json_reader.read(json.dumps(value, indent=indent)), default=list)) == value
