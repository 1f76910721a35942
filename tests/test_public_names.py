"""A copied script must keep working, so all that the scripts use of `lib` is public."""

import ast
import importlib
import inspect

import pytest
from helpers import ROOT

SCRIPTS = sorted([*ROOT.glob("*.py"), *ROOT.glob("prune_commands/*.py")])


def used_names(script):
    """Pairs of a module of `lib` and a name in it, other than a module's."""
    nodes, modules = list(ast.walk(ast.parse(script.read_text(encoding="utf-8")))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "lib":
            for name in (alias.name for alias in node.names):
                module = __import__(node.module, fromlist=[name])
                if inspect.ismodule(getattr(module, name)):
                    modules[name] = getattr(module, name).__name__
                else:
                    yield node.module, name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_uses_public_names_alone(script):
    used = set(used_names(script))
    assert used
    assert {f"{module}.{name}" for module, name in used if name not in importlib.import_module(module).__all__} == set()
