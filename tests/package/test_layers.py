"""The one rule of the package's layers that import-linter cannot check."""

import ast
from pathlib import Path

import intel_ext

PACKAGE = Path(intel_ext.__file__).parent


def taken_from_the_top(file):
    top = (len(file.relative_to(PACKAGE).parts), None), (0, "intel_ext")
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names if name.name == "intel_ext")
        elif isinstance(node, ast.ImportFrom) and (node.level, node.module) in top:
            yield from (name.name for name in node.names)


def test_inner_modules_take_only_the_compiled_module_from_the_package():
    inner = set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}
    taken = {(file, name) for file in inner for name in taken_from_the_top(file)}
    assert taken, "nothing was read"
    assert [(file, name) for file, name in taken if name != "_C"] == []
