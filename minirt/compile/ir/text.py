"""The text form of a function, for people and as the key of its compiled code."""

import functools
import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from minirt.compile.ir.constants import raw_bytes
from minirt.compile.ir.dtypes import widened
from minirt.compile.ir.values import Function, Op, Region, Value, binary_name

_LONGEST_LITERAL = 8
_dtype_name = functools.cache(str)  # NumPy works it out anew each time.


def to_text(function: Function) -> str:
    """Functions with equal text compute the same."""
    printer = _Printer()
    printer.region(function, f"function {function.name!r}", "")
    return "\n".join(printer.lines) + "\n"


def digest(function: Function) -> str:
    return hashlib.sha256(to_text(function).encode()).hexdigest()


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Value, str] = {}

    def region(self, region: Region, title: str, indent: str) -> None:
        self.lines.append(f"{indent}{title}({self._typed(region.parameters)}) {{")
        for op in region.ops:
            self._op(op, indent + "  ")
        self.lines.append(f"{indent}  return {', '.join(map(self._name, region.results))}")
        self.lines.append(indent + "}")

    def _op(self, op: Op, indent: str) -> None:
        results = f"{self._typed(op.results)} = " if op.results else ""
        arguments = [self._name(value) for value in op.operands]
        arguments += (f"{name}={self._attribute(item)}" for name, item in op.attrs.items())
        body = binary_name(op.regions[0]) if len(op.regions) == 1 else None
        if body:
            arguments.append(f"body={body}")
        self.lines.append(f"{indent}{results}{op.name}({', '.join(arguments)})")
        for region in () if body else op.regions:
            self.region(region, "", indent + "  ")

    def _name(self, value: Value) -> str:
        return self._names.get(value) or self._names.setdefault(value, f"%{len(self._names)}")

    def _typed(self, values: Iterable[Value]) -> str:
        return ", ".join(
            f"{self._name(x)}: {_dtype_name(x.dtype)}[{', '.join(map(self._attribute, x.shape))}]"
            for x in values
        )

    def _attribute(self, item: object) -> str:
        if type(item) is int:
            return str(item)
        if isinstance(item, Value):
            return self._name(item)
        if isinstance(item, tuple | list):
            return f"[{', '.join(map(self._attribute, item))}]"
        if isinstance(item, Mapping):
            return "{" + ", ".join(f"{k!r}: {self._attribute(v)}" for k, v in item.items()) + "}"
        if isinstance(item, np.ndarray):
            return _literal(item)
        if isinstance(item, type):
            return f"{item.__module__}.{item.__qualname__}"
        return f"<{item.digest}>" if hasattr(item, "digest") else repr(item)


def _literal(array: np.ndarray) -> str:
    if array.size <= _LONGEST_LITERAL:
        text = repr(array.astype(widened(array.dtype), copy=False).tolist())
        if "nan" not in text:  # It prints without its sign and payload, which a bitcast can see.
            return text
    content = hashlib.sha256(raw_bytes(array).data).hexdigest()[:32]
    return f"<{array.dtype}{list(array.shape)} {content}>"
