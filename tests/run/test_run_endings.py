"""Deaths, failures and signals, on one host. The `launchers` fixture checks that no process is left."""

import os
import signal

import pytest
from spawn.leftovers import eventually, running_in

pytestmark = pytest.mark.slow


def test_a_killed_rank_is_replaced_and_the_job_ends_as_if_undisturbed(launchers, training):
    launchers.write(training(until="rank == 0 and link.is_newcomer", then="if link.process == 0: die()"))
    done = launchers.run("-n 2 --restarts 1 job.py")
    assert "rank 0 was killed by signal 9 (SIGKILL" in done.stderr
    assert sorted(done.stdout.splitlines()) == ["0 of 2 agrees", "1 of 2 agrees"]


def test_sigterm_ends_the_loop_on_all_ranks(launchers, training):
    launchers.write(training(until="False", then="mark(f'ready-{rank}')"))
    launcher = launchers.start("-n 2 --restarts 1 job.py")
    launchers.wait_for("ready-0", "ready-1")
    launcher.terminate()
    assert sorted(launchers.finish(launcher).stdout.splitlines()) == ["0 of 2 agrees", "1 of 2 agrees"]


def test_a_frozen_rank_is_not_awaited(launchers, training):
    freeze = "if rank == 2: os.kill(os.getpid(), signal.SIGSTOP)"
    launchers.write(training(until="step.comm.size == 2", then=freeze, options="heartbeat_timeout=2"))
    assert "the job has dropped rank 2" in launchers.run("-n 3 job.py").stderr


@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("sys.exit(3)", 3), ("cc.abort(comm, 4)", 4)])
def test_a_failure_gives_its_status_and_is_not_replaced(launchers, ending, status):
    launchers.write(f"comm = cc.init()\nif rank == 1: {ending}\ncc.barrier(comm)")
    stderr = launchers.run("-n 2 --restarts 1 job.py", status).stderr
    assert "the job has failed" in stderr and "replacement" not in stderr


def test_an_empty_seat_ends_the_job(launchers):
    launchers.write("die() if rank else cc.init()")
    stderr = launchers.run("-n 2 job.py", 137).stderr
    assert "before the ranks had met" in stderr and "ending rank 0" in stderr


def test_a_replacement_takes_the_empty_seat(launchers):
    launchers.write("die() if link.process == 1 else say(cc.init().size)")
    assert launchers.run("-n 2 --restarts 1 job.py").stdout == "2\n2\n"


def test_the_launcher_bears_witness(launchers):
    launchers.write("""
        import pickle
        from collectives.comm._bootstrap import handshake, reactor
        from collectives.comm._bootstrap.launcher_link import Question, ask
        from collectives.comm._bootstrap.witness import Witness

        def answer(*question):
            return reactor.run(ask(link.address, *question))

        witness = Witness("host", link)
        join()
        if rank == 1:
            witness.note_giving_up([witness.card._replace(id="given up")])
            Path("card").write_bytes(pickle.dumps((*witness.card,)))
            mark("written")
            wait_for("asked")
            die()
        wait_for("written")
        card = pickle.loads(Path("card").read_bytes())
        say(answer(Question.HAS_EXITED, card, "me"), answer(Question.CONTACTS))
        mark("asked")
        while not answer(Question.HAS_EXITED, card, "me"):
            time.sleep(0.01)
        say(answer(Question.HAS_EXITED, card, "given up"), answer(Question.EXPECTS_NEWCOMER))
        os.environ["COLLECTIVES_SECRET"] = "another"
        try:
            answer(Question.CONTACTS)
        except handshake.WrongKeyError:
            say("refused")
    """)
    assert launchers.run("-n 2 job.py").stdout == "False []\nFalse False\nrefused\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "senders", [[os.kill], [os.killpg], [os.kill, os.killpg]], ids=["one", "all", "both"]
)
def test_each_rank_gets_a_signal_once(launchers, number, senders):
    launchers.write(f"""
        if rank == 1:
            os.setsid()
        heard = []
        signal.signal({number}, lambda *_: heard.append(1))
        mark(f"ready-{{rank}}")
        while not heard:
            time.sleep(0.01)
        time.sleep(0.5)
        say(len(heard))
    """)
    launcher = launchers.start("-n 2 job.py")
    launchers.wait_for("ready-0", "ready-1")
    for send in senders:
        send(launcher.pid, number)
    assert launchers.finish(launcher).stdout == "1\n1\n"


def test_ctrl_c_gives_its_status(launchers):
    launchers.write("cc.init(); mark(f'ready-{rank}'); time.sleep(600)")
    launcher = launchers.start("-n 2 --restarts 1 job.py")
    launchers.wait_for("ready-0", "ready-1")
    os.killpg(launcher.pid, signal.SIGINT)
    assert "replacement" not in launchers.finish(launcher, 130).stderr


def test_a_second_signal_ends_the_ranks(launchers):
    launchers.write("signal.signal(signal.SIGTERM, lambda *_: mark('heard')); mark('ready'); time.sleep(600)")
    launcher = launchers.start("-n 1 job.py")
    launchers.wait_for("ready")
    launcher.terminate()
    launchers.wait_for("heard")
    launcher.terminate()
    assert "ending rank 0" in launchers.finish(launcher, 143).stderr


def test_no_process_outlives_a_killed_launcher(launchers, tmp_path):
    launchers.write("""
        import subprocess

        subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(f"ready-{rank}")
        time.sleep(600)
    """)
    launcher = launchers.start("-n 2 --prefix job.py")
    launchers.wait_for("ready-0", "ready-1")
    assert len(running_in(tmp_path)) >= 7
    launcher.kill()
    assert eventually(lambda: not running_in(tmp_path))
