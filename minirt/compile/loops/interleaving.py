"""Strided stores in a short, unrolled loop, which together fill a run of memory."""

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.polynomials import ONE, Counter, Polynomial
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import Register


class Interleaving:
    """Holds the vectors of all passes of `counter`, and then stores them as one."""

    def __init__(self, emitter: Emitter, counter: Counter, lanes: int) -> None:
        self._emitter, self._counter, self._lanes = emitter, counter, lanes
        self._held: dict[tuple[ir.Value, Polynomial], tuple[llvm.Value, list[Register]]] = {}

    def takes(self, offset: Polynomial, stride: Polynomial) -> bool:
        return stride == self._counter.length and offset.stride(self._counter) == ONE

    def add(self, x: Register, array: ir.Value, offset: Polynomial, address: llvm.Value) -> None:
        self._held.setdefault((array, offset), (address, []))[1].append(x)

    def store(self) -> None:
        for (array, _), (address, vectors) in self._held.items():
            x = registers.each_part(self._interleaved, *vectors)
            self._emitter.store(x, address, 0, array.dtype)

    def _interleaved(self, *vectors: llvm.Value) -> llvm.Value:
        builder, width = self._emitter.builder, registers.width_of(vectors[0])
        order = [k * width + lane for lane in range(self._lanes) for k in range(len(vectors))]
        return registers.shuffle(builder, registers.joined(builder, vectors), order)
