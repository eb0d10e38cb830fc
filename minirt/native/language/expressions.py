"""Type-check and emit the expressions of a native function."""

import ast
import builtins
import collections
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from minirt.native.language.declarations import Declaration, Definition, Intrinsic
from minirt.native.language.flow import Flow
from minirt.native.language.intrinsics import I64
from minirt.native.language.module import Module, function_type, kind_of, stored_type
from minirt.native.language.operators import (
    Value,
    aligned,
    as_value,
    combine,
    common_kind,
    compare,
    convert,
    is_pointer,
    llvm_type,
)
from minirt.native.language.structs import (
    WORD,
    CInteger,
    Declared,
    Function,
    Struct,
    Words,
)
from minirt.native.loader import sources


def _is_subclass(kind: object, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _reassigned_in(function: ast.FunctionDef) -> set[str]:
    assignments = collections.Counter(
        parameter.arg for parameter in function.args.posonlyargs + function.args.args
    )
    assignments.update(
        node.id
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )
    return {name for name, count in assignments.items() if count > 1}


class Expressions(ast.NodeVisitor):
    """Visiting an expression gives a `Value`, or a constant as the Python object that it is."""

    def __init__(self, module: Module, function: Definition) -> None:
        self.module, self.function = module, function
        self.builder = ir.IRBuilder(module.declare(function).append_basic_block())
        self.line = function.source.__code__.co_firstlineno
        self.flow = Flow()
        self.definition = sources.definition_in(function.text, self.line)
        self._variables: dict[str, Value] = {}
        self._in_memory = _reassigned_in(self.definition)
        """The other variables are their values, which leaves LLVM a third less to read."""

    def generic_visit(self, node: ast.AST) -> object:
        raise TypeError(f"native code has no {type(node).__name__}")

    def blocks(self, count: int) -> list[ir.Block]:
        return [self.builder.append_basic_block() for _ in range(count)]

    def branch_on(self, test: object, if_true: ir.Block, if_false: ir.Block) -> None:
        if isinstance(test, Value):
            self.builder.cbranch(convert(self.builder, test, bool), if_true, if_false)
        else:
            as_value(test)
            self.builder.branch(if_true if test else if_false)

    def fail(self, problem: str) -> None:
        file = os.path.basename(self.function.source.__code__.co_filename)
        self.module.emit_abort(self.builder, f"minirt: {problem}, at {file}:{self.line}")

    def _require(self, value: object, allowed: range, problem: str, *, inside: bool = True) -> None:
        """Check a constant now, and any other value at run time if assertions are on."""
        if not isinstance(value, Value):
            if (isinstance(value, int) and value in allowed) != inside:
                raise TypeError(problem)
        elif self.module.checked:
            number = convert(self.builder, value, int, cast=True)
            offset = self.builder.sub(number, I64(allowed.start))
            holds = self.builder.icmp_unsigned("<" if inside else ">=", offset, I64(len(allowed)))
            failed, passed = self.blocks(2)
            self.builder.cbranch(holds, passed, failed)
            self.builder.position_at_end(failed)
            self.fail(problem)
            self.builder.position_at_end(passed)

    # Crossing between values and declared types

    def pack(self, value: object, declared: Declared) -> ir.Value:
        """The code of `value` in the form that is stored or passed."""
        code = convert(self.builder, value, kind_of(declared))
        if isinstance(declared, CInteger):
            self._require(
                value, declared.values, f"a value does not fit in {declared.nbytes} bytes"
            )
            return self.builder.trunc(code, stored_type(declared))
        return self.builder.zext(code, I64) if declared is bool else code

    def unpack(self, code: ir.Value, declared: Declared) -> Value:
        if isinstance(declared, CInteger):
            code = (self.builder.sext if declared.is_signed else self.builder.zext)(code, I64)
        elif declared is bool and code.type == I64:
            code = self.builder.icmp_signed("!=", code, I64(0))
        return Value(kind_of(declared), code)

    # Variables

    def stack_slot(self, kind: type) -> ir.Value:
        with self.builder.goto_entry_block():
            self.builder.position_at_start(self.builder.block)
            return self.builder.alloca(llvm_type(kind))

    def set_variable(self, name: str, given: object) -> None:
        value = as_value(given)
        kind = int if value.kind is bool else value.kind
        self.flow.assign(self.builder.block, name)
        if name not in self._in_memory:
            self._variables[name] = Value(kind, convert(self.builder, value, kind))
            return
        if name not in self._variables:
            self._variables[name] = Value(kind, self.stack_slot(kind))
        variable = self._variables[name]
        mixes = is_pointer(variable.kind) != is_pointer(value.kind)
        if mixes or common_kind(variable.kind, value.kind) != variable.kind:
            raise TypeError(
                f"{name} holds a {variable.kind.__name__}, and cannot take a {value.kind.__name__}"
            )
        self.builder.store(convert(self.builder, value, variable.kind), variable.code)

    def visit_Name(self, node: ast.Name) -> object:
        source = self.function.source
        if node.id in source.__code__.co_varnames:
            if node.id not in self._variables:
                raise TypeError(f"{node.id} may be read before it is assigned")
            self.flow.read(self.builder.block, node.id, self.line)
            variable = self._variables[node.id]
            if node.id not in self._in_memory:
                return variable
            return Value(variable.kind, self.builder.load(variable.code))
        if source.__closure__ and node.id in source.__code__.co_freevars:
            return source.__closure__[source.__code__.co_freevars.index(node.id)].cell_contents
        for namespace in (source.__globals__, vars(builtins)):
            if node.id in namespace:
                return namespace[node.id]
        raise TypeError(f"{node.id} is not defined")

    def visit_NamedExpr(self, node: ast.NamedExpr) -> object:
        self.set_variable(node.target.id, value := self.visit(node.value))
        return value

    # Structs

    def locate(
        self, owner: object, node: ast.Attribute | ast.Subscript
    ) -> tuple[ir.Value, Declared, bool]:
        """The address of a field or an item, its type, and whether the address is its value."""
        kind: Any = owner.kind if isinstance(owner, Value) else None
        offset: object
        if isinstance(node, ast.Attribute):
            if not _is_subclass(kind, Struct) or node.attr not in kind.FIELDS:
                raise TypeError(f"{ast.unparse(node.value)} has no field {node.attr}")
            field = kind.FIELDS[node.attr]
            offset, declared, is_inline = field.offset, field.kind, field.is_inline
        elif kind is Words or _is_subclass(kind, Struct):
            is_inline = kind is not Words
            step, declared = (kind.SIZE, kind) if is_inline else (WORD, int)
            offset = combine(self.builder, ast.Mult(), self.visit(node.slice), step)
        else:
            raise TypeError(f"{ast.unparse(node.value)} is not a pointer to an array")
        address = as_value(owner).code
        if offset != 0:
            address = self.builder.add(address, convert(self.builder, offset, int))
        return address, declared, is_inline

    def pointer(self, address: ir.Value, declared: Declared) -> ir.Value:
        return self.builder.inttoptr(address, stored_type(declared).as_pointer())

    def load(self, address: ir.Value, declared: Declared, is_inline: bool) -> Value:
        code = address if is_inline else self.builder.load(self.pointer(address, declared))
        return self.unpack(code, declared)

    def _address_of(self, function: Declaration) -> ir.Value:
        return self.builder.ptrtoint(self.module.declare(function), I64)

    def visit_Attribute(self, node: ast.Attribute) -> object:
        owner = self.visit(node.value)
        if node.attr == "address" and isinstance(owner, Definition):
            return Value(int, self._address_of(owner))
        if not isinstance(owner, Value):
            return getattr(owner, node.attr)
        if node.attr == "address" and is_pointer(owner.kind):
            return Value(int, owner.code)
        return self.load(*self.locate(owner, node))

    def visit_Subscript(self, node: ast.Subscript) -> object:
        owner = self.visit(node.value)
        if isinstance(owner, Value):
            return self.load(*self.locate(owner, node))
        return owner[self.visit(node.slice)]

    # Operators

    def visit_Constant(self, node: ast.Constant) -> object:
        return node.value

    def visit_Tuple(self, node: ast.Tuple) -> object:
        return tuple(self.visit(item) for item in node.elts)

    def operate(self, operation: ast.operator, left: object, right: object) -> object:
        if isinstance(left, Value) or isinstance(right, Value):
            if isinstance(operation, ast.LShift | ast.RShift):
                self._require(right, range(64), "a shift is not by 0 to 63 bits")
            elif isinstance(operation, ast.FloorDiv | ast.Mod):
                self._require(right, range(1), "a division by zero", inside=False)
            elif isinstance(operation, ast.Div) and right == 0:
                raise TypeError("a division by zero")
        return combine(self.builder, operation, left, right)

    def visit_BinOp(self, node: ast.BinOp) -> object:
        return self.operate(node.op, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> object:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return compare(self.builder, ast.Eq(), operand, 0)
        factor = {ast.UAdd: 1, ast.USub: -1}.get(type(node.op))
        operation = ast.Mult() if factor else ast.BitXor()
        return combine(self.builder, operation, operand, factor or -1)

    def _choose(
        self, test: object, if_true: Callable[[], object], if_false: Callable[[], object]
    ) -> Value:
        """Evaluate only the alternative that `test` picks."""
        builder, (*starts, after), ends = self.builder, self.blocks(3), []
        self.branch_on(test, *starts)
        for start, alternative in zip(starts, (if_true, if_false), strict=True):
            builder.position_at_end(start)
            ends.append((as_value(alternative()), builder.block))
        kind = common_kind(*(value.kind for value, _ in ends))
        builder.position_at_end(after)
        chosen = builder.phi(llvm_type(kind))
        for value, end in ends:
            with builder.goto_block(end):
                chosen.add_incoming(convert(builder, value, kind), end)
                builder.branch(after)
        return Value(kind, chosen)

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        test = self.visit(node.test)
        return self._choose(test, lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp, index: int = 0) -> object:
        first = self.visit(node.values[index])
        if index + 1 == len(node.values):
            return first
        ways = [lambda: first, lambda: self.visit_BoolOp(node, index + 1)]
        return self._choose(first, *(ways if isinstance(node.op, ast.Or) else ways[::-1]))

    def visit_Compare(self, node: ast.Compare) -> object:
        def chain(left: object, index: int) -> object:
            right = self.visit(node.comparators[index])
            holds = compare(self.builder, node.ops[index], left, right)
            if index + 1 == len(node.ops):
                return holds
            return self._choose(holds, lambda: chain(right, index + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    # Calls

    def _extreme(self, beats: ast.cmpop, a: object, b: object) -> object:
        is_second = compare(self.builder, beats, b, a)
        if not isinstance(is_second, Value):
            return b if is_second else a
        kind, first, second = aligned(self.builder, a, b)
        return Value(kind, self.builder.select(is_second.code, second, first))

    def _cast(self, kind: Any, given: Sequence[object]) -> Value:
        if len(given) != 1:
            raise TypeError(f"{kind.__name__} takes one argument")
        if is_pointer(kind):
            return Value(kind, convert(self.builder, given[0], int))
        return Value(kind, convert(self.builder, given[0], kind, cast=True))

    def _call(self, node: ast.Call, callee: object, given: Sequence[object]) -> Value | None:
        if isinstance(callee, Declaration):
            signature = callee.signature
        elif isinstance(callee, Value) and _is_subclass(callee.kind, Function):
            signature = callee.kind.signature()  # type: ignore[attr-defined]
        else:
            raise TypeError(f"native code cannot call {ast.unparse(node.func)}")
        if len(given) != len(signature.parameters):
            raise TypeError(
                f"{ast.unparse(node.func)} takes {len(signature.parameters)} arguments, "
                f"not {len(given)}"
            )
        arguments = [self.pack(*each) for each in zip(given, signature.parameters, strict=True)]
        if isinstance(callee, Intrinsic):
            code = callee.emit(self.builder, *arguments)
        elif isinstance(callee, Declaration):
            code = self.builder.call(self.module.declare(callee), arguments)
        else:
            pointer_type = function_type(signature).as_pointer()
            code = self.builder.call(self.builder.inttoptr(callee.code, pointer_type), arguments)
        return None if signature.result is None else self.unpack(code, signature.result)

    def visit_Call(self, node: ast.Call) -> object:
        callee, given = self.visit(node.func), [self.visit(argument) for argument in node.args]
        if node.keywords:
            raise TypeError("a native call takes no keywords")
        if (callee is min or callee is max) and len(given) > 1:
            beats = ast.Lt() if callee is min else ast.Gt()
            return functools.reduce(functools.partial(self._extreme, beats), given)
        if callee in (int, bool, float) or is_pointer(callee):
            return self._cast(callee, given)
        if getattr(callee, "__func__", None) is vars(Function)["of"].__func__:
            if len(given) != 1 or not isinstance(given[0], Definition):
                raise TypeError(f"{ast.unparse(node.func)} takes one native function")
            callee.__self__.check(given[0])
            return Value(callee.__self__, self._address_of(given[0]))
        return self._call(node, callee, given)
