"""The typing context for NumPy's arithmetic, which tells Python's numbers from NumPy's.

numba types each call for the strong forms of its arguments. This then corrects the result's type,
and `erase` takes the weak types out again before the code is emitted.
"""

import operator
from collections.abc import Mapping, Sequence

import numpy as np
from numba import from_dtype, types
from numba.core.compiler import StateDict
from numba.core.ir import Return
from numba.core.typing.templates import Signature
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.inference import numpy_results
from minirt.compile.kernels.inference.context import (
    STRUCTURAL,
    KernelTyping,
    lists_as_tuples,
    rule_key,
)
from minirt.compile.kernels.library.elementwise import converted
from minirt.compile.kernels.library.emitted import EmittedSignature, numba_call
from minirt.compile.kernels.runtime_calls.registry import RuntimeFunctionType
from minirt.compile.kernels.weak_types import WEAK, python_class, strong, weak, without_literals

_COUNTS = {"shape", "size", "ndim", "itemsize", "nbytes", "strides", "start", "stop", "step"}


class _Retyped(Signature):
    """numba's `actual` signature, with the type that Python would give the result."""

    def __init__(self, actual: Signature, result: types.Type) -> None:
        super().__init__(result, actual.args, actual.recvr, actual.pysig)
        self.actual = actual


def _takes_weak(callee: object) -> bool:
    dispatcher = getattr(getattr(callee, "dispatcher_type", callee), "dispatcher", None)
    return getattr(dispatcher, "takes_weak_types", False)


class NumpyTyping(KernelTyping):
    follows_numpy = True

    def resolve_value_type(self, value: object) -> types.Type:
        kind = super().resolve_value_type(value)
        return WEAK[type(value)] if type(value) in WEAK and kind != types.uint64 else kind

    def item_type(self, kind: types.Type) -> types.Type:
        return without_literals(kind)

    def resolve_getattr(self, owner: types.Type, name: str) -> types.Type | None:
        if isinstance(owner, types.Optional) and isinstance(owner.type, types.BaseNamedTuple):
            owner = owner.type
        if isinstance(owner, types.BaseNamedTuple) and (
            found := super().resolve_getattr(owner, name)
        ):
            return found
        found = super().resolve_getattr(strong(owner), name)
        if isinstance(owner, types.Module):
            return WEAK.get(type(getattr(owner.pymod, name, None)), found)
        is_count = isinstance(owner, types.Array | types.RangeType) and name in _COUNTS
        return weak(found) if found and (is_count or python_class(owner)) else found

    def resolve_function_type(
        self, callee: object, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> Signature | None:
        if found := self.resolve_own(callee, args, kws):
            return found
        if _takes_weak(callee):
            return self.numba.resolve_function_type(callee, args, kws)
        key, named = rule_key(callee), {name: strong(kind) for name, kind in kws.items()}
        operands = lists_as_tuples(callee, numpy_results.operands(self, key, args))
        signature = self.numba.resolve_function_type(callee, tuple(map(strong, operands)), named)
        if signature is None:
            return None
        result = self._result(callee, signature.return_type, args, kws)
        if result == signature.return_type:
            return signature
        if not isinstance(result, types.Array) or not isinstance(
            signature.return_type, types.Array
        ):
            return _Retyped(signature, result)
        receiver = [callee.this] if isinstance(callee, types.BoundFunction) else []
        call = numba_call(callee, signature, list(map(strong, args)), named)
        return EmittedSignature(converted(call, result), [*receiver, *args, *kws.values()])

    def _result(
        self,
        callee: object,
        result: types.Type,
        args: Sequence[types.Type],
        kws: Mapping[str, types.Type],
    ) -> types.Type:
        if isinstance(callee, RuntimeFunctionType):
            return callee.result_with_weak_types(args, kws)
        key = rule_key(callee)
        if key == "iternext":
            return types.Pair(_yielded(args[0]), WEAK[bool])
        takes_tuple = key in (operator.getitem, operator.add)
        is_structural = key in STRUCTURAL and (
            not takes_tuple or isinstance(args[0], types.BaseTuple)
        )
        if is_structural or isinstance(callee, types.NamedTupleClass):
            given = list(map(without_literals, args))
            named = {name: without_literals(kind) for name, kind in kws.items()}
            if key in (operator.getitem, enumerate):
                given[1:] = map(strong, args[1:])
                named = {name: strong(kind) for name, kind in kws.items()}
            if all(kind == strong(kind) for kind in (*given, *named.values())):
                return result
            return self.numba.resolve_function_type(callee, tuple(given), named).return_type
        receiver = [callee.this] if isinstance(callee, types.BoundFunction) else []
        return numpy_results.result(self, key, result, [*receiver, *args], kws)

    def resolve_setattr(self, target: types.Type, name: str, value: types.Type) -> Signature | None:
        return self.numba.resolve_setattr(strong(target), name, strong(value))

    def can_convert(self, fromty: types.Type, toty: types.Type) -> object:
        return self.numba.can_convert(strong(fromty), strong(toty))

    def unify_scalars(self, first: types.Type, second: types.Type) -> types.Type | None:
        """A variable that holds a Python number and a NumPy one takes the dtype of their sum."""
        if first == second:
            return first
        classes = [python_class(kind) for kind in (first, second)]
        if not all(isinstance(kind, types.Number | types.Boolean) for kind in (first, second)):
            return self.numba.unify_pairs(strong(first), strong(second))
        if all(classes):
            return WEAK[max(filter(None, classes), key=list(WEAK).index)]
        if not any(classes):
            return from_dtype(np.result_type(as_dtype(first), as_dtype(second)))
        python, numpy = (first, second) if classes[0] else (second, first)
        kind = from_dtype(np.result_type(as_dtype(numpy), (classes[0] or classes[1] or int)()))
        if isinstance(kind, types.Integer) and python_class(python) is int:
            value = getattr(python, "literal_value", None)
            fits = kind.bitwidth == 64 if value is None else kind.minval <= value <= kind.maxval
            return kind if fits else types.int64
        return kind

    def erase(self, state: StateDict) -> None:
        """Only the function's own signature keeps them, as callers look it up by that."""
        terminators = (block.terminator for block in state.func_ir.blocks.values())
        returned = {each.value.name for each in terminators if isinstance(each, Return)}
        state.typemap = {
            name: kind if name in returned or name.startswith("arg.") else strong(kind)
            for name, kind in state.typemap.items()
        }
        state.calltypes = {
            call: getattr(signature, "actual", signature)
            for call, signature in state.calltypes.items()
        }


def _yielded(iterator: types.IteratorType) -> types.Type:
    if isinstance(iterator, types.RangeIteratorType):
        return WEAK[int]
    if isinstance(iterator, types.EnumerateType):
        return types.Tuple([WEAK[int], _yielded(iterator.source_type)])
    if isinstance(iterator, types.ZipType):
        return types.Tuple(list(map(_yielded, iterator.source_types)))
    if isinstance(iterator, types.NumpyNdIndexType):
        return weak(iterator.yield_type)
    return iterator.yield_type
