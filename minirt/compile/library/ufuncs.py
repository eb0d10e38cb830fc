"""The operation `ufunc`, and the functions of complex numbers, which become it."""

import contextlib
import functools
import math
import pkgutil
import re
from collections.abc import Sequence

from minirt.compile import ir
from minirt.compile.library import small_matrices
from minirt.compile.library.loops import strides_of
from minirt.compile.llvm import parallel, ufunc_loops
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.core.numpy_internals import LINALG_LOOPS

_SMALL_MATRICES = {
    f"{LINALG_LOOPS}.{loop}": routine
    for loop, routine in {
        "solve": ("solve", ""),
        "inv": ("solve", "inverse"),
        "det": ("determinant", ""),
        "slogdet": ("determinant", "log"),
        "cholesky_lo": ("cholesky", "L"),
        "cholesky_up": ("cholesky", "U"),
    }.items()
}
"""The routine and the mode that do what a loop does."""


def emit(e: Emitter, op: ir.Op) -> None:
    """A result beyond the ufunc's own comes first: a copy of the operand that it overwrites."""
    ufunc = pkgutil.resolve_name(op.attrs["name"])
    extra = len(op.results) - ufunc.nout
    for copy, operand in zip(op.results[:extra], op.operands, strict=False):
        e.copy(e.pointer(copy), e.pointer(operand), e.nbytes(copy))
    arrays = [*op.results[:extra], *op.operands[extra:], *op.results[extra:]]
    groups = re.findall(r"\((.*?)\)", ufunc.signature or "()" * len(arrays))
    cores = [re.findall(r"\w+", group) for group in groups]
    outer = arrays[-1].ndim - len(cores[-1])
    lengths: dict[str, Number] = {}
    steps: list[Number] = []
    core_steps: list[Number] = []
    for x, core in zip(arrays, cores, strict=True):
        shape = x.shape[x.ndim - len(core) :]
        lengths.update(zip(core, map(e.length, shape), strict=True))
        steps.append(e.product([*shape, x.dtype.itemsize]) if x.ndim > len(core) else 0)
        core_steps += (e.multiply(stride, x.dtype.itemsize) for stride in strides_of(e, shape))
    count = e.product(arrays[-1].shape[:outer])
    dtypes, pointers = [x.dtype for x in arrays], [e.pointer(x) for x in arrays]
    cycles = _cycles(e, arrays, list(lengths.values()))
    small: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if (
        op.attrs["name"] in _SMALL_MATRICES
        and outer
        and all(x.ndim == outer + 2 for x in op.operands)
    ):
        sizes = [e.product([n]) for n in arrays[len(op.operands) - 1].shape[-2:]]
        small = small_matrices.unless_small(
            e, *_SMALL_MATRICES[op.attrs["name"]], count, sizes, arrays
        )
    with small, parallel.ranges(e, count, cycles) as (start, stop):
        own = [
            e.offset(p, e.multiply(start, step)) for p, step in zip(pointers, steps, strict=True)
        ]
        dimensions = [e.subtract(stop, start), *lengths.values()]
        failed = ufunc_loops.call(e, op.attrs["name"], dtypes, own, dimensions, steps + core_steps)
        e.fail_for_memory(failed, op.attrs["name"])


def _cycles(e: Emitter, arrays: Sequence[ir.Value], core: Sequence[Number]) -> Number:
    """A guess for one call of a function of the C library, or `costs.factorisation_cycles`."""
    if not core:
        return 50 if any(x.dtype.kind == "c" for x in arrays) else 10
    longest = functools.reduce(e.maximum, core)
    area = e.multiply(longest, functools.reduce(e.minimum, core))
    return e.add(e.multiply(area, e.add(e.divide(longest, 8), 20)), 300)


COMPLEX_FUNCTIONS = {
    "sqrt": "sqrt",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log": "log",
    "log_plus_one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "tan": "tan",
    "tanh": "tanh",
    "power": "power",
}


def expand_complex(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """The transcendental functions of complex numbers are NumPy's, but for the most common."""
    if op.result.dtype.kind != "c":
        return None
    if op.name == "exponential":
        return [_complex_exponential(b, *op.operands)]
    return b.ufunc(f"numpy.{COMPLEX_FUNCTIONS[op.name]}", op.operands, [op.result.type])


def _complex_exponential(b: ir.Builder, z: ir.Value) -> ir.Value:
    """With the edge cases of annex G of C99."""
    op = b.elementwise
    x, y = op("real", z), op("imag", z)
    zero, one, half = (b.constant(number, x.dtype) for number in (0, 1, 0.5))
    # A size that overflows may have parts that do not, so it is applied in two steps.
    is_huge = b.compare("GT", x, b.constant(80, x.dtype))
    size = op("exponential", b.select(is_huge, op("multiply", x, half), x))
    more = b.select(is_huge, size, one)
    real, imag = (
        op("multiply", op("multiply", op(name, y), size), more) for name in ("cosine", "sine")
    )
    is_infinite = b.compare("EQ", op("abs", x), b.constant(math.inf, x.dtype))
    has_no_angle = op("and", is_infinite, op("not", op("is_finite", y)))
    nothing = b.select(b.compare("LT", y, zero, total_order=True), op("negate", zero), zero)
    imag = b.select(op("and", has_no_angle, b.compare("LT", x, zero)), nothing, imag)
    return op(
        "complex", b.select(has_no_angle, size, real), b.select(b.compare("EQ", y, zero), y, imag)
    )
