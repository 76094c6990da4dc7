"""Rules of the source that ruff cannot hold: what has a docstring, and that a class's name is its own."""

import ast
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "paceline"
MODULES = {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
CLASSES = [(path, node) for path, module in MODULES.items() for node in module.body if isinstance(node, ast.ClassDef)]
BY_NAME = {node.name: node for _, node in CLASSES}


def public_functions(node):
    return [item for item in node.body if isinstance(item, ast.FunctionDef) and not item.name.startswith("_")]


def bases(node):
    names = [ast.unparse(base).partition("[")[0] for base in node.bases]
    return [*names, *(name for base in names if base in BY_NAME for name in bases(BY_NAME[base]))]


def is_explained_elsewhere(node, method):
    """By the method that it overrides, by its getter, or by the class that a Protocol's docstring names."""
    ours = [BY_NAME[base] for base in bases(node) if base in BY_NAME]
    has_foreign_base = set(bases(node)) - {*BY_NAME, "ABC", "Struct", "msgspec.Struct", "NamedTuple"}
    same = [other for owner in (node, *ours) for other in public_functions(owner) if other.name == method.name]
    implemented = [
        port for port in BY_NAME.values() if "Protocol" in bases(port) and port.name in (ast.get_docstring(node) or "")
    ]
    same += [other for port in implemented for other in public_functions(port) if other.name == method.name]
    return has_foreign_base or any(map(ast.get_docstring, same))


def test_every_module_class_and_public_function_has_a_docstring():
    lacking = [path for path, module in MODULES.items() if not ast.get_docstring(module)]
    for path, module in MODULES.items():
        lacking += [f"{path} {item.name}" for item in public_functions(module) if not ast.get_docstring(item)]
    for path, node in CLASSES:
        lacking += [f"{path} {node.name}"] * (not ast.get_docstring(node))
        methods = (
            method for method in public_functions(node) if not (ast.get_docstring(method) or node.name[0] == "_")
        )
        lacking += [f"{path} {node.name}.{m.name}" for m in methods if not is_explained_elsewhere(node, m)]
    assert not lacking, "\n".join(lacking)


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == ["Embedding"]  # As PyTorch and Keras name it.
