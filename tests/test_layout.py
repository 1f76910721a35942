"""The source keeps the shape that docs/architecture.md describes. import-linter checks the floors."""

import ast
import importlib

import pytest
from helpers import ROOT

SCRIPTS = sorted([*ROOT.glob("*.py"), *ROOT.glob("prune_commands/*.py")])
LIB = sorted(ROOT.glob("lib/**/*.py"))
SLOW_OR_OPTIONAL = {"torchvision", "matplotlib", "scipy", "onnx", "onnxruntime", "torch_pruning", "huggingface_hub"}
SLOW_OR_OPTIONAL |= {
    "safetensors",
    "timm",
    "transformers",
    "torch.utils.tensorboard",
    "openvino",
    "onnxscript",
    "pillow_heif",
}
SLOW_OR_OPTIONAL |= {"int8.quantiser", "nms"}  # of lib.export: they import onnx


def tree(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def public_names(module):
    path = ROOT / module.replace(".", "/")
    body = tree(path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).body
    lists = [node.value for node in body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"]
    return {name for listed in lists for name in ast.literal_eval(listed)}


def used_names(script):
    """Pairs of a module of `lib` and a name in it."""
    nodes, modules = list(ast.walk(tree(script))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "lib":
            for name in (alias.name for alias in node.names):
                if node.module == "lib" or name == "values":
                    modules[name] = f"{node.module}.{name}"
                else:
                    yield node.module, name
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_uses_todays_public_names_alone(script):
    used = set(used_names(script))
    assert used
    assert {f"{module}.{name}" for module, name in used if name not in public_names(module)} == set()


def test_only_slow_or_optional_packages_are_imported_inside_functions():
    inside = {
        (getattr(node, "module", None) or node.names[0].name, path.name)
        for path in (*SCRIPTS, *LIB)
        for statement in tree(path).body
        for node in ast.walk(statement)
        if isinstance(node, ast.Import | ast.ImportFrom) and node is not statement
    }
    assert {pair for pair in inside if not {pair[0], pair[0].partition(".")[0]} & SLOW_OR_OPTIONAL} == set()


def test_every_public_definition_has_a_docstring():
    """A method of a public class needs none if it implements one that has."""
    bare = [
        f"{path.name}: {getattr(node, 'name', '')}"
        for path in (*SCRIPTS, *LIB)
        for node in (tree(path), *tree(path).body)
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef)
        and not getattr(node, "name", "").startswith("_")
        and not ast.get_docstring(node)
    ]
    protocols = (
        *importlib.import_module("lib.nas").SearchSpace.__mro__,
        importlib.import_module("lib.training").Batches,
    )
    for package in (f"lib.{path.parent.name}" for path in ROOT.glob("lib/*/__init__.py") if path in LIB):
        for cls in (getattr(importlib.import_module(package), name) for name in public_names(package)):
            if isinstance(cls, type) and cls.__module__.startswith("lib."):
                inherited = {name for base in (*cls.__mro__[1:], *protocols) for name in vars(base)}
                methods = {name: m for name, m in vars(cls).items() if callable(m) or isinstance(m, property)}
                inherited |= set(getattr(cls, "__dataclass_fields__", ()))  # whose default may be a function
                bare += [
                    f"{cls.__name__}.{n}"
                    for n, m in methods.items()
                    if not (m.__doc__ or n in inherited or n[0] == "_")
                ]
    assert bare == []
