"""cc.Elastic on real processes: losses, newcomers, preemption and errors."""

import pytest
import standin
from support import elastic, jobs
from support.elastic import WithNumpy, WithTorch

slow = pytest.mark.slow


def field(results, name):
    return [each[name] for each in results]


@pytest.mark.parametrize(
    "point", ["backward", *(pytest.param(each, marks=slow) for each in ("begin", "end", "committed"))]
)
def test_a_lost_rank_0_changes_nothing(run, point):
    ran = run(3, f"say('result', **train(WithNumpy(), 20, faults((0, 7, {point!r}))))")
    results = ran.results(WithNumpy, [1, 2])
    assert field(results, "steps") == [20, 20] and field(results, "sizes") == [[3, 2]] * 2
    assert field(results, "rank") == [0, 1]
    assert "rank 0 was killed" in ran.stderr and "Traceback" not in ran.stderr


@slow
@pytest.mark.parametrize("point", ["end", "committed"])
def test_a_loss_at_the_last_step(run, point):
    ran = run(3, f"say('result', **train(WithNumpy(), 5, faults((0, 4, {point!r}))))")
    results = ran.results(WithNumpy, [1, 2])
    assert field(results, "steps") == [5, 5] and field(results, "rank") == [0, 1]


@slow
@pytest.mark.parametrize("overlap", [False, True])
def test_gradient_sync_and_batch_norm_follow_the_members(run, overlap):
    source = f"""
    plan = faults((0, 3, "backward"), (2, 5, "end"))
    say("result", **train(WithTorch(overlap={overlap}), 200, until_size(3, 6, plan)))
    """
    ran = run(3, source, "--restarts", 2)
    results = ran.results(WithTorch, [0, 1, 2])
    assert results[1]["sizes"][:2] == [3, 2] and results[1]["sizes"][-1] == 3 and results[1]["rank"] == 0
    assert "Warning" not in ran.stderr


@slow
def test_hosts_reduce_in_two_levels_after_a_loss(run_without_launcher):
    source = "say('result', **train(WithTorch(), 12, faults((0, 3, 'backward'), (3, 7, 'backward'))))"
    ran = run_without_launcher(5, source, hosts=2)
    ran._replace(status=0).results(WithTorch, [1, 2, 4])


def test_a_replacement_joins_with_the_state_and_the_index(run):
    source = "say('result', **train(WithNumpy(), 100, until_size(2, 3, faults((0, 3, 'end')))))"
    newcomer, founder = run(2, source, "--restarts", 1).results(WithNumpy, [0, 1])
    assert (founder["sizes"], founder["rank"]) == ([2, 1, 2], 0)
    assert (newcomer["sizes"], newcomer["rank"], newcomer["steps"]) == ([2], 1, 100)


@slow
def test_a_newcomer_skips_the_loops_that_are_over(run):
    source = """
    state = State(seen=[])
    job = cc.Elastic(state, min_size=2)
    for epoch in range(3):
        for step in job.steps(4, start=1 + IS_NEWCOMER * (epoch < 2)):
            with step:
                if (RANK, epoch, step.index, IS_NEWCOMER) == (1, 1, 1, False):
                    send()
            if step.committed:
                state.seen.append([epoch, step.index, step.comm.size])
    say("seen", seen=state.seen)
    """
    ran = run(2, source, "--restarts", 1)
    expected = [[epoch, index, 2] for epoch in range(3) for index in (1, 2, 3)]
    assert field(ran.all("seen"), "seen") == [expected] * 2, ran.stderr


@slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_while_the_others_start_is_replaced(run, victim):
    source = f"""
    import threading
    if RANK == {victim} and not os.path.exists("died"):
        threading.Timer(1, lambda: (open("died", "w").close(), send())).start()
    while RANK == 2 and not os.path.exists("died"):
        time.sleep(0.05)
    time.sleep(0.2 * (RANK == 2))
    say("result", **train(WithNumpy(), 5))
    """
    assert field(run(3, source, "--restarts", 1).results(WithNumpy, [0, 1, 2]), "sizes") == [[3]] * 3


@slow
def test_too_few_survivors(run):
    ran = run(3, "train(WithNumpy(), 20, faults((1, 2, 'end'), (0, 5, 'end')), min_size=2)")
    assert ran.status == 1
    assert "Elastic: rank 0 was killed or cut off. 1 rank(s) are left, and min_size is 2" in ran.stderr


