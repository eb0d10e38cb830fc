"""The manifest: a checkpoint's tree as JSON, with a record in place of each array.

    {"format": "minirt checkpoint", "version": 1, "files": PREFIX, "tree": NODE,
     "arrays": [ArrayRecord...], "checksums": {file name: CRC-32 of its values},
     "checksum": optional, the CRC-32 of all the above as `json.dumps` writes it}

A node is null, a bool, an integer, a finite float or a string; or else an object whose one key
says what it is. Keys of the user's dicts are values in a list, so they can be any text.
"""

import collections
import dataclasses
import functools
import json
import math
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from minirt.arrays.array import Array
from minirt.core.tree_util import Tree
from minirt.errors import ArgumentTypeError, FailedPreconditionError, InvalidArgumentError
from minirt.sparse import csr_array

NAME = "manifest.json"
FORMAT = "minirt checkpoint"
VERSION = 1

Json = Any
Stored = Array | np.ndarray | np.generic


def encode(tree: Tree, arrays: list[Stored], where: str = "tree") -> Json:
    """Appends the tree's arrays to `arrays`."""

    def pairs(items: Mapping[Any, Tree]) -> Json:
        for key in items:
            if type(key) not in (str, int):
                raise ArgumentTypeError(f"{where} has the key {key!r}. Use strings or integers.")
        return [[key, encode(item, arrays, f"{where}[{key!r}]")] for key, item in items.items()]

    if isinstance(tree, Stored) and not isinstance(tree, str):
        arrays.append(tree)
        return {"array": len(arrays) - 1}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"float": repr(tree)}
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    if isinstance(tree, complex):
        return {"complex": [repr(tree.real), repr(tree.imag)]}
    if isinstance(tree, csr_array):
        return {"csr_array": pairs(tree.to_record())}
    if isinstance(tree, Mapping):
        return {"dict": pairs(tree)}
    name = [type(tree).__module__, type(tree).__qualname__]
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        return {"namedtuple": [name, pairs(tree._asdict())]}
    if isinstance(tree, tuple | list):
        items = [item for _, item in pairs(dict(enumerate(tree)))]
        return {"list" if isinstance(tree, list) else "tuple": items}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        return {"dataclass": [name, pairs(fields)]}
    raise ArgumentTypeError(
        f"{where} is a {type(tree).__name__}, which a checkpoint cannot hold. Use arrays, numbers, "
        "strings and None, in dicts, lists, tuples and dataclasses."
    )


def _loaded_class(module: str, name: str) -> object:
    """Nothing is imported or called for a name that comes from a file."""
    return functools.reduce(
        lambda owner, part: getattr(owner, "__dict__", {}).get(part),
        name.split("."),
        sys.modules.get(module),
    )


def _namedtuple(module: str, name: str, items: dict[str, Tree]) -> Tree:
    kind = _loaded_class(module, name)
    is_known = isinstance(kind, type) and issubclass(kind, tuple)
    if not is_known or getattr(kind, "_fields", None) != tuple(items):
        make_class: Any = collections.namedtuple
        kind = make_class(name.rpartition(".")[2], items, rename=True)
    assert isinstance(kind, type)
    return tuple.__new__(kind, items.values())


def _dataclass(module: str, name: str, items: dict[str, Tree]) -> Tree:
    kind = _loaded_class(module, name)
    if not (
        isinstance(kind, type)
        and dataclasses.is_dataclass(kind)
        and {field.name for field in dataclasses.fields(kind)} == set(items)
    ):
        raise FailedPreconditionError(
            f"The checkpoint holds a dataclass {module}.{name} with the fields {list(items)}, and "
            "this program has none. Define or import it first."
        )
    instance = object.__new__(kind)
    for field, item in items.items():
        object.__setattr__(instance, field, item)
    return instance


def decode(node: Json, array: Callable[[int], Tree], sparse: Callable[..., Tree]) -> Tree:
    """`sparse` gets the keywords of `csr_array.from_record`."""
    if not isinstance(node, dict | list):
        return node

    def items(pairs: Json) -> dict[Any, Tree]:
        return {key: decode(item, array, sparse) for key, item in pairs}

    readers: dict[str, Callable[[Json], Tree]] = {
        "array": array,
        "float": float,
        "complex": lambda parts: complex(*map(float, parts)),
        "dict": items,
        "dict result": items,  # 0.2.0's name for a dict that a kernel returned
        "namedtuple": lambda body: _namedtuple(body[0][0], body[0][1], items(body[1])),
        "dataclass": lambda body: _dataclass(body[0][0], body[0][1], items(body[1])),
        "csr_array": lambda body: sparse(**items(body)),
        "list": lambda nodes: [decode(item, array, sparse) for item in nodes],
        "tuple": lambda nodes: tuple(decode(item, array, sparse) for item in nodes),
    }
    [(kind, body)] = dict(node).items()
    return readers[kind](body)


def with_checksum(content: Mapping[str, Json]) -> dict[str, Json]:
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return rest | {"checksum": zlib.crc32(json.dumps(rest).encode())}


def damaged(path: str, how: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{path!r} is damaged ({how}). Load another checkpoint, or save this one again."
    )


def read(file: BinaryIO) -> dict[str, Json]:
    path = file.name
    try:
        manifest = json.load(file)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InvalidArgumentError(
            f"{path!r} is not the manifest of a minirt checkpoint. Give another folder."
        )
    if manifest.get("version") != VERSION:
        raise InvalidArgumentError(
            f"{path!r} has the format version {manifest.get('version')!r}, and this minirt reads "
            f"version {VERSION}. Load it with the newer minirt that saved it."
        )
    return manifest
