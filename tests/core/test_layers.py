"""What may import what. Imports inside functions, and those only for type checkers, count too."""

import ast
import graphlib
from functools import cache

import pytest
from support import jobs

#: From the bottom up, as docs/architecture.md draws them.
COMM_LAYERS = [
    *("_core", "_base", "_system", "protocol", "_transport", "_bootstrap", "_runtime", "_cuda", "_engines"),
    *("_group", "_backends", "_api", "_released_pickles"),
]
#: Libraries, and the only modules that may import them.
VENDORS = {
    "mpi4py": ("comm._transport.mpi", "comm._bootstrap.mpi", "comm._backends"),
    "cupy.cuda.nccl": ("comm._backends",),
    "cupy_backends": ("comm._backends",),
}


@cache
def sources():
    """The syntax tree of every module by its name, and the names of the packages."""
    trees, packages = {}, set()
    for folder, prefix in (("collectives", []), ("comm", ["collectives"]), ("topology", ["collectives"])):
        for path in (jobs.ROOT / folder).rglob("*.py"):
            if path.resolve() == path:
                parts = [*prefix, *path.relative_to(jobs.ROOT).with_suffix("").parts]
                name = ".".join(parts).removesuffix(".__init__")
                trees[name] = ast.parse(path.read_text())
                packages |= {name} if path.stem == "__init__" else set()
    assert len(trees) > 150
    return trees, packages


def imported_names(module):
    trees, packages = sources()
    for node in ast.walk(trees[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = module.rsplit(".", node.level - (module in packages))[0] if node.level else ""
            yield from (".".join(filter(None, [base, node.module, alias.name])) for alias in node.names)


def imported_modules(module):
    """Those of this project."""
    known = {*sources()[0], "collectives.comm._core"}
    ours = [name for name in imported_names(module) if name.partition(".")[0] == "collectives"]
    return {name if name in known else name.rpartition(".")[0] for name in ours} - {module}


def height(module):
    """Its place in the layers. The root of `comm` stands on all of it."""
    _, folder, layer, *_ = *module.split("."), "", ""
    if folder == "topology":
        return -1
    if folder == "comm":
        return COMM_LAYERS.index(layer) if layer else len(COMM_LAYERS)
    return len(COMM_LAYERS) + 1


def test_imports_run_down_the_layers():
    upward = [(a, b) for a in sources()[0] for b in imported_modules(a) if height(b) > height(a)]
    assert upward == []


def test_no_imports_run_in_a_circle():
    graph = {module: imported_modules(module) for module in sources()[0]}
    assert sum(map(len, graph.values())) > 500
    graphlib.TopologicalSorter(graph).prepare()


def above_comm():
    return [module for module in sources()[0] if height(module) > len(COMM_LAYERS)]


def test_collectives_takes_only_what_comm_exports():
    taken = {b for a in above_comm() for b in imported_modules(a) if b.startswith("collectives.comm.")}
    assert taken and all(name.startswith("collectives.comm._api.") for name in taken), taken


def private_attributes(modules, context):
    for module in modules:
        for node in ast.walk(sources()[0][module]):
            is_private = isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__"
            if is_private and isinstance(node.ctx, context):
                yield module, getattr(node.value, "id", None), node.attr


def private_names(modules):
    """The attributes that these modules give their own objects, and their functions."""
    nodes = (node for module in modules for node in ast.walk(sources()[0][module]))
    stored = {name for _, owner, name in private_attributes(modules, ast.Store) if owner == "self"}
    return stored | {node.name for node in nodes if isinstance(node, ast.FunctionDef)}


def test_collectives_touches_no_private_attribute_of_comm():
    in_comm = [module for module in sources()[0] if 0 <= height(module) <= len(COMM_LAYERS)]
    theirs = private_names(in_comm) - private_names(sources()[0].keys() - in_comm)
    assert {"_group", "_control", "_engines"} <= theirs
    uses = private_attributes(above_comm(), ast.Load | ast.Store)
    assert [(module, name) for module, owner, name in uses if owner != "self" and name in theirs] == []


@pytest.mark.parametrize("library", VENDORS)
def test_only_its_own_folders_talk_to_a_library(library):
    allowed = tuple(f"collectives.{name}" for name in VENDORS[library])
    users = {a for a in sources()[0] for name in imported_names(a) if name.startswith(library)}
    assert {module for module in users if not module.startswith(allowed)} == set()


def test_only_collectives_imports_torch_and_topology_imports_no_gpu_library():
    for module in set(sources()[0]) - set(above_comm()):
        forbidden = {"torch", "cupy"} if height(module) < 0 else {"torch"}
        assert not forbidden & {name.partition(".")[0] for name in imported_names(module)}, module
