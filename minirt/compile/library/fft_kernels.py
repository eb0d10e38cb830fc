"""The vector code of Fourier transforms, with one signal in each lane.

An element of a buffer is two vectors, its real and its imaginary parts. Strides count bytes.
`fft_native.py` has the loops around these, and their parameters.
"""

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm import registers, vectors
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import DOUBLE, I32, I64, POINTER, VOID, Complex
from minirt.compile.llvm.shared_code import shared_function
from minirt.compile.llvm.vector_math import trigonometry
from minirt.compile.llvm.vector_math.reals import Real

_SEED_PERIOD = 16


class _Z(NamedTuple):
    real: Real
    imag: Real

    def plus(self, other: "_Z") -> "_Z":
        return _Z(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Z") -> "_Z":
        return _Z(self.real - other.real, self.imag - other.imag)

    def times(self, other: "_Z") -> "_Z":
        real = self.real.times_plus(other.real, -(self.imag * other.imag))
        return _Z(real, self.real.times_plus(other.imag, self.imag * other.real))

    def scaled(self, factor: Real | float) -> "_Z":
        return _Z(self.real * factor, self.imag * factor)

    def plus_scaled(self, other: "_Z", factor: float) -> "_Z":
        return _Z(*(x.times_plus(factor, y) for x, y in zip(other, self, strict=True)))

    def conjugate(self) -> "_Z":
        return _Z(self.real, -self.imag)

    def over_i(self) -> "_Z":
        return _Z(self.imag, -self.real)


def _butterfly(x: Sequence[_Z]) -> list[_Z]:
    """Transforms a few elements: by halves, or from the sums and differences of mirrored ones."""
    n = len(x)
    if n == 1:
        return list(x)
    if n % 2 == 0:
        even, odd = _butterfly(x[::2]), _butterfly(x[1::2])
        for k in range(1, n // 2):
            root, like = cmath.exp(-2j * math.pi * k / n), x[0].real.like
            odd[k] = (
                odd[k].over_i()
                if 4 * k == n
                else odd[k].times(_Z(like(root.real), like(root.imag)))
            )
        return [*map(_Z.plus, even, odd), *map(_Z.minus, even, odd)]
    pairs = [(j, x[j].plus(x[n - j]), x[j].minus(x[n - j])) for j in range(1, n // 2 + 1)]
    y = [x[0]] * n
    for k, own_sum, _ in pairs:
        cosines, sines = x[0], pairs[0][2].scaled(math.sin(2 * math.pi * k / n))
        for j, total, difference in pairs:
            angle = 2 * math.pi * (j * k % n) / n
            cosines = cosines.plus_scaled(total, math.cos(angle))
            sines = sines.plus_scaled(difference, math.sin(angle)) if j > 1 else sines
        y[0] = y[0].plus(own_sum)
        y[k], y[n - k] = cosines.plus(sines.over_i()), cosines.minus(sines.over_i())
    return y


class _Code:
    def __init__(self, e: Emitter, dtype_name: str) -> None:
        self.e, self.real = e, np.dtype(dtype_name)
        self.complex = np.result_type(self.real, np.complex64)
        self.width, self.element = (
            target().lanes(self.real.itemsize),
            registers.register_type(self.real),
        )

    def wrap(self, parts: Sequence[llvm.Value]) -> _Z:
        builder = self.e.builder
        return _Z(*(Real(builder, registers.splat(builder, part, self.width)) for part in parts))

    def _place(self, index: Number, part: Number) -> Number:
        return self.e.multiply(self.e.add(self.e.multiply(index, 2), part), self.width)

    def load(self, buffer: llvm.Value, index: Number, swaps: Number = 0) -> _Z:
        """With its parts swapped before and after, a transform is the inverse one."""
        places = (self._place(index, part) for part in (swaps, self.e.subtract(1, swaps)))
        return self.wrap([self.e.load(buffer, place, self.real, self.width) for place in places])

    def store(self, z: _Z, buffer: llvm.Value, index: Number, swaps: Number = 0) -> None:
        for x, part in zip(z, (swaps, self.e.subtract(1, swaps)), strict=True):
            self.e.store(x.value, buffer, self._place(index, part), self.real)

    def spread(self, number: llvm.Value) -> Real:
        """A double or an int64 in every lane of a vector of doubles."""
        builder = self.e.builder
        number = number if number.type == DOUBLE else builder.sitofp(number, DOUBLE)
        return Real(builder, registers.splat(builder, number, self.width))

    def counting_from(self, first: Number) -> Real:
        lanes = registers.integers(I32, range(self.width))
        steps = self.e.builder.sitofp(lanes, llvm.VectorType(DOUBLE, self.width))
        return self.spread(as_i64(first)) + Real(self.e.builder, steps)

    def roots(self, powers: Real, n: llvm.Value) -> _Z:
        """exp(-2 pi i powers / n). Whole quarter turns are taken off exactly."""
        length = self.spread(n)
        turns = (powers * 4.0 / length).intrinsic("roundeven")
        angle = (-turns).times_plus(length, powers * 4.0) / length * (math.pi / 2)
        sine, cosine = trigonometry.near_zero(angle.converted(self.element))
        root = _Z(cosine, -sine)
        quadrant = self.e.builder.fptosi(turns.value, llvm.VectorType(I32, self.width))
        for bit in (1, 2):
            masked = self.e.builder.and_(quadrant, registers.filled(quadrant.type, bit))
            is_set = self.e.builder.icmp_signed("!=", masked, registers.filled(quadrant.type, 0))
            turned = root.over_i() if bit == 1 else root.over_i().over_i()
            root = _Z(*(old.where(is_set, new) for old, new in zip(root, turned, strict=True)))
        return root


@shared_function(VOID, POINTER, I64)
def tabulate_roots(e: Emitter, dtype: str) -> None:
    (table, n), code = e.builder.function.args, _Code(e, dtype)
    with e.loop(n, 0, code.width) as j:
        root = code.roots(code.counting_from(j), n)
        e.store(Complex(root.real.value, root.imag.value), table, j, code.complex)


@shared_function(VOID, POINTER, POINTER, I64, I64, I64, POINTER, I64, I64, DOUBLE)
def run_pass(e: Emitter, dtype: str, *radices: str) -> None:
    """One pass of Stockham's algorithm, which leaves the elements in order."""
    result, source, radix, m, s, roots, root_step, swaps, scale = e.builder.function.args
    code = _Code(e, dtype)
    gap, factor = e.multiply(m, s), code.spread(scale).converted(code.element)

    def butterflies(size: int, p: Number, twiddles: Sequence[_Z]) -> None:
        first, target_first = e.multiply(p, s), e.multiply(e.multiply(p, s), size)
        with e.loop(s) as q:
            places = (e.add(e.add(first, q), e.multiply(gap, j)) for j in range(size))
            ys = _butterfly([code.load(source, place, swaps) for place in places])
            ys = (
                [ys[0], *map(_Z.times, ys[1:], twiddles)]
                if twiddles
                else [y.scaled(factor) for y in ys]
            )
            for j, y in enumerate(ys):
                code.store(y, result, e.add(e.add(target_first, q), e.multiply(s, j)), swaps)

    for size in map(int, radices):
        with e.builder.if_then(e.builder.icmp_signed("==", radix, I64(size))):
            butterflies(size, 0, [])
            with e.loop(m, 1) as p:
                step = e.multiply(e.multiply(p, s), root_step)
                found = (e.load(roots, e.multiply(step, j), code.complex) for j in range(1, size))
                butterflies(size, p, [code.wrap(root) for root in found])


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def move_columns(e: Emitter, dtype: str, direction: str) -> None:
    """As `transposition.turn`, for complex signals that lie side by side. It counts elements."""
    (buffer, first, stride, count, n), code = e.builder.function.args, _Code(e, dtype)
    width, kind = code.width, llvm.VectorType(code.element, code.width)
    words = e.multiply(e.minimum(count, width), 2)
    masks = [vectors.first_lanes(e, e.subtract(words, start), width) for start in (0, width)]
    with e.loop(n) as j:
        row = e.offset(first, e.multiply(j, stride))
        e.prefetch(e.offset(row, e.multiply(stride, 8)))
        halves = [(e.at(row, i * width, code.real), mask) for i, mask in enumerate(masks)]
        if direction == "in":
            x, y = (vectors.load(e, address, kind, mask) for address, mask in halves)
            parts = [registers.shuffle(e.builder, x, range(i, 2 * width, 2), y) for i in (0, 1)]
            code.store(code.wrap(parts), buffer, j)
        else:
            z, mixed = code.load(buffer, j), [i // 2 + i % 2 * width for i in range(2 * width)]
            for order, (address, mask) in zip((mixed[:width], mixed[width:]), halves, strict=True):
                vectors.store(
                    e,
                    registers.shuffle(e.builder, z.real.value, order, z.imag.value),
                    address,
                    mask,
                )


@shared_function(VOID, POINTER, I64, I64, I64, I64)
def twist(e: Emitter, dtype: str) -> None:
    """Halfway through a long transform, element `k` of column `j` is turned by `j * k / n`."""
    (buffer, count, first_column, n, swaps), code = e.builder.function.args, _Code(e, dtype)
    columns = code.counting_from(first_column)
    near = e.stack(llvm.VectorType(code.element, code.width), 2 * _SEED_PERIOD)
    with e.loop(_SEED_PERIOD) as k:
        code.store(code.roots(columns * code.spread(k), n), near, k)
    with e.loop(count, 0, _SEED_PERIOD) as start:
        seed = code.roots(columns * code.spread(start), n)
        with e.loop(e.minimum(e.subtract(count, start), _SEED_PERIOD)) as k:
            z = code.load(buffer, at := e.add(start, k), swaps)
            code.store(z.times(seed.times(code.load(near, k))), buffer, at, swaps)


def _untangled(z: _Z, mirrored: _Z, root: _Z, is_edge: llvm.Value, is_inverse: bool) -> _Z:
    """A real signal of even length is transformed as a complex one of half that length. This gives
    element `k` of either spectrum from elements `k` and `half - k` of the other."""
    if is_inverse:  # which ignores the imaginary parts that a real signal's spectrum cannot have
        z, mirrored = (_Z(x.real, x.imag.where(is_edge, 0.0)) for x in (z, mirrored))
    even, odd = z.plus(mirrored.conjugate()), z.minus(mirrored.conjugate()).over_i()
    if is_inverse:
        return even.minus(odd.times(root.conjugate()))
    return even.plus(odd.times(root)).scaled(0.5)


@shared_function(VOID, POINTER, POINTER, I64, POINTER)
def untangle_lanes(e: Emitter, dtype: str, direction: str) -> None:
    (result, source, half, roots), code = e.builder.function.args, _Code(e, dtype)
    with e.loop(e.add(half, int(direction == "forward"))) as k:
        z, mirrored = code.load(source, k), code.load(source, e.subtract(half, k))
        root, is_edge = (
            code.wrap(e.load(roots, k, code.complex)),
            e.builder.icmp_signed("==", k, I64(0)),
        )
        code.store(_untangled(z, mirrored, root, is_edge, direction != "forward"), result, k)


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def untangle_row(e: Emitter, dtype: str, direction: str) -> None:
    """For at least a vector of the elements of one signal."""
    (result, source, half, start, stop), code = e.builder.function.args, _Code(e, dtype)
    width = code.width
    with e.loop(stop, start, width) as first:
        k = e.minimum(first, e.subtract(stop, width))  # The last vector overlaps the one before.
        z = code.wrap(e.load(source, k, code.complex, width))
        far = e.load(source, e.subtract(e.subtract(half, k), width - 1), code.complex, width)
        mirrored = code.wrap([registers.shuffle(e.builder, x, range(width)[::-1]) for x in far])
        powers = code.counting_from(k)
        root, is_edge = code.roots(powers, e.multiply(half, 2)), powers.compare("==", 0.0)
        y = _untangled(z, mirrored, root, is_edge, direction != "forward")
        e.store(Complex(y.real.value, y.imag.value), result, k, code.complex)
