"""A process that some launcher started is never silently rank 0 of 1, and a lone process is never nagged."""

from importlib.util import find_spec

import pytest
from scenes import scene

import collectives as cc
from collectives.comm._system import launchers

#: What each launcher tells one of several processes, and the rank, size and local rank in it.
SEVERAL = {
    "PMIX_RANK=1": (1, None, 0),
    "PALS_RANKID=1": (1, None, 0),
    "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4 PMIX_RANK=5": (5, None, 1),
    "PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=4": (0, 4, 0),
    "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PMI_RANK=5 PMI_SIZE=8": (5, 8, 1),
    "ALPS_APP_PE=1": (1, None, 0),
    "PMI_RANK=1": (1, None, 0),
    "PMI_ID=1 MPI_LOCALNRANKS=1 MPI_LOCALRANKID=0": (1, None, 0),
    "FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1 PMI_RANK=5 PMI_SIZE=8": (5, 8, 1),
    "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2": (0, 2, 0),
    "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=0": (0, 6, 0),
    "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1": (3, 4, 1),
    "SLURM_PROCID=3 SLURM_NTASKS=4": (3, None, 0),
    "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PALS_RANKID=1": (1, None, 0),
    "RANK=1 WORLD_SIZE=2": (1, 2, 0),
    "RANK=0 WORLD_SIZE=2": (0, 2, 0),
    "LOCAL_RANK=0 WORLD_SIZE=2 NODE_RANK=0": (0, 2, 0),
    "LOCAL_RANK=1 WORLD_SIZE=2 NODE_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1": (1, 2, 1),
    "NODE_RANK=1 WORLD_SIZE=2": (1, 2, 0),
}
#: These may be one of several processes, or the only one.
UNSURE = [
    "HOROVOD_RANK=1 HOROVOD_SIZE=2",
    "PALS_RANKID=0",
    "ALPS_APP_PE=0",
    "PMI_RANK=0",
    "LOCAL_RANK=1",
    "RANK=1 MASTER_ADDR=localhost",
]
ALONE = [
    "",
    "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0",
    "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 MASTER_ADDR=localhost",
    "RANK=8",
    "WORLD_SIZE=100",
    "PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=1",
]

TRY_ALL = f"""
    import warnings
    def outcome(start):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                start().close()
            except cc.LaunchError as error:
                return "refused" if "mpirun" in str(error) else error
        warned = any("rank 0 of 1" in str(w.message) and "mpirun" in str(w.message) for w in caught)
        return "warned" if warned else caught or "silent"
    def outcomes():
        starts = (cc.init, lambda: cc.init("mpi"), lambda: cc.init(["mpi", "noop"]), cc.MPICommunicator)
        return *map(outcome, starts), outcome(lambda: cc.init("noop"))
    def try_environments():
        for variables in {[*ALONE, *UNSURE, *SEVERAL]!r}:
            added = dict(pair.split("=") for pair in variables.split())
            os.environ.update(added)
            say(variables, "->", *outcomes())
            for name in added:
                del os.environ[name]
"""


@pytest.mark.parametrize(("variables", "place"), SEVERAL.items(), ids=SEVERAL)
def test_a_launcher_gives_the_place_in_the_job(monkeypatch, variables, place):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert launchers.detect()[1:] == place


def test_a_line_ending_is_no_part_of_a_number(monkeypatch):
    monkeypatch.setenv("RANK", "1\r")
    monkeypatch.setenv("WORLD_SIZE", " 2\r")
    assert launchers.detect()[1:] == (1, 2, 0)


@pytest.mark.parametrize(
    ("name", "text"), [("RANK", "-1"), ("RANK", "1.0"), ("RANK", ""), ("WORLD_SIZE", "two")]
)
def test_the_warning_names_a_variable_that_cannot_be_read(monkeypatch, name, text):
    usual = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for variable, value in (usual | {name: text}).items():
        monkeypatch.setenv(variable, value)
    with pytest.warns(RuntimeWarning, match=f"{name} is '{text}', not a whole number"):
        cc.init().close()


@scene(TRY_ALL + "    try_environments()", None)
def test_every_way_to_start_is_refused_or_warns_unless_the_process_is_alone(ran):
    expected = {"refused": SEVERAL, "warned": UNSURE, "silent": ALONE}
    ran.ended_well(
        *(f"{variables} -> {f'{word} ' * 4}silent" for word, cases in expected.items() for variables in cases)
    )


@scene(
    "os.environ.update(VARIANT); cc.init()",
    None,
    variants={
        "PMIx": "PMIX_RANK='1'",
        "PALS": "PALS_RANKID='1'",
        "aprun": "ALPS_APP_PE='1'",
        "torch": "RANK='1', WORLD_SIZE='2'",
    },
)
def test_the_refusal_comes_when_mpi_has_yet_to_start_too(ran):
    ran.ended_badly("collectives.LaunchError", "mpirun")


@scene(
    """
    import warnings
    warnings.simplefilter("error")
    cc.init("mpi").close()
    for name in list(os.environ):
        if name.startswith(("PMI", "OMPI_COMM_WORLD", "MPI_LOCAL")):
            del os.environ[name]
    for name in ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"):
        os.environ.update({name: str(RANK)}, RANK=str(RANK), WORLD_SIZE="2", LOCAL_RANK=str(RANK))
        say(name, cc.all_reduce(cc.init(), RANK + 1))
        del os.environ[name]
    """
)
def test_a_launcher_that_gives_no_size_joins_if_mpi_sees_the_job(ran):
    ran.ended_well("PMIX_RANK 3", "PALS_RANKID 3", "ALPS_APP_PE 3")


@scene(
    """
    sys.modules["mpi4py"] = None
    say(cc.init().backend)
    """,
    None,
    env={"ALPS_APP_PE": "0"},
)
def test_what_may_be_a_job_of_one_needs_no_mpi(ran):
    ran.ended_well("noop")
    assert "RuntimeWarning: collectives: this process is rank 0 of 1" in ran.stderr


@scene(
    TRY_ALL
    + """
    import multiprocessing
    def work(name, variables):
        os.environ.update(variables)
        say(name, *outcomes())
    if __name__ == "__mp_main__":
        say("on import", outcome(cc.init))
    if __name__ == "__main__":
        for method, name, variables in [
            ("fork", "forked", {}),
            ("spawn", "spawned", {}),
            ("fork", "with a rank", dict(RANK="0", WORLD_SIZE="2", LOCAL_RANK="0")),
        ]:
            child = multiprocessing.get_context(method).Process(target=work, args=(name, variables))
            child.start()
            child.join()
        say("parent", outcome(cc.init))
    """,
    None,
)
def test_a_child_of_multiprocessing_warns(ran):
    ran.ended_well(
        "forked warned warned warned warned silent",
        "spawned warned warned warned warned silent",
        "with a rank refused refused refused refused silent",
        "on import warned",
        "parent silent",
    )


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_rank_of_another_torch_group_warns():
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.warns(RuntimeWarning, match="rank 0 of 1.*torch.distributed has 2 ranks"):
            cc.init().close()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["MPICommunicator", "NCCLCommunicator"])
def test_ranks_on_threads_cannot_open_an_mpi_communicator(name):
    with pytest.raises(cc.UsageError, match=rf"{name}: .*threads.*collectives\.init\(\)"):
        cc.testing.run(2, lambda _: getattr(cc, name)())