BAD_NEWCOMERS = {
    "model": (
        "training = WithTorch(width=5 if IS_NEWCOMER else 8)",
        "MismatchError: Elastic: this process cannot join the job. parameter 0.weight of object 0 "
        "(Sequential): float64[5, 6] here, and float64[8, 6] in the job",
    ),
    "objects": (
        "training.objects *= 1 + IS_NEWCOMER",
        "the objects: object 0 (State), object 1 (State), object 2 (State) here",
    ),
    "secret": (
        "os.environ.update({'COLLECTIVES_SECRET': 'other'} if IS_NEWCOMER else {})",
        "LaunchError: Elastic: this process has another secret than the job",
    ),
    "state": (
        "State.load_state_dict = (lambda *_: 1 / 0) if IS_NEWCOMER else State.load_state_dict",
        "could not load the state of rank 0: division by zero",
    ),
    "init": ("IS_NEWCOMER and cc.init()", "only cc.Elastic can join"),
}


@slow
@pytest.mark.parametrize("case", BAD_NEWCOMERS)
def test_a_bad_newcomer_gets_the_error_and_the_job_goes_on(run, case):
    fault, message = BAD_NEWCOMERS[case]
    source = f"""
    import atexit
    if IS_NEWCOMER:
        atexit.register(lambda: open("gone", "w").close())
    training = WithNumpy()
    {fault}
    def hook(step, point):
        faults((0, 3, "end"))(step, point)
        if point == "committed" and step.index > 3 and not os.path.exists("gone"):
            time.sleep(0.25)
    say("result", **train(training, 200, hook))
    """
    ran = run(3, source, "--restarts", 3)
    results = ran.results(WithTorch if case == "model" else WithNumpy, [1, 2])
    assert field(results, "sizes") == [[3, 2]] * 2 and field(results, "repeats") == [1, 1]
    assert ran.stderr.count(message) == 1, ran.stderr


@slow
@pytest.mark.parametrize("point", ["backward", "committed"])
def test_an_exception_ends_the_job(run, point):
    source = f"""
    def hook(step, point):
        assert (RANK, step.index, point) != (1, 4, {point!r}), "a bug"
        say("step", index=step.index)
    say("result", **train(WithNumpy(), 20, hook))
    """
    ran = run(3, source, "--restarts", 1)
    assert ran.status == 1 and "a bug" in ran.stderr
    assert max(field(ran.all("step"), "index")) <= 5 and not ran.all("result")


@slow
@pytest.mark.parametrize(
    ("error", "goes_on"), [("ValueError", False), ("SystemExit(3)", False), ("SystemExit", True)]
)
def test_an_exception_in_a_step_ends_the_job_even_if_it_is_caught(run_without_launcher, error, goes_on):
    source = f"""
    def hook(step, point):
        if (RANK, step.index, point) == (1, 4, "backward"):
            raise {error}
    try:
        say("result", **train(WithNumpy(), 20, hook))
    except ValueError:
        pass
    """
    ran = run_without_launcher(3, source, hosts=3)
    assert len(ran.all("result")) == 2 * goes_on and ("has ended the job" in ran.stderr) != goes_on


@slow
def test_an_exception_that_all_catch_leaves_time_to_save(run):
    source = """
    try:
        with next(cc.Elastic().steps(1)):
            raise TimeoutError
    except TimeoutError:
        time.sleep(3 * RANK)
        say("saved")
    """
    ran = run(2, source)
    assert (ran.status, len(ran.all("saved"))) == (0, 2)


@slow
def test_ctrl_c_on_one_rank_is_no_loss(run):
    ran = run(2, "train(WithNumpy(), 20, faults((1, 4, 'backward', signal.SIGINT)))", "--restarts", 1)
    assert ran.status == 130 and "replacement" not in ran.stderr


@slow
def test_no_other_state_stands_in_for_that_of_rank_0(run):
    source = """
    state = State(value=RANK)
    if RANK == 0:
        state.state_dict = send
    cc.Elastic(state)
    """
    ran = run(3, source)
    assert ran.status == 1 and "none of them has the job's state" in ran.stderr


