"""`fft`: one axis at a time, by `fft_native.py`."""

from collections.abc import Sequence

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library import fft_kernels, fft_native, lanes
from minirt.compile.library.loops import call_routine, clear, record
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I1, I64
from minirt.compile.llvm.ufunc_loops import call_info_symbol
from minirt.core.numpy_internals import FFT_LOOPS


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    (x,), kind = op.operands, op.attrs["kind"]
    *leading, last = range(x.ndim - len(op.attrs["lengths"]), x.ndim)
    if "R" not in kind and not leading and x.op and x.op.name == "transpose":
        # A complex transform runs along any axis, so the transposition can wait, and may cancel.
        (stored,), order = x.op.operands, x.op.attrs["permutation"]
        config = {"axis": order[last], "loop": kind.lower()}
        return [b.transpose(b.custom_call("fft", [stored], [stored.type], config)[0], order)]
    complex_kind = "ifft" if kind.startswith("I") else "fft"
    passes = [(last, kind.lower()), *((axis, complex_kind) for axis in leading)]
    for axis, name in reversed(passes) if kind == "IRFFT" else passes:
        result = op.result.type if axis == last else x.type
        (x,) = b.custom_call("fft", [x], [result], {"axis": axis, "loop": name})
    return [x]


def _kernels(real: ir.DType, name: str) -> dict[str, str]:
    width, direction = target().lanes(real.itemsize), "inverse" if name[0] == "i" else "forward"
    found = {
        "tabulate_roots": fft_kernels.tabulate_roots(real),
        "run_pass": fft_kernels.run_pass(real),
        "twist": fft_kernels.twist(real),
    }
    for way in ("in", "out"):
        found[f"rows_{way}"] = lanes.turn(way, real.itemsize, width)
        found[f"columns_{way}"] = fft_kernels.move_columns(real, way)
    if "r" in name:
        found["untangle_lanes"] = fft_kernels.untangle_lanes(real, direction)
        found["untangle_row"] = fft_kernels.untangle_row(real, direction)
    return found


def emit(e: Emitter, op: ir.Op) -> None:
    (x,), y, builder = op.operands, op.result, e.builder
    axis, name = op.attrs["config"]["axis"], op.attrs["config"]["loop"]
    real, is_inverse = registers.part_dtype(x.dtype), name[0] == "i"
    n = e.length((x if name == "rfft" else y).shape[axis])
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
    is_empty = builder.or_(*(builder.icmp_signed("==", e.size(z), I64(0)) for z in (x, y)))
    with builder.if_else(is_empty) as (empty, otherwise):
        with empty:
            clear(e, y)
        with otherwise:
            call_routine(e, fft_native.transform, "An FFT", record(e, fft_native.Transform, fields))
