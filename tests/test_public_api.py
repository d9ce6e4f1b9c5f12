import ast
import pkgutil
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import plait
from plait.agents import BaseAgent
from plait.runners import Runner
from plait.sessions import InMemorySessionService
from tests import reference

SOURCE = Path(plait.__file__).parent


def test_public_api_is_the_one_in_the_reference():
    assert reference.page() == reference.PAGE.read_text(encoding="utf-8"), (
        "The public API changed. If nothing is removed or renamed, run: python -m tests.reference"
    )


def test_reference_has_every_module_that_exports_names():
    names = [f"plait.{found.name}" for found in pkgutil.iter_modules(plait.__path__) if found.name[0] != "_"]
    exporting = {name for name in names if getattr(import_module(name), "__all__", None)}
    assert exporting == {*reference.MODULES, "plait.cli"}


def test_nothing_private_is_imported_from_langgraph():
    imported = []
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported += [
                    f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names
                ]
    ours = [name for name in imported if name.startswith("langgraph")]
    assert ours
    assert [name for name in ours if "._" in name] == []


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    """Imports in functions and under TYPE_CHECKING count too."""
    trees = {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}
    imports = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[name] |= {each if each in trees else node.module for each in named}
    assert "plait.runtime.driver" in imports["plait.runners.runner"]
    TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("package", ["workers", "server", "cli"])
def test_hosts_use_no_private_part_of_a_runner(package):
    runner = Runner("app", BaseAgent("agent"), InMemorySessionService())
    private = {name for name in dir(runner) if name.startswith("_") and not name.endswith("__")}
    used = []
    for path in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self":
                used.append(f"{path.name}: {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("plait.runners"):
                used += [f"{path.name}: {alias.name}" for alias in node.names if alias.name.startswith("_")]
    assert private
    assert used == []
