"""`gather` and `scatter`: one loop nest that yields runs of consecutive elements."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.accumulators import Accumulator
from minirt.compile.library.loops import (
    Index,
    clear,
    lanes_for,
    larger,
    nest,
    offset_of,
    smaller,
    strides_of,
    times,
    vector_loop,
)
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I1, I64


@dataclasses.dataclass
class _Indexing:
    """How the `windows` (a gather's result, or a scatter's updates) lie in the `whole`."""

    e: Emitter
    whole: ir.Value
    indices: ir.Value
    windows: ir.Value
    window_dims: Sequence[int]
    dropped_dims: Sequence[int]
    index_map: Sequence[int]
    vector_dim: int
    batching_dims: Sequence[int]
    indices_batching_dims: Sequence[int]

    def __post_init__(self) -> None:
        absent = {*self.dropped_dims, *self.batching_dims}
        spanned = [axis for axis in range(self.whole.ndim) if axis not in absent]
        self._whole_axes = dict(zip(self.window_dims, spanned, strict=True))
        self._sizes = {axis: self.windows.shape[dim] for dim, axis in self._whole_axes.items()}
        self._batch_dims = [dim for dim in range(self.windows.ndim) if dim not in self.window_dims]

    def _run_rank(self) -> int:
        """How many of the windows' last axes are consecutive in the whole too."""
        count = 0
        for dim in reversed(range(self.windows.ndim)):
            if dim not in self._whole_axes:
                break
            later = range(self._whole_axes[dim] + 1, self.whole.ndim)
            if any(self._sizes.get(axis, 1) != self.whole.shape[axis] for axis in later):
                break
            count += 1
        return count

    def _start(self, position: Sequence[llvm.Value], component: int) -> llvm.Value:
        e, dtype = self.e, self.indices.dtype
        index: list[Index] = list(position)
        if self.vector_dim < self.indices.ndim:
            index.insert(self.vector_dim, component)
        place = offset_of(e, index, strides_of(e, self.indices.shape))
        start = e.load(e.pointer(self.indices), place, dtype)
        if ir.kind(dtype) == "i":
            return e.builder.sext(start, I64)
        start = e.builder.zext(start, I64)
        return e.builder.select(e.builder.icmp_signed("<", start, I64(0)), I64(2**62), start)

    @contextlib.contextmanager
    def runs(self, *, clamps: bool) -> Iterator[tuple[llvm.Value, llvm.Value, Index]]:
        """The body of a loop over runs: their places in the whole and in the windows, and their
        length. A window that does not fit is moved if `clamps`, and else skipped."""
        e, builder, shape = self.e, self.e.builder, self.windows.shape
        indexed, looped = max(self._batch_dims, default=-1) + 1, len(shape) - self._run_rank()
        with nest(e, shape[:indexed]) as outer:
            position = [outer[dim] for dim in self._batch_dims]
            starts: list[Index] = [0] * self.whole.ndim
            for axis, paired in zip(self.batching_dims, self.indices_batching_dims, strict=True):
                starts[axis] = position[paired - (paired > self.vector_dim)]
            fits = I1(1)
            for component, axis in enumerate(self.index_map):
                start = self._start(position, component)
                room = builder.sub(
                    *map(e.length, (self.whole.shape[axis], self._sizes.get(axis, 1)))
                )
                if clamps:
                    start = larger(e, smaller(e, start, room), 0)
                else:
                    fits = builder.and_(fits, builder.icmp_unsigned("<=", start, room))
                starts[axis] = start
            strides = strides_of(e, self.whole.shape)
            corner = offset_of(e, starts, strides)
            with builder.if_then(fits), nest(e, shape[indexed:looped]) as inner:
                index = outer + inner
                dims = [dim for dim in self.window_dims if dim < looped]
                steps = [strides[self._whole_axes[dim]] for dim in dims]
                within = offset_of(e, [index[dim] for dim in dims], steps)
                place = offset_of(e, index, strides_of(e, shape)[:looped])
                yield builder.add(corner, within), place, e.product(shape[looped:])


def emit_gather(e: Emitter, op: ir.Op) -> None:
    (x, indices), y = op.operands, op.result
    names = "offset_dims collapsed_slice_dims start_index_map index_vector_dim "
    names += "operand_batching_dims start_indices_batching_dims"
    indexing = _Indexing(e, x, indices, y, *(op.attrs[name] for name in names.split()))
    with e.builder.if_else(e.builder.icmp_signed("==", e.size(x), I64(0))) as (empty, otherwise):
        with empty:
            clear(e, y)
        with otherwise, indexing.runs(clamps=True) as (source, target, length):
            e.copy(
                e.at(e.pointer(y), target, y.dtype),
                e.at(e.pointer(x), source, x.dtype),
                times(e, length, x.dtype.itemsize),
            )


def emit_scatter(e: Emitter, op: ir.Op) -> None:
    """The results already hold the operands' elements."""
    results, (indices, *updates) = op.results, op.operands[len(op.results) :]
    names = "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
    names += "index_vector_dim input_batching_dims scatter_indices_batching_dims"
    indexing = _Indexing(e, results[0], indices, updates[0], *(op.attrs[n] for n in names.split()))
    accumulator = Accumulator(e, op)

    def places() -> Iterator[tuple[llvm.Value, llvm.Value, int]]:
        """For each vector of updates: where it goes, where it is, and its width."""
        with indexing.runs(clamps=False) as (target, source, length):
            for i, width in vector_loop(e, length, lanes_for(results)):
                yield e.builder.add(target, i), e.builder.add(source, i), width

    with e.builder.if_then(e.builder.icmp_signed("!=", e.size(results[0]), I64(0))):
        if not accumulator.is_wider:
            for here, there, width in places():
                old = accumulator.load(results, here, width)
                new = accumulator.combine(old, accumulator.load(updates, there, width))
                accumulator.store(new, results, here)
            return
        # Only the wide totals that are updated are touched, so a few updates stay cheap.
        totals = [e.scratch(e.product([*results[0].shape, accumulator.dtypes[0].itemsize]))]
        for here, _, width in places():
            accumulator.store_wide(accumulator.load(results, here, width), totals, here)
        for here, there, width in places():
            old = accumulator.load_wide(totals, here, width)
            new = accumulator.combine(old, accumulator.load(updates, there, width))
            accumulator.store_wide(new, totals, here)
        for here, _, width in places():
            accumulator.store(accumulator.load_wide(totals, here, width), results, here)
