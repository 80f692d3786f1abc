import pytest
from support import elastic, jobs


@pytest.fixture
def run(tmp_path):
    """Runs a script under `collectives run`."""

    def run(size, source, *options, env=None):
        arguments = *elastic.run_command(size, *options), elastic.write_script(tmp_path, source)
        return elastic.Ran.of(jobs.run(None, *arguments, env=env, cwd=tmp_path, check=False))

    return run


@pytest.fixture
def run_without_launcher(tmp_path):
    """The same with only torch's variables, so that only a rank of the same host can witness a death."""

    def run(size, source, hosts=1):
        env = jobs.TCP | {"MPIR_CVAR_NUM_CLIQUES": str(hosts)}
        return elastic.Ran.of(jobs.run(size, elastic.write_script(tmp_path, source), env=env, check=False))

    return run
