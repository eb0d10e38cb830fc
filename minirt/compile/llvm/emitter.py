"""What the code of every operation is written with: its values, memory, and ways to fail."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.elementwise import result_dtype
from minirt.compile.llvm import arithmetic, bodies, registers
from minirt.compile.llvm.instructions import Instructions, Number, as_i64
from minirt.compile.llvm.registers import I1, I8, I64, POINTER, VOID, Register
from minirt.devices.execution import parallel_native, slots_native
from minirt.devices.execution.launch_native import Launch, Task
from minirt.errors import ResourceExhaustedError
from minirt.native.language.structs import WORD, Words

_LARGEST = 2**63 - 1
ABORTED = -1
"""The status once the launch has failed already. A status `k > 0` is for the `k`th cause."""


class Check(NamedTuple):
    """A way to fail: with `error(message.format(*details))`, for `arity` int64 details."""

    error: type[Exception]
    message: str
    arity: int


Cause: TypeAlias = Check | int | Callable[[Words, str], Callable[[], BaseException]]
"""A check, the number of a kernel that raised, or what makes the error from details and place."""


class Emitter(Instructions):
    """Writes a function. One that runs in a launch returns 0 unless that has failed."""

    task: llvm.Value
    error_slot: llvm.Value

    def __init__(self, function: llvm.Function) -> None:
        super().__init__(function)
        self.scalars: dict[ir.Value, Register] = {}
        self.pointers: dict[ir.Value, llvm.Value] = {}
        """The dense, row-major memory of each array that has any."""
        self.causes: list[Cause] = []
        self.slots: list[llvm.Value] = []
        self.scratch_slots: list[llvm.Value] = []
        self.worker: llvm.Value | None = None
        """Inside a chunk of a parallel loop, which has no task: who runs it."""
        self.exits = 0
        """How many ways to return early have been written so far."""
        self.workspaces = 0
        """How often a worker's scratch memory has been asked for so far."""
        self._aborted: dict[llvm.Function, llvm.Block] = {}

    def elementwise(
        self, name: str, dtype: ir.DType, *operands: Register, **attrs: object
    ) -> Register:
        """`name` of operands of `dtype`. For a conversion, `to` is the result's dtype."""
        result: Any = attrs.pop("to", result_dtype(name, dtype))
        return arithmetic.elementwise(self.builder, name, dtype, operands, attrs, result)

    def compute(self, op: ir.Op, operands: Sequence[Register]) -> Register:
        return arithmetic.compute(self.builder, op, operands)

    def apply(self, body: ir.Region, arguments: Sequence[Register]) -> list[Register]:
        """Inline a region of scalars. If an argument is a vector, so are all results."""
        width = max(map(registers.width_of, arguments))
        return bodies.Inliner(self, self.scalars, width).inline(body, arguments)

    def length(self, n: ir.Length) -> llvm.Value:
        return I64(n) if isinstance(n, int) else self.scalars[n]

    def shape(self, value: ir.Value) -> list[llvm.Value]:
        return [self.length(n) for n in value.shape]

    def size(self, value: ir.Value) -> llvm.Value:
        return as_i64(self.product(value.shape))

    def nbytes(self, value: ir.Value) -> llvm.Value:
        return as_i64(self.product([*value.shape, value.dtype.itemsize]))

    def product(self, lengths: Sequence[ir.Length]) -> Number:
        """The product, or the largest int64 if that overflows: no allocator grants so much."""
        constant = 1
        for n in lengths:
            constant *= n if isinstance(n, int) else 1
        total: Number = min(constant, _LARGEST)
        pair = llvm.LiteralStructType([I64, I1])
        for n in lengths if constant else ():
            if not isinstance(n, int):
                both = self.call(
                    "llvm.smul.with.overflow.i64", pair, [as_i64(total), self.length(n)]
                )
                exact, overflows = (self.builder.extract_value(both, i) for i in (0, 1))
                total = self.builder.select(overflows, I64(_LARGEST), exact)
        return total

    def pointer(self, value: ir.Value) -> llvm.Value:
        if value in self.pointers:
            return self.pointers[value]
        memory = self.stack(I8, value.dtype.itemsize)
        self.store(self.scalars[value], memory, 0, value.dtype)
        return memory

    def bind(self, x: ir.Value, data: llvm.Value) -> None:
        """Say that `x` lies at `data`."""
        if x.ndim:
            self.pointers[x] = data
        else:
            self.scalars[x] = self.load(data, 0, x.dtype)

    def new_slot(self) -> llvm.Value:
        self.slots.append(self.stack(POINTER, zeroed=True))
        return self.slots[-1]

    def reserve(self, slot: llvm.Value, nbytes: Number) -> llvm.Value:
        data = self.call(slots_native.reserve.symbol, POINTER, [self.task, slot, as_i64(nbytes)])
        self.abort_if(self.builder.icmp_unsigned("==", data, POINTER(None)))
        return data

    def release(self, slot: llvm.Value) -> None:
        self.call(slots_native.release.symbol, VOID, [slot])

    def scratch(self, nbytes: Number) -> llvm.Value:
        """Memory that lasts until the current operation ends, or the current chunk."""
        if self.worker is not None:
            self.workspaces += 1
            data = self.call(parallel_native.scratch.symbol, POINTER, [self.worker, as_i64(nbytes)])
            is_refused = self.builder.icmp_unsigned("==", data, POINTER(None))
            self.fail_for_memory(is_refused, "A loop")
            return data
        self.scratch_slots.append(self.new_slot())
        return self.reserve(self.scratch_slots[-1], nbytes)

    def abort_if(self, condition: llvm.Value) -> None:
        """Return, because the launch has already failed."""
        self.exits += 1
        function = self.builder.function
        if function not in self._aborted:
            self._aborted[function] = self.block()
            with self.builder.goto_block(self._aborted[function]):
                self.builder.ret(I64(ABORTED))
        following = self.block()
        self.builder.cbranch(condition, self._aborted[function], following).set_weights([1, 2000])
        self.builder.position_at_end(following)

    def pass_on(self, status: llvm.Value) -> None:
        """Return the status of a closure, if that has failed."""
        self.exits += 1
        with self.builder.if_then(self.builder.icmp_signed("!=", status, I64(0)), likely=False):
            self.builder.ret(status)

    def fail_if(
        self, condition: llvm.Value, error: type[Exception], message: str, *details: llvm.Value
    ) -> None:
        """Fail the launch with `error(message.format(*details))`."""
        with self.builder.if_then(condition, likely=False):
            self.fail(Check(error, message, len(details)), details)

    def fail_for_memory(self, condition: llvm.Value, what: str) -> None:
        cure = "Raise the device's memory_limit, or use smaller arrays."
        message = f"{what} could not allocate its workspace. {cure}"
        self.fail_if(condition, ResourceExhaustedError, message)

    def fail(self, cause: Cause, details: Sequence[llvm.Value], discard: Number = 0) -> None:
        """Return with a failure. `kernel_calls_native.discard_error` describes its record."""
        self.exits += 1
        self.causes.append(cause)
        if details:
            record = self.reserve(self.new_slot(), WORD * (1 + len(details)))
            for index, word in enumerate([as_i64(discard), *details]):
                self.builder.store(word, self.offset(record, WORD * index))
            self.builder.store(record, self.error_slot)
        self.builder.ret(I64(len(self.causes)))

    def stop_if_aborted(self) -> None:
        """So that a failure elsewhere, or Ctrl-C, ends a loop. Relaxed: nothing else is read."""
        status = self.field(Launch, self.read(Task, self.task, "launch"), "status")
        status = self.builder.load_atomic(status, "monotonic", WORD, typ=I64)
        self.abort_if(self.builder.icmp_signed(">", status, I64(0)))
