"""The shape of the package: its names, and what imports what."""

import ast
import inspect
import pickle

import pytest
from support import jobs

import collectives as cc

FORBIDDEN = {
    "topology": ("collectives.comm", "collectives._", "mpi4py", "torch", "cupy"),
    "comm": ("collectives._", "collectives.testing", "collectives.torch_backend", "torch"),
    "collectives": ("mpi4py", "cupy.cuda.nccl", "cupy_backends"),
}


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [base, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_run_one_way(folder):
    files = [path for path in (jobs.ROOT / folder).rglob("*.py") if path.resolve() == path]
    assert len(files) > 10
    for path in files:
        package = ".".join(path.parent.relative_to(jobs.ROOT).parts)
        for name in imports(path, package if folder == "collectives" else f"collectives.{package}"):
            assert not name.startswith(FORBIDDEN[folder]), f"{path} imports {name}"
            public = name.removeprefix("collectives.") in cc.__all__
            assert folder == "collectives" or not public, f"{path} imports {name}"


def test_numpy_users_load_nothing_heavy():
    code = """if True:
        import sys, threading, numpy, collectives as cc
        heavy = {"mpi4py", "torch", "cupy", "rich", "ml_dtypes", "psutil", "matplotlib"}
        assert not heavy & set(sys.modules) and threading.active_count() == 1
        assert cc.all_reduce(cc.init(), numpy.ones(2)).tolist() == [1, 1]
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    jobs.run(None, "-c", code)


def test_only_the_intended_names_are_public():
    for name in cc.__all__:
        assert getattr(cc, name).__doc__, name
    assert {name for name in vars(cc) if name[0].isalpha()} - set(cc.__all__) <= {
        *("comm", "topology", "testing", "torch_backend")
    }


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "reduce_scatter", "all_gather", "barrier"])
def test_c_entry_points_look_like_functions(name):
    function = getattr(cc, name)
    assert function.__name__ == name and inspect.isroutine(function)
    assert next(iter(inspect.signature(function).parameters)) == "comm"
    assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(TypeError, match="comm"):
        function()
