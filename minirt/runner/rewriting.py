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
_LIBRARY_CALLS = "__import__('minirt.runner.library_calls', fromlist=['bind'])"
_BIND = "__bind__"
_AMONG: dict[type, type[ast.cmpop]] = {
    **dict.fromkeys([ast.Is, ast.Eq], ast.In),
    **dict.fromkeys([ast.IsNot, ast.NotEq], ast.NotIn),
}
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
            **dict.fromkeys(["bytearray", "bytes", "memoryview"], True),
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
        self._aliases: set[str] = set()
        """The names of that class, and of tuples and unions that have it."""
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

    def _has_array_class(self, node: ast.AST) -> bool:
        match node:
            case ast.Tuple(parts):
                return any(map(self._has_array_class, parts))
            case ast.BinOp(left, _, right):
                return self._has_array_class(left) or self._has_array_class(right)
        return self._is_array_class(node) or getattr(node, "id", None) in self._aliases

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if self._has_array_class(node.value):
            self._aliases.update(each.id for each in node.targets if isinstance(each, ast.Name))
        return self.generic_visit(node)

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        """A pattern takes only a dotted name, so it reaches NumPy's class through ours."""
        if not self._is_array_class(node.cls):
            return self.generic_visit(node)
        numpys = _expression(f"{ast.unparse(node.cls)}._numpys", node)
        other = ast.MatchClass(numpys, node.patterns, node.kwd_attrs, node.kwd_patterns)
        return ast.copy_location(ast.MatchOr([node, ast.copy_location(other, node)]), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Libraries return NumPy's arrays, which must pass for instances too."""
        is_test = isinstance(node.func, ast.Name) and node.func.id in ("isinstance", "issubclass")
        if is_test and len(node.args) == 2 and self._has_array_class(node.args[1]):
            given = node.args[1]
            either = ast.Tuple([given, _numpys_array(given)], ast.Load())
            node.args[1] = ast.copy_location(either, given)
        elif getattr(node.func, "attr", None) == "view":
            node.args = [*map(self._as_numpys, node.args)]
            for keyword in node.keywords:
                keyword.value = self._as_numpys(keyword.value)
        elif len(node.args) > 2 or any(keyword.arg == "buffer" for keyword in node.keywords):
            node.func = self._as_numpys(node.func)  # An array on another object's memory.
        return self.generic_visit(node)

    def _as_numpys(self, node: ast.expr) -> ast.expr:
        return _numpys_array(node) if self._is_array_class(node) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """As for `isinstance`, in `type(x) is np.ndarray`."""
        among, given = _AMONG.get(type(node.ops[0])), node.comparators[0]
        is_type = getattr(getattr(node.left, "func", None), "id", None) == "type"
        if among and is_type and len(node.ops) == 1 and self._is_array_class(given):
            either = ast.Tuple([given, _numpys_array(given)], ast.Load())
            node.ops, node.comparators = [among()], [ast.copy_location(either, given)]
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """NumPy itself calls the hooks of the script's classes. A function that is registered
        for arrays, as with `singledispatch`, is so for both kinds."""
        is_dispatch = node.name in ("__array_function__", "__array_ufunc__")
        if node.name == "__array__" or (is_dispatch and not self._is_in_subclass):
            decorator = "taking_ours" if is_dispatch else "giving_numpys"
            node.decorator_list.append(_expression(f"{_LIBRARY_CALLS}.{decorator}", node))
        for each in [*node.decorator_list]:
            match each:
                case ast.Call(ast.Attribute(attr="register"), [kind]) if self._is_array_class(kind):
                    again = ast.Call(each.func, [_numpys_array(kind)], [])
                    node.decorator_list.insert(0, ast.copy_location(again, each))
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
    return _expression(_NUMPYS_ARRAY, place)


def _expression(source: str, place: ast.AST) -> ast.expr:
    expression = ast.parse(source, mode="eval").body
    _at(expression, place)
    return expression
