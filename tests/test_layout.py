"""Imports run one way, and what a hosted runner uses needs no torch."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "autokernel_ci"
LAYERS = [
    "cli",
    "interop setup",
    "nightly gate",
    "github reporting",
    "search",
    "judge",
    "profiling",
    "fusion",
    "measure sandbox",
    "project",
    "runtime",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
WATCH = """
import os, sys, traceback

def watch(event, args):
    if event == "import" and args[0].split(".")[0] == "torch":
        traceback.print_stack()
        os._exit(1)

sys.addaudithook(watch)
"""


def imported_names(source, package):
    """Those inside functions and under TYPE_CHECKING count too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return names


def upward_imports(source, package):
    own = DEPTH[package.split(".")[1]]
    ours = [name for name in imported_names(source, package) if name.startswith("autokernel_ci.")]
    return [name for name in ours if DEPTH.get(name.split(".")[1], own) < own]


def import_cycle(files):
    """`files` has the source of each module, by its dotted path; a package's ends in `.__init__`."""
    modules = {name.removesuffix(".__init__") for name in files}
    graph = {}
    for file, source in files.items():
        names = imported_names(source, file.rpartition(".")[0])
        homes = {name if name in modules else name.rpartition(".")[0] for name in names}
        graph[file.removesuffix(".__init__")] = homes & modules
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def dotted(path):
    return ".".join(path.relative_to(PACKAGE.parent).parts)


def test_every_package_has_a_layer():
    assert {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")} == set(DEPTH)


@pytest.mark.parametrize("name", DEPTH)
def test_imports_run_one_way(name):
    found = [
        f"{path.relative_to(PACKAGE)} imports {module}"
        for path in (PACKAGE / name).rglob("*.py")
        for module in upward_imports(path.read_bytes(), dotted(path.parent))
    ]
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import autokernel_ci.cli.running",
        "from autokernel_ci import search",
        "from ..github import api",
        "def late():\n    from autokernel_ci.reporting.night import night_summary",
    ],
)
def test_each_form_of_an_upward_import_is_seen(source):
    assert upward_imports(source, "autokernel_ci.judge")


def test_no_modules_import_each_other():
    assert not import_cycle(
        {dotted(path.with_suffix("")): path.read_bytes() for path in PACKAGE.rglob("*.py")}
    )


@pytest.mark.parametrize(
    "back",
    ["if TYPE_CHECKING:\n    from p.a import A", "def late():\n    from p import a", "from . import a"],
)
def test_each_form_of_a_cycle_is_seen(back):
    files = {"p.__init__": "", "p.a": "from p.b import B", "p.b": "import p.c", "p.c": back}
    assert set(import_cycle(files)) == {"p.a", "p.b", "p.c"}


@pytest.mark.parametrize("name", ["cli", "github", "reporting", "setup"])
def test_importing_loads_no_torch(name):
    files = "__init__.py" if name == "cli" else "*.py"  # a command imports its helpers when it runs
    modules = [dotted(path.with_suffix("")) for path in sorted((PACKAGE / name).rglob(files))]
    imports = "".join(f"import {module.removesuffix('.__init__')}\n" for module in modules)
    command = [sys.executable, "-c", WATCH + imports]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert modules and done.returncode == 0, done.stderr
