"""The building blocks of one LLVM function: loops, stack memory, array accesses and calls."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import conversions, registers
from minirt.compile.llvm.numbers import Number, Numbers, as_i64
from minirt.compile.llvm.registers import I1, I8, I32, I64, POINTER, VOID, Complex, Register
from minirt.native.language.structs import WORD, Struct
from minirt.native.loader import object_code

__all__ = ["Closure", "Instructions", "Number", "Variable", "as_i64"]


class Closure:
    """`status = function(captures, *parameters)`. `captures` is known once the body is written."""

    captures: llvm.Value

    def __init__(self, function: llvm.Function) -> None:
        self.function, self.parameters = function, function.args[1:]


class Instructions(Numbers):
    def __init__(self, function: llvm.Function) -> None:
        self.module = function.module
        self.builder = llvm.IRBuilder()
        self.hot: set[llvm.Function] = set()
        """The functions whose code runs many times."""
        self._begin(function)

    def _begin(self, function: llvm.Function) -> None:
        self._prologue = llvm.IRBuilder(function.append_basic_block())
        self.builder.position_at_end(function.append_basic_block())
        self._prologue.position_before(self._prologue.branch(self.builder.block))
        self._shared: dict[tuple[str, int], llvm.Value] = {}

    @contextlib.contextmanager
    def closure(self, name: str, *parameters: llvm.Type) -> Iterator[Closure]:
        """What is written inside goes into a new function, which returns 0 at its end.

        It may use values of the function around it. The two share their names, so each such value
        is simply defined again, by a load from the memory to which the outer one has stored it.
        """
        outer = self.builder.block, self._prologue, self._shared
        kind = llvm.FunctionType(I64, [POINTER, *parameters])
        function = llvm.Function(self.module, kind, self.module.get_unique_name(name))
        function.attributes.add("noinline")
        function.scope = self.builder.function.scope
        for argument in function.args:
            argument.name = ""
        self._begin(function)
        closure = Closure(function)
        yield closure
        self.builder.ret(I64(0))
        captured = _foreign_values(function)
        record = llvm.LiteralStructType([x.type for x in captured])
        for field, x in enumerate(captured):
            place = self._prologue.gep(function.args[0], [I32(0), I32(field)], source_etype=record)
            self._prologue.load(place, typ=x.type, align=1)._name = x.name  # noqa: SLF001
        block, self._prologue, self._shared = outer
        self.builder.position_at_end(block)
        closure.captures = self.stack(record)
        for field, x in enumerate(captured):
            place = self.builder.gep(closure.captures, [I32(0), I32(field)], source_etype=record)
            self.builder.store(x, place, align=1)

    def stack(self, kind: llvm.Type, count: int = 1, *, zeroed: bool = False) -> llvm.Value:
        """Memory that lasts as long as the function. If asked, it is zero when that starts."""
        whole = kind if count == 1 else llvm.ArrayType(kind, count)
        memory = self._prologue.alloca(whole)
        memory.type, memory.align = POINTER, 16
        if zeroed:
            self._prologue.store(llvm.Constant(whole, None), memory)
        return memory

    def shared_stack(self, purpose: str, nbytes: int) -> llvm.Value:
        """Memory for the arguments of one call at a time, which keeps the frame small."""
        if (purpose, nbytes) not in self._shared:
            self._shared[purpose, nbytes] = self.stack(I8, nbytes)
        return self._shared[purpose, nbytes]

    @contextlib.contextmanager
    def loop(self, stop: Number, start: Number = 0, step: int = 1) -> Iterator[llvm.Value]:
        """The body of `for i in range(start, stop, step)`."""
        builder = self.builder
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield I64(start)
            return
        self.hot.add(builder.function)
        before, body, after = builder.block, self.block(), self.block()
        start, stop = as_i64(start), as_i64(stop)
        builder.cbranch(builder.icmp_signed("<", start, stop), body, after)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield index
        following = builder.add(index, I64(step), flags=["nsw"])
        index.add_incoming(start, before)
        index.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
        builder.position_at_end(after)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[llvm.Value], None]]:
        """The body of `while True`. It gets a function that leaves unless a condition holds."""
        head, after = self.block(), self.block()

        def go_on_if(condition: llvm.Value) -> None:
            self.builder.cbranch(condition, following := self.block(), after)
            self.builder.position_at_end(following)

        self.hot.add(self.builder.function)
        self.builder.branch(head)
        self.builder.position_at_end(head)
        yield go_on_if
        self.builder.branch(head)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def while_positive(self, number: Callable[[], Number]) -> Iterator[Number]:
        """The body of `while (n := number()) > 0`."""
        with self.repeat() as go_on_if:
            go_on_if(self.builder.icmp_signed(">", as_i64(n := number()), I64(0)))
            yield n

    def spare_optimization(self, function: llvm.Function) -> None:
        """For a finished function that runs once in a launch: unless it has loops, LLVM would take
        longer to improve it than that could ever save. Vectors rule it out, as their variables must
        become registers, and LLVM's quick back end fails on some masks."""
        instructions = (each for block in function.blocks for each in block.instructions)
        has_vectors = any(
            isinstance(x.type, llvm.VectorType)
            for each in instructions
            for x in (each, *each.operands)
        )
        if function not in self.hot and not has_vectors:
            function.attributes.add("noinline")
            function.attributes.add("optnone")

    def block(self) -> llvm.Block:
        return self.builder.append_basic_block()

    def offset(self, pointer: llvm.Value, nbytes: Number) -> llvm.Value:
        if isinstance(nbytes, int) and nbytes == 0:
            return pointer
        return self.builder.gep(pointer, [as_i64(nbytes)], source_etype=I8)

    def at(self, pointer: llvm.Value, index: Number, dtype: ir.DType) -> llvm.Value:
        """The address of an element."""
        if isinstance(index, int):
            return self.offset(pointer, index * dtype.itemsize)
        return self.builder.gep(pointer, [index], source_etype=llvm.ArrayType(I8, dtype.itemsize))

    def load(
        self,
        pointer: llvm.Value,
        index: Number,
        dtype: ir.DType,
        width: int = 1,
        mask: llvm.Value | None = None,
    ) -> Register:
        """`width` consecutive elements. Those outside a `mask` are not read, and have no bits."""
        builder, address = self.builder, self.at(pointer, index, dtype)
        element, part = registers.memory_type(dtype), registers.part_dtype(dtype)
        count = width * dtype.itemsize // part.itemsize
        kind = registers.vector_of(element, count)
        if mask is None:
            bits = builder.load(address, typ=kind, align=part.itemsize)
        else:
            bits = self.masked_read("load", address, kind, self._for_parts(mask, dtype))
        if dtype.kind == "c":
            return Complex(*(registers.shuffle(builder, bits, range(i, count, 2)) for i in (0, 1)))
        return conversions.from_memory(builder, bits, dtype)

    def store(
        self,
        x: Register,
        pointer: llvm.Value,
        index: Number,
        dtype: ir.DType,
        mask: llvm.Value | None = None,
    ) -> None:
        builder, width, address = (
            self.builder,
            registers.width_of(x),
            self.at(pointer, index, dtype),
        )
        if not isinstance(x, Complex):
            bits = conversions.to_memory(builder, x, dtype)
        elif width == 1:
            bits = registers.pack_lanes(builder, x)
        else:
            lanes = [lane + half for lane in range(width) for half in (0, width)]
            bits = registers.shuffle(builder, x.real, lanes, x.imag)
        if mask is None:
            builder.store(bits, address, align=registers.part_dtype(dtype).itemsize)
        else:
            self.masked_write("store", bits, address, self._for_parts(mask, dtype))

    def gather(
        self, pointer: llvm.Value, indices: llvm.Value, dtype: ir.DType, mask: llvm.Value
    ) -> Register:
        """An element for each lane of `indices` that is in the `mask`."""
        kind = registers.shaped_like(registers.memory_type(dtype), indices)
        parts = [
            self.masked_read("gather", addresses, kind, mask)
            for addresses in self._addresses(pointer, indices, dtype)
        ]
        if dtype.kind == "c":
            return Complex(*parts)
        return conversions.from_memory(self.builder, parts[0], dtype)

    def scatter(
        self,
        x: Register,
        pointer: llvm.Value,
        indices: llvm.Value,
        dtype: ir.DType,
        mask: llvm.Value,
    ) -> None:
        parts = x if isinstance(x, Complex) else [conversions.to_memory(self.builder, x, dtype)]
        for bits, addresses in zip(parts, self._addresses(pointer, indices, dtype), strict=True):
            self.masked_write("scatter", bits, addresses, mask)

    def _addresses(
        self, pointer: llvm.Value, indices: llvm.Value, dtype: ir.DType
    ) -> Iterator[llvm.Value]:
        """A vector of pointers for each part of the elements."""
        for start in range(0, dtype.itemsize, registers.part_dtype(dtype).itemsize):
            addresses = self.at(self.offset(pointer, start), indices, dtype)
            addresses.type = registers.shaped_like(POINTER, indices)
            yield addresses

    def _for_parts(self, mask: llvm.Value, dtype: ir.DType) -> llvm.Value:
        doubled = [lane // 2 for lane in range(2 * registers.width_of(mask))]
        return registers.shuffle(self.builder, mask, doubled) if dtype.kind == "c" else mask

    def masked_read(
        self, action: str, address: llvm.Value, kind: llvm.Type, mask: llvm.Value
    ) -> llvm.Value:
        name = f"llvm.masked.{action}.{registers.suffix(kind)}.{registers.suffix(address.type)}"
        return self.call(name, kind, [address, I32(1), mask, registers.filled(kind, 0)])

    def masked_write(
        self, action: str, bits: llvm.Value, address: llvm.Value, mask: llvm.Value
    ) -> None:
        kinds = ".".join(registers.suffix(x.type) for x in (bits, address))
        self.call(f"llvm.masked.{action}.{kinds}", VOID, [bits, address, I32(1), mask])

    def copy(self, target: llvm.Value, source: llvm.Value, nbytes: Number) -> None:
        self.call("llvm.memcpy.p0.p0.i64", VOID, [target, source, as_i64(nbytes), I1(0)])

    def clear(self, target: llvm.Value, nbytes: Number) -> None:
        self.call("llvm.memset.p0.i64", VOID, [target, I8(0), as_i64(nbytes), I1(0)])

    def prefetch(self, address: llvm.Value) -> None:
        """Start to fetch a cache line. Any address will do."""
        self.call("llvm.prefetch.p0", VOID, [address, I32(0), I32(3), I32(1)])

    def call(self, symbol: str, result: llvm.Type, arguments: Sequence[llvm.Value]) -> llvm.Value:
        kinds = [argument.type for argument in arguments]
        object_code.prepare([symbol])  # which, if it is new, then compiles beside this code
        function = registers.declare(self.module, symbol, result, kinds)
        # The declaration may have come from `address`, or from a call with other types.
        callee = registers.Literal(POINTER, function.get_reference())
        callee.function_type = llvm.FunctionType(result, kinds)
        return self.builder.call(callee, arguments)

    def address(self, symbol: str) -> llvm.Value:
        """The address of a function or variable of this module, or else of an imported one."""
        found = registers.declare(self.module, symbol, VOID, [])
        return registers.Literal(POINTER, found.get_reference())

    def data(self, content: bytes) -> llvm.Value:
        """The address of constant bytes."""
        name, kind = "data." + hashlib.sha256(content).hexdigest(), llvm.ArrayType(I8, len(content))
        if name not in self.module.globals:
            variable = llvm.GlobalVariable(self.module, kind, name)
            escaped = "\\" + content.hex("\\") if content else ""
            variable.initializer = registers.Literal(kind, f'c"{escaped}"')
            variable.global_constant, variable.linkage, variable.align = True, "private", 64
        return self.address(name)

    def words(self, items: Sequence[Number]) -> llvm.Value:
        """The address of an array of 64-bit integers or pointers."""
        if all(isinstance(item, int) for item in items):
            return self.data(b"".join(n.to_bytes(WORD, "little", signed=True) for n in items))
        memory = self.stack(I64, len(items))
        for index, item in enumerate(items):
            self.builder.store(as_i64(item), self.offset(memory, WORD * index))
        return memory

    def field(self, struct: type[Struct], pointer: llvm.Value, name: str) -> llvm.Value:
        return self.offset(pointer, struct.FIELDS[name].offset)

    def read(
        self, struct: type[Struct], pointer: llvm.Value, name: str, kind: llvm.Type = POINTER
    ) -> llvm.Value:
        return self.builder.load(self.field(struct, pointer, name), typ=kind)

    def write(self, struct: type[Struct], pointer: llvm.Value, **fields: Number) -> None:
        for name, item in fields.items():
            self.builder.store(as_i64(item), self.field(struct, pointer, name))


def _foreign_values(function: llvm.Function) -> list[llvm.Value]:
    found: dict[int, llvm.Value] = {}
    for block in function.blocks:
        for instruction in block.instructions:
            is_phi = isinstance(instruction, llvm.PhiInstr)
            for x in [x for x, _ in instruction.incomings] if is_phi else instruction.operands:
                if isinstance(x, llvm.Instruction):
                    if x.parent.parent is not function:
                        found[id(x)] = x
                elif isinstance(x, llvm.Argument) and x.parent is not function:
                    found[id(x)] = x
    return list(found.values())


class Variable:
    """A register that loops can change. LLVM turns it into phi nodes."""

    def __init__(self, code: Instructions, initial: Register) -> None:
        self._builder = code.builder
        self._cells = [(code.stack(part.type), part.type) for part in registers.parts(initial)]
        self.set(initial)

    def get(self) -> Register:
        return registers.from_parts(self._builder.load(at, typ=kind) for at, kind in self._cells)

    def set(self, x: Register) -> None:
        for (cell, _), part in zip(self._cells, registers.parts(x), strict=True):
            self._builder.store(part, cell)
