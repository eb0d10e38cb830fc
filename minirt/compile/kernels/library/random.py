"""`minirt.random` in a compiled kernel: the array compiler's generators, inline in its loops."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir as llvm
from numba import from_dtype, types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from minirt.compile import ir
from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library import loops
from minirt.compile.kernels.library.emitted import CallSite, Emitted, Rule, Typing, constant
from minirt.compile.kernels.library.loops import INDEX, Strided
from minirt.compile.kernels.value_types import describe
from minirt.compile.llvm import arithmetic, registers
from minirt.compile.random import generators

_Element = Callable[..., Sequence[ir.Value]]
"""From a builder, a key's words, an index and the parameters, to one element or to a new key."""
_Given = Argument | None
_KEY_AND_INDEX: list[np.dtype] = [np.dtype(code) for code in ("u4", "u4", "u8")]


def _inline(
    code: CallSite, function: ir.Function, values: Sequence[llvm.Value]
) -> list[llvm.Value]:
    """For a function of scalars."""
    known = dict(zip(function.parameters, values, strict=True))
    for op in function.walk():
        if op.name == "constant":
            known[op.result] = registers.constant(op.attrs["value"])
        else:
            known[op.result] = arithmetic.compute(code.builder, op, [known[x] for x in op.operands])
    return [known[x] for x in function.results]


def _dtype_of(number: Argument | Emitted) -> np.dtype:
    if (found := describe(number.kind)) is None or found.ndim or found.dtype.kind == "c":
        raise CallTypeError(f"in a kernel, it needs one real number where it got {number.kind}")
    return found.dtype


def _check_integers(*given: Argument | Emitted | None) -> None:
    if wrong := [x.kind for x in given if x and not isinstance(x.kind, types.Integer)]:
        raise CallTypeError(f"in a kernel, it needs one integer where it got {wrong[0]}")


def _chosen(given: _Given, default: type, kinds: str) -> np.dtype:
    dtype = np.dtype(default) if given is None or given.is_none else as_dtype(given.kind.dtype)
    if dtype.kind not in kinds:
        raise CallTypeError(f"it cannot draw {dtype}")
    return dtype


def _key_words(code: CallSite, key: Argument | None) -> list[llvm.Value]:
    if key is None:
        return [llvm.IntType(32)(0)] * 2
    array = Strided.of(code, key.kind, code.value(key))
    is_wrong = code.builder.not_(loops.equal(code.builder, array.shape[0], 2))
    code.raise_if(is_wrong, TypeError, "A key is two uint32s. Use minirt.random.key(seed).")
    places = array.data, code.builder.gep(array.data, array.strides)
    return [array.load(code, place) for place in places]


def _draw(
    element: _Element,
    key: _Given,
    shape: Argument | Emitted | None,
    offset: _Given,
    *parameters: Argument | Emitted,
) -> Emitted:
    if key and not (key.is_array and (key.kind.ndim, key.kind.dtype) == (1, types.uint32)):
        raise CallTypeError(f"a key is two uint32s, not {key.kind}. Use minirt.random.key(seed)")
    lengths: Sequence[Argument | Emitted] = [shape] if shape and shape.kind != types.none else []
    if isinstance(shape, Argument) and shape.is_tuple:
        lengths = shape.items()
    _check_integers(*lengths, offset)
    b, dtypes = ir.Builder(), list(map(_dtype_of, parameters))
    high, low, *others = (b.parameter(each, ()) for each in _KEY_AND_INDEX + dtypes)
    function = b.finish(element(b, (high, low), *others))
    width, number = len(function.results), from_dtype(function.results[0].dtype)
    ndim = len(lengths) + (width > 1)
    kind = types.Array(number, ndim, "C") if ndim else number

    def emit(code: CallSite) -> llvm.Value:
        def value(given: Argument | Emitted, wanted: types.Type) -> llvm.Value:
            found = given.emit(code) if isinstance(given, Emitted) else code.value(given)
            return code.cast(found, given.kind, wanted)

        builder, words = code.builder, _key_words(code, key)
        first = value(offset, types.int64) if offset else INDEX(0)
        given = list(map(value, parameters, map(from_dtype, dtypes)))
        if not ndim:
            return _inline(code, function, [*words, first, *given])[0]
        sizes = [value(each, types.int64) for each in lengths]
        for size in sizes:
            code.raise_if(cgutils.is_neg_int(builder, size), ValueError, "A length is negative.")
        result = loops.allocate(code, kind, sizes + [INDEX(width)] * (width > 1))
        target = Strided.of(code, kind, result)
        with cgutils.for_range(builder, loops.product(builder, sizes)) as loop:
            drawn = _inline(code, function, [*words, builder.add(first, loop.index), *given])
            for part, each in enumerate(drawn):
                at = builder.add(builder.mul(loop.index, INDEX(width)), INDEX(part))
                target.store(code, loops.advance(builder, target.data, at, target.itemsize), each)
        return result

    return Emitted(kind, emit)


