"""nvidia-smi's output among other output, behind prefixes, and with damaged cells."""

import re
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.topology import Topology, _files
from collectives.topology._errors import UsageError

LINKS = """\
\tGPU0\tGPU1\tGPU2\tNIC0\tNIC1\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID
GPU0\t X \tNV4\tSYS\tNODE\tNODE\t0-7,16-23\t0\t\tN/A
GPU1\tNV4\t X \tPHB\tPXB\tNODE\t0-7,16-23\t0\t\tN/A
GPU2\tSYS\tPHB\t X \tSYS\tSYS\t8-15\t1\t\tN/A
NIC0\tNODE\tPXB\tSYS\t X \tPIX\t\t\t
NIC1\tNODE\tNODE\tSYS\tPIX\t X \t\t\t

Legend:

  X    = Self
  SYS  = Across NUMA nodes
"""
TWO_COLUMNS = LINKS.replace("\tGPU NUMA ID", "").replace("\t\tN/A", "")
PEERS = """\
 \tGPU0\tGPU1\tGPU2\t
 GPU0\tX\tOK\tCNS\t
 GPU1\tOK\tX\tNS\t
 GPU2\tCNS\tNS\tX\t

Legend:

  X    = Self
  OK   = Status Ok
"""
DISKS = "\tNVMe0\tNVMe1\nGPU0\tPHB\tSYS\nGPU1\tPHB\tSYS\nGPU2\tSYS\tPIX\n"
CHATTER = "GPU 0: Tesla\nusing GPU0\nGPU0 GPU1 are paired\nGPU0 TITAN X\nGPU0 has a poor CPU Affinity\n"
PREFIXES = [
    "{}: ",
    "{:3}: ",
    "{:03}: ",
    "P0 {}: ",
    "[{}] ",
    "[1,{}]<stdout>:",
    "[prterun-node7-4242@1,{}]<stdout>: ",
    "[rank{}]:",
    "node{}: ",
    "GPU0{}: ",
]


def read(text):
    return _files.parse(text.encode(), "paste", Topology)


def assert_whole(topology):
    assert [place[1:] for place in topology.places] == [(0, "cuda:0"), (0, "cuda:1"), (1, "cuda:2")]
    assert [topology.bandwidth(*pair) for pair in ((0, 1), (1, 2), (2, 0))] == [80e9, 12e9, 6e9]


def behind(prefix, text):
    return [prefix + line for line in text.splitlines(keepends=True)]


@pytest.mark.parametrize(
    "other", [PEERS, PEERS * 2, DISKS, CHATTER + DISKS, '{"event": "start"}\n'], ids=range(5)
)
def test_other_output_before_or_after(other):
    for text in (LINKS + other, other + LINKS, other + LINKS + other):
        assert_whole(read(text))


def test_one_gpu_beside_its_peer_table():
    links, peers = "\tGPU0\tCPU Affinity\tNUMA Affinity\nGPU0\t X \t0-5\t3\n", " \tGPU0\t\n GPU0\tX\t\n"
    assert [read(text).places[0].numa for text in (links + peers, peers + links)] == [3, 3]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("ranks", [1, 12])
def test_lines_behind_a_rank(prefix, ranks):
    text = LINKS.replace("\tGPU0", "\t\x1b[4mGPU0", 1) + PEERS
    copies = [behind(prefix.format(rank), text) for rank in range(ranks)]
    for lines in (chain(*copies), chain(*zip(*copies, strict=True))):
        text = "".join(lines)
        assert_whole(read(text))
        assert_whole(read(text.expandtabs()))


@given(st.permutations([0, 1, 2] * LINKS.count("\n")))
@settings(deadline=None, database=None, max_examples=50)
def test_copies_in_any_order(turns):
    copies = [iter(behind(f"{rank}: ", LINKS)) for rank in range(3)]
    assert_whole(read("".join(next(copies[rank]) for rank in turns)))


@pytest.mark.parametrize(
    "prefix", ["> ", "# ", "{n:6}\t", "2031-01-02T03:04:{n:02}.5Z ", "[03:04:{n:02}] 0: "], ids=range(5)
)
def test_lines_that_are_quoted_numbered_or_timed(prefix):
    lines = (PEERS + LINKS + PEERS).splitlines(keepends=True)
    assert_whole(read("".join(prefix.format(n=n) + line for n, line in enumerate(lines))))


