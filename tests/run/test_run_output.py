"""--prefix."""

import os
import subprocess

import pytest

from collectives._launch.lines import LONGEST_HELD, Merger, Source


def merged(*writes):
    """Each is a writer's letter and its data."""
    merger, sources = Merger(), {name: Source(b"[%c] " % name) for name in b"ab"}
    return b"".join(merger.take(sources[each[0]], each[1:]) for each in writes)


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([b"aone\n\ntwo\n"], b"[a] one\n[a] \n[a] two\n"),
        ([b"aon", b"btwo\n", b"ae\n"], b"[b] two\n[a] one\n"),
        ([b"a[a", b"a] one\n[b] two\n"], b"[a] one\n[a] [b] two\n"),
        ([b"a\xff\xfe\n"], b"[a] \xff\xfe\n"),
        ([b"alast", b"a", b"bnext\n"], b"[a] last\n[b] next\n"),
        ([b"aone\r\ntwo\r", b"a\n"], b"[a] one\r\n[a] two\r\n"),
        ([b"a\r1%", b"a\r2", b"a%"], b"\r[a] 1%\r[a] 2%"),
        ([b"a1%\r", b"a2%\r", b"a"], b"[a] 1%\r[a] 2%\r\n"),
        ([b"a\r1%", b"bline\n", b"a\r2%\n"], b"\r[a] 1%\n[b] line\n\r[a] 2%\n"),
        ([b"a\r1%", b"b\r5%"], b"\r[a] 1%\r\r[b] 5%"),
    ],
)
def test_merging(writes, expected):
    assert merged(*writes) == expected


def test_an_endless_line_is_not_held_back():
    long = b"x" * (LONGEST_HELD + 1)
    assert merged(b"a" + long, b"bother\n", b"ay\n") == b"[a] " + long + b"\n[b] other\n[a] y\n"


@pytest.mark.slow
def test_whole_lines_of_both_streams_share_one_pipe(launchers):
    launchers.write("""
        for index in range(200):
            print(rank, str(rank) * 20_000, index, file=sys.stderr if index % 2 else sys.stdout)
        os.write(1, b"\\xff")
    """)
    done = launchers.run("-n 2 --prefix job.py", stderr=subprocess.STDOUT, text=False)
    lines = [b"%d %s %d" % (rank, b"%d" % rank * 20_000, index) for rank in (0, 1) for index in range(200)]
    expected = [b"[rank %c] %s" % (line[0], line) for line in lines] + [b"[rank 0] \xff", b"[rank 1] \xff"]
    assert sorted(done.stdout.splitlines()) == sorted(expected)


def test_output_comes_while_the_rank_runs(launchers):
    launchers.write("print('out'); print('error', file=sys.stderr); wait_for('read')")
    launcher = launchers.start("-n 1 --prefix job.py")
    assert (launcher.stdout.readline(), launcher.stderr.readline()) == ("[rank 0] out\n", "[rank 0] error\n")
    launchers.mark("read")
    launchers.finish(launcher)


@pytest.mark.parametrize("option", ["", "--prefix"])
def test_a_reader_that_has_gone_breaks_the_ranks_pipe(launchers, option):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb"):
        assert "SIGPIPE" in launchers.run(f"-n 1 {option} --no-python yes", 141, stdout=writer).stderr


@pytest.mark.slow
def test_a_stalled_reader_holds_up_neither_a_replacement_nor_an_answer(launchers):
    launchers.write("""
        import select
        from collectives.comm._bootstrap import reactor
        from collectives.comm._bootstrap.launcher_link import Question, ask

        if link.process == 0:
            join()
            report(Event.CONTACTS, addresses=[("127.0.0.1", 1)])
            while select.select([], [1], [], 0.5)[1]:
                os.write(1, b"x" * 999 + b"\\n")
            mark("full")
            wait_for("answered")
        elif link.process == 1:
            wait_for("full")
            die()
        else:
            assert reactor.run(ask(link.address, Question.CONTACTS)) == [("127.0.0.1", 1)]
            mark("answered")
    """)
    launcher = launchers.start("-n 2 --restarts 1 --prefix job.py", stderr=subprocess.STDOUT)
    launchers.wait_for("answered")
    assert "rank 1 was killed" in launchers.finish(launcher).stdout