def _clipped(b: ir.Builder, bound: ir.Value, dtype: np.dtype, less: int) -> ir.Value:
    """The value of `dtype` that is nearest to `bound - less`."""
    own, limits = np.iinfo(bound.dtype), np.iinfo(dtype)
    lowest, highest = max(limits.min, own.min) + less, min(limits.max + less, own.max)
    for name, number in (("maximum", lowest), ("minimum", highest), ("subtract", less)):
        bound = b.elementwise(name, bound, b.constant(number, bound.dtype))
    return b.convert(bound, dtype)


def _of(generator: generators.Generator, dtype: np.dtype) -> _Element:
    return lambda b, key, index, *rest: [generator(b, key, index, dtype, *rest)]


def _key(typing: Typing, seed: Argument) -> Emitted:
    _check_integers(seed)
    return _draw(lambda b, _, __, x: generators.seed_words(b, x), None, None, None, seed)


def _split(typing: Typing, key: Argument, num: _Given = None) -> Emitted:
    return _draw(generators.threefry, key, num or constant(typing, 2), None)


def _fold_in(typing: Typing, key: Argument, data: Argument) -> Emitted:
    return _draw(generators.threefry, key, None, data)


def _without_parameters(generator: generators.Generator, default: type, kinds: str) -> Rule:
    return lambda typing, key, shape=None, dtype=None, offset=None: _draw(
        _of(generator, _chosen(dtype, default, kinds)), key, shape, offset
    )


def _uniform(
    typing: Typing,
    key: Argument,
    shape: _Given = None,
    dtype: _Given = None,
    minval: _Given = None,
    maxval: _Given = None,
    offset: _Given = None,
) -> Emitted:
    bounds = minval or constant(typing, 0.0), maxval or constant(typing, 1.0)
    return _draw(_of(generators.uniform, _chosen(dtype, float, "f")), key, shape, offset, *bounds)


def _bernoulli(
    typing: Typing, key: Argument, p: _Given = None, shape: _Given = None, offset: _Given = None
) -> Emitted:
    dtype = np.dtype(np.float32 if p and p.kind == types.float32 else float)
    return _draw(_of(generators.bernoulli, dtype), key, shape, offset, p or constant(typing, 0.5))


def _randint(
    typing: Typing,
    key: Argument,
    shape: Argument,
    minval: Argument,
    maxval: Argument,
    dtype: _Given = None,
    offset: _Given = None,
) -> Emitted:
    chosen = _chosen(dtype, int, "iu")
    _check_integers(minval, maxval)

    def element(
        b: ir.Builder, words: generators.Key, index: ir.Value, *ends: ir.Value
    ) -> list[ir.Value]:
        low, last = (_clipped(b, end, chosen, less) for less, end in enumerate(ends))
        last = b.elementwise("maximum", low, last)
        return [generators.randint(b, words, index, chosen, low, last)]

    return _draw(element, key, shape, offset, minval, maxval)


def _permutation(typing: Typing, *given: Argument, **named: Argument) -> Emitted:
    raise CallTypeError("it does not work in a kernel. Use np.argsort of minirt.random.bits there")


BY_NAME: dict[str, Rule] = {
    "permutation": _permutation,
    "bits": _without_parameters(generators.bits, np.uint64, "u"),
    "normal": _without_parameters(generators.normal, float, "f"),
    **{
        rule.__name__[1:]: rule for rule in (_key, _split, _fold_in, _uniform, _bernoulli, _randint)
    },
}
"""`minirt.random` lies above the compiler, so its functions get these when a kernel meets them."""