@slow
def test_a_later_elastic_has_the_ranks_that_are_left_and_no_newcomer_from_an_earlier_one(run):
    source = """
    say("result", **train(WithNumpy(), 100, until_size(3, 3, faults((0, 3, "end")))))
    assert cc.all_reduce(cc.init(), 1) == 3
    def hook(step, point):
        faults((1, 3, "end"))(step, point)
        if point == "committed" and step.index > 3 and not os.path.exists("gone"):
            time.sleep(0.25)
    say("later", **train(WithNumpy(), 100, hook))
    """
    gone = "\n    import atexit\n    atexit.register(lambda: open('gone', 'w').close())"
    ran = run(3, gone + source, "--restarts", 2)
    ran.results(WithNumpy, [0, 1, 2])
    assert field(ran.all("later"), "sizes") == [[3, 2]] * 2
    assert "the script's number 1 here, and the script's number 2 in the job" in ran.stderr


@slow
def test_one_stopped_rank_of_two_ends_the_job(run):
    ran = run(2, "train(WithNumpy(), 20, faults((1, 7, 'end', signal.SIGSTOP)), heartbeat_timeout=1)")
    assert ran.status == 1 and "only 1 of 2 ranks" in ran.stderr


@slow
def test_a_failure_with_nobody_lost_is_not_repeated_for_ever(run):
    source = """
    job = cc.Elastic()
    part = job.comm.split(0)
    for step in job.steps(3):
        with step:
            cc.barrier(part) if RANK else part.close()
    """
    ran = run(2, source)
    assert ran.status == 1 and "has all its present ranks" in ran.stderr and "has closed" in ran.stderr


def test_a_rank_that_gets_sigterm_leaves_and_no_step_is_repeated(run):
    source = "say('result', **train(WithNumpy(), 20, faults((0, 7, 'backward', signal.SIGTERM))))"
    results = run(3, source, "--restarts", 1).results(WithNumpy, [1, 2])
    assert field(results, "repeats") == [0, 0] and field(results, "preempted") == [False, False]
    assert field(results, "sizes") == [[3, 2]] * 2


@slow
def test_if_all_get_sigterm_all_end_at_the_same_step(run):
    source = """
    from collectives._elastic import lifecycle
    lifecycle._SIGNAL_SPREAD = 30  # on a busy machine, the shell may be late
    def hook(step, point):
        if (RANK, step.index, point) == (1, 7, "end"):
            send(signal.SIGTERM)
            os.system(f"(sleep 0.02; kill {' '.join(map(str, pids))}) &")
    pids = cc.all_gather_object(cc.init(), os.getpid())
    result = train(WithNumpy(), 20, hook, min_size=3)
    time.sleep(0.3)  # a second signal must not cut the saving short
    say("result", **result)
    """
    results = run(3, source).results(WithNumpy, [0, 1, 2])
    assert field(results, "steps") == [8] * 3 and field(results, "preempted") == [True] * 3


@slow
def test_a_stopped_rank_is_dropped_and_not_waited_for(run):
    source = """
    say("result", **train(WithNumpy(), 20, faults((1, 7, "backward", signal.SIGSTOP)), heartbeat_timeout=1))
    """
    ran = run(3, source)
    ran.results(WithNumpy, [0, 2])
    assert "rank 1 has been silent for 1 s" in ran.stderr


@pytest.mark.parametrize("ranks", [None, 2], ids=["alone", "mpirun"])
def test_the_same_script_runs_without_recovery(tmp_path, ranks):
    source = """
    say("result", **train(WithNumpy(), 20, faults((0, 12, "end", signal.SIGTERM)), min_size=2))
    """
    script = elastic.write_script(tmp_path, source)
    results = elastic.Ran.of(jobs.run(ranks, script)).results(WithNumpy, list(range(ranks or 1)))
    assert {(each["steps"], each["preempted"], each["backend"]) for each in results} == {
        (13, True, "mpi" if ranks else "noop")
    }


@slow
@pytest.mark.skipif(bool(standin.unavailable()), reason=standin.unavailable() or "")
def test_a_gpu_job_builds_nccl_again(run, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    source = """
    import standin; standin.install()
    import cupy
    plan = faults((0, 3, "backward"), (1, 6, "end"))
    def hook(step, point):
        plan(step, point)
        assert step.comm.device == f"cuda:{RANK}" and (point != "end" or step.comm.stats()["paths"]["nccl"])
    say("result", **train(WithCupy(), 200, until_size(3, 7, hook)))
    """
    results = run(3, source, "--restarts", 2, env={"STANDIN_DEVICES": "4"}).results(WithNumpy, [0, 1, 2])
    assert field(results, "backend") == ["nccl"] * 3 and results[2]["sizes"][-1] == 3
