"""A scatter's places and updates, which are computed in vectors and applied one at a time.

They wait in blocks: a load that directly follows the vector's store would take twice as long.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I32, I64, Register
from minirt.compile.llvm.vectors import compress

_BLOCK = 256
_LONG_RUN = 8
"""Equal places in a row that repay a mispredicted branch at their end."""


class Update(NamedTuple):
    """At a place, `targets` get `combine(old, updates)` of the elements of `sources`."""

    sources: Sequence[ir.Value]
    targets: Sequence[ir.Value]
    combine: Callable[[list[Register], list[Register]], Sequence[Register]]


class UpdateQueue:
    def __init__(
        self, e: Emitter, update: Update, place: llvm.Type, dtypes: Sequence[ir.DType], width: int
    ) -> None:
        self._e, self._update, self._dtypes = e, update, dtypes
        self._kinds = [place, *(x.type for d in dtypes for x in registers.parts(registers.zero(d)))]
        self._columns = [e.stack(_held(kind), _BLOCK + 2 * width) for kind in self._kinds]
        self._count = Variable(e, I64(0))
        with e.closure("updates", I64) as self._apply:
            self._write_loops(*self._apply.parameters)

    def add(self, places: llvm.Value, updates: Sequence[Register], chosen: llvm.Value) -> None:
        """Append the `chosen` lanes."""
        e, builder, width = self._e, self._e.builder, registers.width_of(places)
        vectors = [places, *(part for x in updates for part in registers.parts(x))]
        vectors = [
            x if _held(kind) is kind else builder.zext(x, registers.shaped_like(I32, x))
            for x, kind in zip(vectors, self._kinds, strict=True)
        ]
        is_wide = any(kind in (I64, registers.DOUBLE) for kind in self._kinds)
        # Where vectors cannot be compressed, a lane that is left out is overwritten.
        can_compress = target().can_compress and width >= 4
        lanes = min(width, target().lanes(8 if is_wide else 4)) if can_compress else 1
        count = self._count.get()
        for start in range(0, width, lanes):
            own = range(start, start + lanes)
            mask = chosen if lanes == width else registers.shuffle(builder, chosen, own)
            for x, column in zip(vectors, self._columns, strict=True):
                x = x if lanes == width else registers.shuffle(builder, x, own)
                address = builder.gep(column, [count], source_etype=registers.element_of(x.type))
                builder.store(compress(e, x, mask), address, align=4)
            count = e.add(count, registers.count_lanes(builder, mask))
        self._count.set(count)
        with builder.if_then(builder.icmp_signed(">=", count, I64(_BLOCK))):
            self.flush()

    def flush(self) -> None:
        self._e.builder.call(self._apply.function, [self._apply.captures, self._count.get()])
        self._count.set(I64(0))

    def _item(self, column: int, k: llvm.Value) -> llvm.Value:
        builder, kind = self._e.builder, self._kinds[column]
        address = builder.gep(self._columns[column], [k], source_etype=_held(kind))
        x = builder.load(address, typ=_held(kind))
        return x if _held(kind) is kind else builder.trunc(x, kind)

    def _place(self, k: llvm.Value) -> llvm.Value:
        return self._e.builder.zext(self._item(0, k), I64)

    def _combined(self, old: list[Register], k: llvm.Value) -> Sequence[Register]:
        items = (self._item(column, k) for column in range(1, len(self._kinds)))
        updates = [
            registers.each_part(lambda _: next(items), registers.zero(d)) for d in self._dtypes
        ]
        return self._update.combine(old, updates)

    def _load(self, place: llvm.Value) -> list[Register]:
        return [self._e.load(self._e.pointers[x], place, x.dtype) for x in self._update.sources]

    def _store(self, totals: Sequence[Register], place: llvm.Value) -> None:
        for x, total in zip(self._update.targets, totals, strict=True):
            self._e.store(total, self._e.pointers[x], place, x.dtype)

    def _write_loops(self, count: llvm.Value) -> None:
        e, builder = self._e, self._e.builder
        if self._update.sources is self._update.targets:
            with builder.if_then(builder.icmp_signed(">=", count, I64(_BLOCK))):
                samples = [I64(k) for k in range(0, _BLOCK - _LONG_RUN, _BLOCK // 3)]
                ends = [(self._place(k), self._place(e.add(k, _LONG_RUN - 1))) for k in samples]
                equal = [builder.icmp_signed("==", *pair) for pair in ends]
                with builder.if_then(builder.and_(builder.and_(*equal[:2]), equal[2])):
                    self._apply_runs(count)
                    builder.ret(I64(0))
        with e.loop(count) as k:
            place = self._place(k)
            self._store(self._combined(self._load(place), k), place)

    def _apply_runs(self, count: llvm.Value) -> None:
        """As with sorted indices: a total stays in its register until the place changes."""
        e, builder, last = self._e, self._e.builder, Variable(self._e, self._place(I64(0)))
        totals = [Variable(e, x) for x in self._load(last.get())]

        def keep(values: Sequence[Register]) -> None:
            for total, x in zip(totals, values, strict=True):
                total.set(x)

        with e.loop(count) as k:
            place = self._place(k)
            with builder.if_then(builder.icmp_signed("!=", place, last.get()), likely=False):
                self._store([total.get() for total in totals], last.get())
                last.set(place)
                keep(self._load(place))
            keep(self._combined([total.get() for total in totals], k))
        self._store([total.get() for total in totals], last.get())


def _held(kind: llvm.Type) -> llvm.Type:
    """Not every CPU with an instruction to compress vectors has it for narrow lanes."""
    return I32 if isinstance(kind, llvm.IntType) and kind.width < 32 else kind
