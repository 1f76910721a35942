"""The source keeps the shape that docs/architecture.md describes. import-linter checks the floors."""

import ast
import importlib
import re

import pytest
from helpers import ROOT

SCRIPTS = sorted([*ROOT.glob("*.py"), *ROOT.glob("*_commands/*.py")])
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
    "ncnn",
}
SLOW_OR_OPTIONAL |= {"int8.quantiser", "nms", "cascade"}  # of lib.export: they import onnx
RESEARCHERS_NAMES = {"resnet_nas", "RetinaFace", "CosineDecay", "PriorBox"}


def tree(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def public_names(package):
    """The names that a package passes on."""
    body = tree(ROOT / package.replace(".", "/") / "__init__.py").body
    return {alias.name for node in body if isinstance(node, ast.ImportFrom) and node.level == 1 for alias in node.names}


@pytest.mark.parametrize("package", [path.parent.name for path in sorted(ROOT.glob("lib/*/__init__.py"))])
def test_a_package_passes_on_only_what_the_scripts_the_docs_or_other_packages_use(package):
    readers = [*SCRIPTS, *ROOT.glob("docs/*.md"), *(path for path in LIB if package not in path.parts)]
    words = set(re.findall(r"\w+", " ".join(path.read_text(encoding="utf-8") for path in readers)))
    assert public_names(f"lib.{package}") - words - RESEARCHERS_NAMES == set()


def test_nothing_below_the_scripts_and_their_parser_knows_the_flags_values():
    assert [path.name for path in LIB if "cli" not in path.parts and re.search(r"\bArgs\b", path.read_text())] == []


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
    protocols = importlib.import_module("lib.training").Batches, importlib.import_module("lib.training").Objective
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
