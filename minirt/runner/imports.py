"""Have `import numpy` give `minirt.numpy` in a script and the modules beside it.

Their import statements are rewritten as they are compiled. So nothing changes for other modules,
no frame is added to a traceback, and running the code costs what it did.
"""

import ast
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

_NEED_NUMPY = frozenset({"numba", "torch", "cv2"})
"""These refuse all arrays but NumPy's own, so a file that imports one of them keeps NumPy."""
_NUMPYS_ARRAY = "__import__('numpy').ndarray"


def compiled(source: bytes, path: str) -> CodeType:
    tree: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    imported = {
        (getattr(node, "module", None) or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    if "numpy" in imported and not imported & _NEED_NUMPY:
        tree = _Redirection().visit(tree)
    return compile(tree, path, "exec", dont_inherit=True)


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


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        """Rewritten code is never cached, as plain Python would pick it up."""
        source = self.get_data(self.path)
        return compiled(source, self.path) if b"numpy" in source else super().get_code(fullname)


class _Finder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        stem = os.path.join(self._folder, package)
        is_there = os.path.isdir(stem) or os.path.isfile(stem + ".py")
        if not is_there or package in ("minirt", "numpy"):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        if spec.loader.path.startswith((stem + os.sep, stem + ".py")):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def redirect_beside(folder: str) -> None:
    """For the modules and packages in `folder`, but not for an environment that lies below it."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(folder))
