"""Fourier transforms, one axis at a time, through NumPy's pocketfft loops."""

from collections.abc import Sequence

from minirt.compile import ir
from minirt.compile.library.loops import clear, times
from minirt.compile.library.ufuncs import call_loop
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I1, I64
from minirt.core.numpy_internals import FFT_LOOPS


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    (x,), kind = op.operands, op.attrs["kind"]
    *leading, last = range(x.ndim - len(op.attrs["lengths"]), x.ndim)
    complex_kind = "ifft" if kind.startswith("I") else "fft"
    passes = [(last, kind.lower()), *((axis, complex_kind) for axis in leading)]
    for axis, name in reversed(passes) if kind == "IRFFT" else passes:
        result = op.result.type if axis == last else x.type
        (x,) = b.custom_call("fft", [x], [result], {"axis": axis, "loop": name})
    return [x]


def emit(e: Emitter, op: ir.Op) -> None:
    (x,), y, builder = op.operands, op.result, e.builder
    axis, name = op.attrs["config"]["axis"], op.attrs["config"]["loop"]
    lengths = [e.length(z.shape[axis]) for z in (x, y)]
    real = registers.part_dtype(x.dtype)
    kind, factor = registers.register_type(real), e.stack(I64)
    scale = builder.fdiv(kind(1), builder.sitofp(lengths[1], kind)) if name[0] == "i" else kind(1)
    e.store(scale, factor, 0, real)
    outer, inner = e.product(x.shape[:axis]), e.product(x.shape[axis + 1 :])
    planes = [e.product([*z.shape[axis:], z.dtype.itemsize]) for z in (x, y)]
    # The loop vectorises across its own outer dimension, so that gets the contiguous one.
    is_last = axis == x.ndim - 1
    steps = planes if is_last else [x.dtype.itemsize, y.dtype.itemsize]
    strides = [steps[0], 0, steps[1], *(times(e, inner, z.dtype.itemsize) for z in (x, y))]

    def transform(loop: str) -> None:
        with e.loop(1 if is_last else outer) as i:
            source, target = (
                e.offset(e.pointer(z), times(e, i, plane))
                for z, plane in zip((x, y), planes, strict=True)
            )
            dtypes, counts = [x.dtype, real, y.dtype], [outer if is_last else inner, *lengths]
            ufunc = f"{FFT_LOOPS}.{loop}"
            call_loop(e, ufunc, dtypes, [source, factor, target], counts, strides)

    is_empty = builder.or_(*(builder.icmp_signed("==", e.size(z), I64(0)) for z in (x, y)))
    with builder.if_else(is_empty) as (empty, otherwise):
        with empty:
            clear(e, y)
        with otherwise:
            if name != "rfft":
                transform(name)
            else:
                with builder.if_else(builder.trunc(lengths[0], I1)) as (odd, even):
                    with odd:
                        transform("rfft_n_odd")
                    with even:
                        transform("rfft_n_even")
