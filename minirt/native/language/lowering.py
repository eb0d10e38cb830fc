"""Compile native functions from their syntax trees, into one LLVM module for each unit.

Every cold start pays for this. numba's front end takes ten times as long, and the runtime needs
little of it, as its signatures are declared. docs/internals/language.md specifies the language.
"""

import ast
from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
from llvmlite import ir

from minirt.core.collector import collector_paused
from minirt.native.language import inlining
from minirt.native.language.declarations import Definition
from minirt.native.language.expressions import Expressions
from minirt.native.language.intrinsics import I64
from minirt.native.language.module import Module
from minirt.native.language.operators import Value, compare, convert
from minirt.native.language.structs import Declared
from minirt.native.loader import object_code


class _Body(Expressions):
    """Emits one function."""

    def __init__(self, module: Module, function: Definition) -> None:
        super().__init__(module, function)
        self._result, self._parameters = function.signature
        self._loops: list[tuple[ir.Block, ir.Block]] = []
        """Where `continue` and `break` go."""

    def define(self) -> None:
        code, arguments = self.function.source.__code__, self.builder.function.args
        try:
            for name, declared, argument in zip(
                code.co_varnames, self._parameters, arguments, strict=False
            ):
                self.set_variable(name, self.unpack(argument, declared))
            self._statements(self.definition.body)
            self._finish()
        except Exception as error:
            error.add_note(f"In the native function at {code.co_filename}:{self.line}")
            raise

    def _finish(self) -> None:
        end = None if self.builder.block.is_terminated else self.builder.block
        if end is not None and self._result is None:
            self.builder.ret(I64(0))
        elif end is not None:
            self.builder.unreachable()
        known = self.flow.assigned_on_entry(self.builder.function.entry_basic_block)
        if end in known and self._result is not None:
            raise TypeError("the function may reach its end without returning a value")
        for name, line in self.flow.unassigned_reads(known):
            self.line = line
            raise TypeError(f"{name} may be read before it is assigned")

    def _statements(self, statements: Sequence[ast.stmt], then: ir.Block | None = None) -> None:
        for statement in statements:
            if not self.builder.block.is_terminated:
                self.line = statement.lineno
                self.visit(statement)
        if then is not None and not self.builder.block.is_terminated:
            self.builder.branch(then)

    def _branch(self, test: ast.expr, if_true: ir.Block, if_false: ir.Block) -> None:
        if isinstance(test, ast.BoolOp):
            is_and = isinstance(test.op, ast.And)
            for operand in test.values[:-1]:
                [rest] = self.blocks(1)
                self._branch(operand, *((rest, if_false) if is_and else (if_true, rest)))
                self.builder.position_at_end(rest)
            self._branch(test.values[-1], if_true, if_false)
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            self._branch(test.operand, if_false, if_true)
        else:
            self.branch_on(self.visit(test), if_true, if_false)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assert(self, node: ast.Assert) -> None:
        """The test is type-checked even if it is never run."""
        test, failed, after = self.blocks(3)
        self.builder.branch(test if self.module.checked else after)
        self.builder.position_at_end(test)
        self._branch(node.test, after, failed)
        self.builder.position_at_end(failed)
        self.fail(f"`{ast.unparse(node)}` failed")
        self.builder.position_at_end(after)

    def visit_Return(self, node: ast.Return) -> None:
        value = node.value and self.visit(node.value)
        if (value is None) != (self._result is None):
            raise TypeError(
                f"the function returns {'nothing' if self._result is None else 'a value'}"
            )
        self.builder.ret(I64(0) if value is None else self.pack(value, self._result))

    def visit_If(self, node: ast.If) -> None:
        body, after = self.blocks(2)
        [otherwise] = self.blocks(1) if node.orelse else [after]
        self._branch(node.test, body, otherwise)
        self.builder.position_at_end(body)
        self._statements(node.body, after)
        if node.orelse:
            self.builder.position_at_end(otherwise)
            self._statements(node.orelse, after)
        self.builder.position_at_end(after)

    def _loop(self, node: ast.While | ast.For, test: Callable[[ir.Block, ir.Block], None]) -> None:
        head, body, otherwise, after = self.blocks(4)
        self.builder.branch(head)
        self.builder.position_at_end(head)
        test(body, otherwise)
        self._loops.append((head, after))
        self._statements(node.body, head)
        self._loops.pop()
        self.builder.position_at_end(otherwise)
        self._statements(node.orelse, after)
        self.builder.position_at_end(after)

    def visit_While(self, node: ast.While) -> None:
        def test(body: ir.Block, done: ir.Block) -> None:
            self._branch(node.test, body, done)
            self.builder.position_at_end(body)

        self._loop(node, test)

    def visit_For(self, node: ast.For) -> None:
        if not isinstance(node.iter, ast.Call) or self.visit(node.iter.func) is not range:
            raise TypeError("a native loop goes over a range")
        builder, bounds = self.builder, [self.visit(bound) for bound in node.iter.args]
        if node.iter.keywords or not 1 <= len(bounds) <= 3 or bounds[2:] == [0]:
            raise TypeError("a range has one to three bounds, and its step is not 0")
        bounds = ([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1])[:3]
        rises = convert(builder, compare(builder, ast.Gt(), bounds[2], 0), bool)
        start, stop, step = (convert(builder, bound, int) for bound in bounds)
        builder.store(start, counter := self.stack_slot(int))

        def test(body: ir.Block, done: ir.Block) -> None:
            index = builder.load(counter)
            below, above = (builder.icmp_signed(sign, index, stop) for sign in "<>")
            builder.cbranch(builder.select(rises, below, above), body, done)
            builder.position_at_end(body)
            builder.store(builder.add(index, step, flags=["nsw"]), counter)
            self._assign(node.target, Value(int, index))

        self._loop(node, test)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.builder.branch(self._loops[-1][0])

    def visit_Break(self, node: ast.Break) -> None:
        self.builder.branch(self._loops[-1][1])

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Attribute | ast.Subscript):
            address, declared = self._place(node.target)
            old = self.load(address, declared, False)
            self._store(address, declared, self.operate(node.op, old, self.visit(node.value)))
        else:
            old = self.visit(node.target)
            self._assign(node.target, self.operate(node.op, old, self.visit(node.value)))

    def _assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self.set_variable(target.id, value)
        elif isinstance(target, ast.Attribute | ast.Subscript):
            self._store(*self._place(target), value)
        elif isinstance(target, ast.Tuple) and isinstance(value, tuple):
            for item, part in zip(target.elts, value, strict=True):
                self._assign(item, part)
        else:
            raise TypeError(f"{ast.unparse(target)} cannot take this value")

    def _place(self, target: ast.Attribute | ast.Subscript) -> tuple[ir.Value, Declared]:
        address, declared, is_inline = self.locate(self.visit(target.value), target)
        if is_inline:
            raise TypeError(f"{ast.unparse(target)} lies inline, and cannot be assigned")
        return address, declared

    def _store(self, address: ir.Value, declared: Declared, value: object) -> None:
        code = self.pack(value, declared)
        self.builder.store(code, self.pointer(address, declared))


def emit_module(functions: Sequence[Definition], *, checked: bool) -> Module:
    """Check the functions, and all that they inline, and translate them to LLVM's IR."""
    module = Module(functions, checked=checked)
    while module.undefined:
        _Body(module, module.undefined.pop()).define()
    return module


@collector_paused()
def start_compiling(
    functions: Sequence[Definition], *, checked: bool, vectorize: bool = False
) -> object_code.BackgroundEmission:
    code = emit_module(functions, checked=checked).code
    exports = [function.symbol for function in functions]
    inlining.mark(code, exports)
    context = llvm.create_context()
    module = llvm.parse_assembly(str(code), context)
    context.detach()  # never freed, since the garbage collector could free it before its module
    module.verify()
    return object_code.BackgroundEmission(module, exports, None if vectorize else _add_passes)


def _add_passes(manager: llvm.ModulePassManager) -> None:
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_always_inliner_pass()
    manager.add_global_dead_code_eliminate_pass()
    manager.add_instruction_combine_pass()
    manager.add_jump_threading_pass()
    manager.add_simplify_cfg_pass()
