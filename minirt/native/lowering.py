"""Compile native functions with numba's front end, into one LLVM module for each library.

`njit` would run some thirty passes over each function and optimise it again inside every caller.
The runtime's code needs only type inference and lowering, and one optimisation at the end.
"""

import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import from_dtype, types
from numba.core import compiler, funcdesc, lowering, targetconfig, typed_passes
from numba.core import ir as numba_ir
from numba.core.callconv import create_error_model
from numba.core.datamodel import models
from numba.core.extending import register_model, typeof_impl
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.core.typing import signature
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    infer_getattr,
    infer_global,
)

from minirt.native import objects
from minirt.native.functions import Library, NativeFunction, Number, Primitive
from minirt.native.primitives import I64, declare, word_pointer
from minirt.native.records import WORD, Pointer, Record, Words

_AnyFunction = NativeFunction[..., Any]


class _PointerType(types.Type):
    def __init__(self, kind: type[Pointer]) -> None:
        self.kind = kind
        super().__init__(f"{kind.__module__}.{kind.__name__}")

    def can_convert_to(self, typing_context: Any, other: Any) -> Any:
        if isinstance(other, _PointerType) and issubclass(self.kind, other.kind):
            return Conversion.safe
        return None


class _CalleeType(types.Callable, types.Dummy):
    """A native function, a primitive, or a pointer class used as a cast."""

    def __init__(self, callee: Any, dtype: Any) -> None:
        self.callee = callee
        self.dtype = dtype
        super().__init__(
            f"native({getattr(callee, 'source', callee).__name__}, {id(callee)}, {dtype})"
        )

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if isinstance(self.callee, type):
            result, parameters = _PointerType(self.callee), [types.int64]
        else:
            result, parameters = _signature_of(self.callee, self.dtype, len(args))
        if kws or len(args) != len(parameters):
            return None
        if any(context.can_convert(*pair) is None for pair in zip(args, parameters, strict=True)):
            return None
        return signature(result, *parameters)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, sig: Any) -> Any:
        return self.callee


register_model(_CalleeType)(models.OpaqueModel)


@register_model(_PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, I64)


@infer_getattr
class _PointerAttributes(AttributeTemplate):
    key = _PointerType

    def generic_resolve(self, pointer: _PointerType, name: str) -> Any:
        if name == "address":
            return types.int64
        field = getattr(pointer.kind, "FIELDS", {}).get(name)
        return field and _type_of(field.kind, None)


@infer_getattr
class _CalleeAttributes(AttributeTemplate):
    key = _CalleeType

    def generic_resolve(self, callee: _CalleeType, name: str) -> Any:
        if name == "SIZE":
            return types.literal(callee.callee.SIZE)
        return types.int64 if name == "address" else None


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], _PointerType):
            item = types.int64 if args[0].kind is Words else args[0]
            return signature(item, args[0], types.int64)
        return None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if args[0] == _PointerType(Words):
            return signature(types.none, args[0], types.int64, types.int64)
        return None


@typeof_impl.register(_CalleeType)
def _type_of_callee(value: _CalleeType, context: Any) -> Any:
    return value


def _type_of(annotation: Any, dtype: Any) -> Any:
    if annotation is Number:
        return from_dtype(dtype)
    simple = {int: types.int64, bool: types.boolean, None: types.none}
    return simple.get(annotation) or _PointerType(annotation)


def _signature_of(callee: Any, caller_dtype: Any, given: int = 0) -> tuple[Any, list[Any]]:
    dtype = caller_dtype if callee.dtype is None else callee.dtype
    declared = _declared_signature(callee.source)
    parameters: list[Any] = []
    for parameter in declared.parameters.values():
        count = given - len(parameters) if parameter.kind is parameter.VAR_POSITIONAL else 1
        parameters += [_type_of(parameter.annotation, dtype)] * count
    return _type_of(declared.return_annotation, dtype), parameters


