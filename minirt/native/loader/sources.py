"""minirt's own source, as it was at import.

Native functions are compiled from it and the cache is keyed on it. Read later, it could be that of
an upgrade, which would then find this version's code under its own key.
"""

import ast
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def _read_all() -> Iterator[tuple[str, bytes]]:
    """With pathlib, this would take three times as long, at every start."""
    for folder, folders, names in os.walk(_ROOT):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py") and not name.startswith("."):  # an editor's dangling link
                with open(path := os.path.join(folder, name), "rb", buffering=0) as file:
                    yield path, file.read()


TEXTS = dict(_read_all())


def text_of(function: Callable[..., object]) -> bytes:
    """The file that defines a function. One outside minirt is read now."""
    file = function.__code__.co_filename
    return TEXTS.get(file) or Path(file).read_bytes()


@functools.lru_cache(maxsize=1024)
def checksum(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


@functools.lru_cache(maxsize=64)
def digest(folders: tuple[str, ...] = ("",)) -> str:
    """A hash of the source in some folders or files, which are named from minirt's own."""
    wanted = tuple(str(_ROOT / name) for name in folders)
    found = hashlib.sha256()
    for file, text in TEXTS.items():
        if file.startswith(wanted):
            found.update(f"{file.removeprefix(str(_ROOT))} {len(text)} ".encode() + text)
    return found.hexdigest()


@functools.lru_cache(maxsize=64)
def _definitions_in(text: bytes) -> dict[int, ast.FunctionDef]:
    """A file's functions, by the line on which each starts."""
    found, pending = {}, ast.parse(text).body
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node
        pending += [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    return found


def definition_in(text: bytes, line: int) -> ast.FunctionDef:
    return _definitions_in(text)[line]
