"""`fft`: one axis at a time, by `fft_native.py`."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from minirt.compile import ir
from minirt.compile.ir.costs import static_size
from minirt.compile.ir.target import target
from minirt.compile.library import fft_kernels, fft_native
from minirt.compile.library.loops import call_routine, record
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I1, I64
from minirt.compile.llvm.transposition import turn
from minirt.compile.llvm.ufunc_loops import call_info_symbol
from minirt.core.numpy_internals import FFT_LOOPS

_RADICES = (2, 3, 4, 5, 7, 8)
_RARE_RADICES = (11, 13, 17, 19, 23)
"""These are compiled only for a constant length that has them."""
_LONGEST_CHIRP = 2**20
"""Chirps are constants, which take their time and memory while the program is compiled."""


def _is_smooth(n: int, radices: Sequence[int]) -> bool:
    return pow(math.prod(radices), n.bit_length(), n) == 0


def _along(b: ir.Builder, x: ir.Value, axis: int, name: str, result: ir.Type) -> ir.Value:
    n = x.shape[axis]
    is_large = isinstance(n, int) and 1 < n <= _LONGEST_CHIRP and static_size(x.shape, 1) >= 4096
    if is_large and name != "irfft" and not _is_smooth(cast(int, n), _RADICES + _RARE_RADICES):
        whole = _as_convolution(b, b.convert(x, result.dtype), axis, name == "ifft")
        return b.slice(whole, (0,) * x.ndim, result.shape)
    return b.custom_call("fft", [x], [result], {"axis": axis, "loop": name})[0]


def _as_convolution(b: ir.Builder, x: ir.Value, axis: int, is_inverse: bool) -> ir.Value:
    """Bluestein's algorithm: a transform of any length is a convolution with a chirp, which two
    transforms of a better length compute."""
    n, zeros = cast(int, x.shape[axis]), (0,) * x.ndim
    size = next(k for k in itertools.count(-(-2 * n // 16) * 16, 16) if _is_smooth(k, (2, 3, 5)))
    chirp = np.exp((1j if is_inverse else -1j) * np.pi / n * (np.arange(n) ** 2 % (2 * n)))
    wrapped = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]])

    def times(y: ir.Value, factors: np.ndarray) -> ir.Value:
        spread = b.broadcast_in_dim(b.constant(factors, y.dtype), y.shape, [axis])
        return b.elementwise("multiply", y, spread)

    high = (*zeros[:axis], size - n, *zeros[axis + 1 :])
    y = b.pad(times(x, chirp), b.constant(0, x.dtype), zeros, high)
    y = times(
        _along(b, y, axis, "fft", y.type), np.fft.fft(wrapped.conj()) / (n if is_inverse else 1)
    )
    return times(b.slice(_along(b, y, axis, "ifft", y.type), zeros, x.shape), chirp)


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    (x,), kind = op.operands, op.attrs["kind"]
    *leading, last = range(x.ndim - len(op.attrs["lengths"]), x.ndim)
    if "R" not in kind and not leading and x.op and x.op.name == "transpose":
        # A complex transform runs along any axis, so the transposition can wait, and may cancel.
        (stored,), order = x.op.operands, x.op.attrs["permutation"]
        return [b.transpose(_along(b, stored, order[last], kind.lower(), stored.type), order)]
    complex_kind = "ifft" if kind.startswith("I") else "fft"
    passes = [(last, kind.lower()), *((axis, complex_kind) for axis in leading)]
    for axis, name in reversed(passes) if kind == "IRFFT" else passes:
        result = op.result.type if axis == last else x.type
        x = _along(b, x, axis, name, result)
    return [x]


def _kernels(real: ir.DType, name: str) -> dict[str, str]:
    width, direction = target().lanes(real.itemsize), "inverse" if name[0] == "i" else "forward"
    found = {
        "tabulate_roots": fft_kernels.tabulate_roots(real),
        "run_pass": fft_kernels.run_pass(real, *_RADICES),
        "twist": fft_kernels.twist(real),
    }
    for way in ("in", "out"):
        found[f"rows_{way}"] = turn(way, real.itemsize, width)
        found[f"columns_{way}"] = fft_kernels.move_columns(real, way)
    if "r" in name:
        found["untangle_lanes"] = fft_kernels.untangle_lanes(real, direction)
        found["untangle_row"] = fft_kernels.untangle_row(real, direction)
    return found


def emit(e: Emitter, op: ir.Op) -> None:
    (x,), y, builder = op.operands, op.result, e.builder
    axis, name = op.attrs["config"]["axis"], op.attrs["config"]["loop"]
    real, is_inverse = registers.part_dtype(x.dtype), name[0] == "i"
    length = (x if name == "rfft" else y).shape[axis]
    n = e.length(length)
    kind, scale = registers.register_type(real), e.stack(I64)
    e.store(
        builder.fdiv(kind(1), builder.sitofp(n, kind)) if is_inverse else kind(1), scale, 0, real
    )
    even, odd = (
        e.address(call_info_symbol(f"{FFT_LOOPS}.{loop}", x.dtype, real, y.dtype))
        for loop in (("rfft_n_even", "rfft_n_odd") if name == "rfft" else (name, name))
    )
    fields: dict[str, Number] = {
        "outer": e.product(x.shape[:axis]),
        "inner": e.product(x.shape[axis + 1 :]),
        "n": n,
        "is_inverse": int(is_inverse),
        "borrowed": builder.select(builder.trunc(n, I1), odd, even),
        "borrowed_scale": scale,
    }
    for role, z in (("source", x), ("result", y)):
        fields |= {role: e.pointer(z), f"{role}_length": e.length(z.shape[axis])}
        fields[f"{role}_itemsize"] = z.dtype.itemsize
    if target().vector_bytes >= 32:  # Narrower vectors have no masks, and gain little on NumPy's.
        fields |= {field: e.address(symbol) for field, symbol in _kernels(real, name).items()}
        rare = [p for p in _RARE_RADICES if isinstance(length, int) and length and length % p == 0]
        fields["largest_radix"] = max([*_RADICES, *rare])
        if rare:
            fields["run_rare_pass"] = e.address(fft_kernels.run_pass(real, *rare))
    is_empty = builder.or_(*(builder.icmp_signed("==", e.size(z), I64(0)) for z in (x, y)))
    with builder.if_else(is_empty) as (empty, otherwise):
        with empty:
            e.clear(e.pointer(y), e.nbytes(y))
        with otherwise:
            call_routine(e, fft_native.transform, "An FFT", record(e, fft_native.Transform, fields))