_declared_signature = functools.cache(inspect.signature)


def _c_type(numba_type: Any) -> Any:
    """The type that crosses a call. Bools and `None` travel as words, like everything else."""
    return types.int64 if numba_type in (types.boolean, types.none) else numba_type


class _Lower(lowering.Lower):
    """numba's lowering, plus record access and direct calls."""

    def init(self) -> None:
        super().init()
        self.callees: list[_AnyFunction] = []

    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, numba_ir.SetAttr):
            field = self.typeof(inst.target.name).kind.FIELDS[inst.attr]
            address = self.builder.add(self.loadvar(inst.target.name), I64(field.offset))
            self.builder.store(self._word(inst.value), word_pointer(self.builder, address))
        elif isinstance(inst, numba_ir.SetItem):
            address = self._item_address(inst.target, inst.index)
            self.builder.store(self._word(inst.value), word_pointer(self.builder, address))
        else:
            super().lower_inst(inst)

    def lower_assign(self, numba_type: Any, inst: Any) -> Any:
        if isinstance(numba_type, _CalleeType):
            return self.context.get_dummy_value()
        return super().lower_assign(numba_type, inst)

    def lower_expr(self, result_type: Any, expr: Any) -> Any:
        owner = self.typeof(expr.value.name) if expr.op in ("getattr", "getitem") else None
        if isinstance(owner, _CalleeType):
            if expr.attr == "SIZE":
                return I64(owner.callee.SIZE)
            return self.builder.ptrtoint(self.declare_native(owner.callee), I64)
        if not isinstance(owner, _PointerType):
            return super().lower_expr(result_type, expr)
        if expr.op == "getitem":
            address, is_inline = self._item_address(expr.value, expr.index), owner.kind is not Words
        elif expr.attr == "address":
            address, is_inline = self.loadvar(expr.value.name), True
        else:
            assert issubclass(owner.kind, Record)
            field = owner.kind.FIELDS[expr.attr]
            address = self.builder.add(self.loadvar(expr.value.name), I64(field.offset))
            is_inline = field.is_inline
        return address if is_inline else self.builder.load(word_pointer(self.builder, address))

    def lower_call(self, result_type: Any, expr: Any) -> Any:
        callee_type = self.typeof(expr.func.name)
        if not isinstance(callee_type, _CalleeType):
            return super().lower_call(result_type, expr)
        callee, sig = callee_type.callee, self.fndesc.calltypes[expr]
        if isinstance(callee, type):
            return self._word(expr.args[0])
        pairs = zip(expr.args, sig.args, strict=True)
        arguments = [self._argument(var, _c_type(kind)) for var, kind in pairs]
        returned = sig.return_type
        if isinstance(callee, NativeFunction):
            value = self.builder.call(self.declare_native(callee), arguments)
            returned = _c_type(returned)
        elif Number in callee.source.__annotations__.values():
            number = self.context.get_value_type(from_dtype(callee_type.dtype))
            value = callee.emit(self.builder, *arguments, number=number)
        else:
            value = callee.emit(self.builder, *arguments)
        if sig.return_type == types.none:
            return self.context.get_dummy_value()
        return self.context.cast(self.builder, value, returned, result_type)

    def declare_native(self, function: _AnyFunction) -> Any:
        self.callees.append(function)
        result, parameters = _signature_of(function, None)
        result, *parameters = (
            self.context.get_value_type(_c_type(t)) for t in [result, *parameters]
        )
        return declare(self.module, function.symbol, ir.FunctionType(result, parameters))

    def _argument(self, var: Any, wanted: Any) -> Any:
        given = self.typeof(var.name)
        if isinstance(given, types.IntegerLiteral) and wanted == types.int64:
            return I64(given.literal_value)
        if isinstance(given, _PointerType):
            return self.loadvar(var.name)
        return self.context.cast(self.builder, self.loadvar(var.name), given, wanted)

    def _word(self, var: Any) -> Any:
        return self._argument(var, types.int64)

    def _item_address(self, pointer: Any, index: Any) -> Any:
        step = getattr(self.typeof(pointer.name).kind, "SIZE", WORD)
        offset = self.builder.mul(self._word(index), I64(step))
        return self.builder.add(self.loadvar(pointer.name), offset)

    def define_c_entry(self, function: _AnyFunction) -> None:
        """Wrap the lowered body, which has numba's calling convention, in the C one."""
        self.function.linkage = "internal"
        self.function.attributes.add("alwaysinline")
        entry = self.declare_native(function)
        builder = ir.IRBuilder(entry.append_basic_block())
        kinds, result = self.fndesc.argtypes, self.fndesc.restype
        arguments = [
            self.context.cast(builder, value, _c_type(kind), kind)
            for value, kind in zip(entry.args, kinds, strict=True)
        ]
        _, value = self.call_conv.call_function(builder, self.function, result, kinds, arguments)
        if result == types.none:
            builder.ret(I64(0))
        else:
            builder.ret(self.context.cast(builder, value, result, _c_type(result)))