@pytest.mark.parametrize(
    "text",
    [
        "$ nvidia-smi topo -m" + LINKS,
        LINKS.replace("\n", "\r"),
        LINKS.replace("\t", "\u00a0"),
        LINKS.replace("\t", "", 8),
        LINKS.replace("NODE\tNODE", "NODENODE"),
        LINKS.replace("SYS\t8-15", "SYS8-15"),
        LINKS.replace("\t\tN/A", "N/A"),
        LINKS.replace("\tGPU NUMA ID", ""),
        LINKS.replace("PXB\tNODE", "PXB\tN/A"),
        LINKS.replace("8-15", ""),
        TWO_COLUMNS.replace("8-15", ""),
    ],
    ids=range(11),
)
def test_damage_that_leaves_no_doubt(text):
    assert_whole(read(text))


@pytest.mark.parametrize("cells", ["8-15\tN/A\t\tN/A", "8-15\t0-1\t\tN/A", "8-15\t\t\tN/A", "\t\t\tN/A"])
def test_a_gpu_with_no_single_node(cells):
    topology = read(LINKS.replace("8-15\t1\t\tN/A", cells))
    assert [place.numa for place in topology.places] == [0, 0, None]


@pytest.mark.parametrize("spaces", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        LINKS.replace("8-15\t1", "8-151"),
        LINKS.replace("8-15\t1\t\tN/A", "8-151\t\t7"),
        LINKS.replace("8-15\t1\t\tN/A", "8-151\tN/A"),
        LINKS.replace("8-15\t1\t\tN/A", "8-151N/A"),
        LINKS.replace("8-15\t1", "8-11, 12-15\t1"),
        LINKS.partition("\t1\t\tN/A")[0],
        LINKS.partition("\t8-15")[0],
        TWO_COLUMNS.replace("8-15\t1", "8-151"),
        TWO_COLUMNS.replace("\t8-15\t1", ""),
    ],
    ids=range(9),
)
def test_merged_or_missing_cells_are_named(text, spaces):
    with pytest.raises(UsageError, match=r"line 4: the NUMA node of GPU2 .* merged.* missing"):
        read(text.expandtabs() if spaces else text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PEERS, "topo -p2p"),
        (LINKS.replace("\tCPU Aff", "\nCPU Aff"), "line 1: .* wrapped"),
        (TWO_COLUMNS.replace("\tNUMA Affinity", ""), "line 2: .* title is missing"),
        ("\tGPU0\tGPU1\tCPU Affinity\nGPU0\t X \tNV10-5\nGPU1\tNV1\t X \t0-5\n", "'NV10-5'"),
        ("".join(behind("0: ", LINKS) + behind("1: ", LINKS.replace("NV4", "NV2"))), "'1:', differs .* '0:'"),
        ("".join(behind("0: ", LINKS) + behind("1: ", LINKS.replace("\t1\t", "\t3\t"))), "differs"),
        ("".join(behind("0: ", LINKS) + behind("1: ", LINKS)[:3]), "line 12: the row of GPU2 is missing"),
        ("".join(behind("0: ", '{"format": "collectives-topology"}')), "JSON.* '0: "),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_named(text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


@pytest.mark.parametrize("clean", [LINKS, TWO_COLUMNS, LINKS.expandtabs()], ids=range(3))
def test_no_lost_gap_and_no_cut_changes_the_result(clean):
    merged = [clean[: gap.start()] + clean[gap.end() :] for gap in re.finditer(r"\s+", clean)]
    wrapped = [re.sub(f"(.{{{width}}})", "\\1\n", clean) for width in range(10, 100)]
    results = []
    for text in (*merged, *wrapped, *(clean[:end] for end in range(len(clean)))):
        try:
            results.append(read(text))
        except UsageError:
            continue
        assert results[-1] == read(clean), text
    assert_whole(results[-1])


@pytest.mark.parametrize("width", range(11, 25))
def test_lines_cut_at_the_right_edge_lose_no_gpu(width):
    with pytest.raises(UsageError, match=r"line \d: |no line holds the column titles"):
        read("".join(f"{line[:width]}\n" for line in LINKS.expandtabs().splitlines()))
