"""Compile a script's file so that `import numpy` gives `minirt.numpy`.

The syntax tree is rewritten. So nothing changes for other modules, and no frame is added to a
traceback.
"""

import ast
import builtins
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from minirt.runner.library_calls import BYTE_READERS

_NUMPYS_ARRAY = "__import__('numpy').ndarray"
_BIND = "__bind__"
_OF_CONTAINERS = frozenset({"add", "append", "appendleft", "extend", "format", "get", "join"})
_OF_FILES = frozenset({"readinto", "sendall", "update", "write", "writeframes"})
"""Calls of methods with these names are never bound, and always."""


class Rewriter:
    """For a script and the modules beside it. The script is the first that it compiles."""

    def __init__(self) -> None:
        self._may_have_kernels = False

    def compiled(self, source: bytes, path: str) -> CodeType:
        tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        packages = _imported(tree)
        self._may_have_kernels |= "minirt" in packages.values()
        if "numba" not in packages.values():  # It compiles only NumPy's own functions.
            if not self._may_have_kernels:  # Any function may become one, and none can call `bind`.
                _LibraryCalls(tree, packages, Path(path).parent).rewrite()
            _Redirection().visit(tree)
        return compile(tree, path, "exec", dont_inherit=True)


def _is_plain_module(path: Path) -> bool:
    return path.is_file() and b"numba" not in path.read_bytes()


def _imported(tree: ast.AST) -> dict[str, str]:
    """The package that each imported name is from. It is empty for a relative import."""
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = (getattr(node, "module", alias.name) or "").partition(".")[0]
                name = alias.asname or alias.name.partition(".")[0]
                found[name + package * (name == "*")] = "" if getattr(node, "level", 0) else package
    return found


class _LibraryCalls(ast.NodeTransformer):
    """Has `library_calls.bind` look at each call that may lead into a library."""

    def __init__(self, tree: ast.Module, packages: dict[str, str], folder: Path) -> None:
        self._tree, self._is_needed = tree, False
        ours = {"", "__main__", "numpy", *sys.stdlib_module_names}
        ours |= {name for name in packages.values() if _is_plain_module(folder / f"{name}.py")}
        self._has_libraries = not ours.issuperset(packages.values())
        definitions = (x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef | ast.ClassDef))
        self._is_foreign = {
            **dict.fromkeys(vars(builtins), False),
            **{
                node.name: self._has_libraries and bool(node.decorator_list) for node in definitions
            },
            **{name: at not in ours or at in BYTE_READERS for name, at in packages.items()},
            "memoryview": True,
        }
        self._modules = packages.keys()

    def rewrite(self) -> None:
        body = self.visit(self._tree).body
        if self._is_needed:
            start = int(ast.get_docstring(self._tree) is not None)
            start += sum(getattr(node, "module", None) == "__future__" for node in body)
            line = ast.ImportFrom("minirt.runner.library_calls", [ast.alias("bind", _BIND)], 0)
            body.insert(start, _at(line, body[start]))

    def _may_leave(self, function: ast.expr) -> bool:
        if isinstance(function, ast.Name):
            return self._is_foreign.get(function.id, self._has_libraries)
        root = function
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id in self._modules:
            return self._is_foreign[root.id]
        method = getattr(function, "attr", None)
        return method in _OF_FILES or (self._has_libraries and method not in _OF_CONTAINERS)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        is_plain = all(isinstance(x, ast.Constant | ast.JoinedStr | ast.Lambda) for x in given)
        leaves = not is_plain and self._may_leave(node.func)
        self.generic_visit(node)
        if not leaves:
            return node
        self._is_needed = True
        bind = ast.copy_location(ast.Name(_BIND, ast.Load()), node.func)
        bound = ast.copy_location(ast.Call(bind, [node.func, *node.args], node.keywords), node)
        return ast.copy_location(ast.Call(bound, [], []), node)


def _is_numpy(name: str | None) -> bool:
    return (name or "").partition(".")[0] == "numpy"


def _at(node: ast.AST, place: ast.AST) -> ast.AST:
    for part in ast.walk(node):
        ast.copy_location(part, place)
    return node


class _Redirection(ast.NodeTransformer):
    def __init__(self) -> None:
        self._spellings: set[str] = set()
        """How the file writes `numpy.ndarray`."""
        self._is_in_subclass = False

    def visit_Import(self, node: ast.Import) -> ast.AST:
        names = []
        for alias in node.names:
            if not _is_numpy(alias.name):
                names.append(alias)
                continue
            bound = alias.asname or "numpy"
            names.append(ast.alias("minirt." + alias.name, bound))
            if alias.asname is None and alias.name != "numpy":  # That binds the package.
                names.append(ast.alias("minirt.numpy", bound))
            self._spellings.add(bound + ".ndarray")
        return _at(ast.Import(names), node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if not node.level and _is_numpy(node.module):
            node.module = f"minirt.{node.module}"
            found = (alias for alias in node.names if alias.name in ("ndarray", "*"))
            self._spellings.update(alias.asname or "ndarray" for alias in found)
        return node

    def _is_array_class(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in self._spellings

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Libraries return NumPy's arrays, which must pass for instances too."""
        is_test = isinstance(node.func, ast.Name) and node.func.id in ("isinstance", "issubclass")
        if (
            is_test
            and len(node.args) == 2
            and any(map(self._is_array_class, ast.walk(node.args[1])))
        ):
            given = node.args[1]
            either = ast.Tuple([given, _numpys_array(given)], ast.Load())
            node.args[1] = ast.copy_location(either, given)
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """A subclass of the array derives from NumPy's, whose hooks it relies on."""
        outer, self._is_in_subclass = (
            self._is_in_subclass,
            any(map(self._is_array_class, node.bases)),
        )
        self.generic_visit(node)
        self._is_in_subclass = outer
        return node

    def visit_Attribute(self, node: ast.Name | ast.Attribute) -> ast.AST:
        if self._is_in_subclass and isinstance(node.ctx, ast.Load) and self._is_array_class(node):
            return _numpys_array(node)
        return self.generic_visit(node)

    visit_Name = visit_Attribute


def _numpys_array(place: ast.AST) -> ast.expr:
    expression = ast.parse(_NUMPYS_ARRAY, mode="eval").body
    _at(expression, place)
    return expression