def _mark_callees(function_ir: Any, dtype: Any) -> None:
    """Swap globals for their types, so that nothing is registered for user code to run into."""
    modules: dict[str, Any] = {}
    for block in function_ir.blocks.values():
        for assignment in block.find_insts(numba_ir.Assign):
            source = assignment.value
            if isinstance(source, numba_ir.Global | numba_ir.FreeVar):
                value = source.value
            elif getattr(source, "op", None) == "getattr" and source.value.name in modules:
                value = getattr(modules[source.value.name], source.attr)
            else:
                continue
            if inspect.ismodule(value):
                modules[assignment.target.name] = value
            is_cast = isinstance(value, type) and issubclass(value, Pointer)
            if is_cast or isinstance(value, NativeFunction | Primitive):
                value = _CalleeType(value, dtype)
            assignment.value = numba_ir.Global(assignment.target.name, value, source.loc)


@functools.cache
def _lower(function: _AnyFunction) -> tuple[Any, list[_AnyFunction]]:
    """The function as an unoptimised LLVM module, and the native functions that it names."""
    typing_context, context = cpu_target.typing_context, cpu_target.target_context
    context = context.subtarget(error_model=create_error_model("numpy", context), enable_nrt=False)
    flags = compiler.Flags()
    flags.error_model = "numpy"
    with targetconfig.ConfigStack().enter(flags):
        function_ir = compiler.run_frontend(function.source)
        _mark_callees(function_ir, function.dtype)
        result, parameters = _signature_of(function, None)
        typemap, result, calltypes, _ = typed_passes.type_inference_stage(
            typing_context, context, function_ir, parameters, result
        )
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            function_ir, typemap, result, calltypes, context.mangler, False, False, ()
        )
        helpers = context.codegen().create_library(function.symbol)
        with context.push_code_library(helpers):
            lower = _Lower(context, helpers, descriptor, function_ir)
            lower.lower_normal_function(descriptor)
            lower.define_c_entry(function)
    module = llvm.parse_assembly(str(lower.module))
    for helper in set(helpers._linking_libraries):
        module.link_in(helper._get_module_for_linking(), preserve=True)
    return module, lower.callees


def _contents(library: Library) -> Iterator[Any]:
    pending, seen = list(library.functions), set(library.functions)
    while pending:
        module, callees = _lower(pending.pop())
        yield module
        for callee in callees:
            if callee.library is None and callee not in seen:
                seen.add(callee)
                pending.append(callee)


def compile_library(library: Library) -> objects.ObjectCode:
    cpu_target.target_context.refresh()
    first, *others = _contents(library)
    module = first.clone()
    for other in others:
        module.link_in(other, preserve=True)
    return objects.emit(module, [function.symbol for function in library.functions], optimize=True)
