"""Wide tuples, dicts and lists, which compiled code keeps in a block of memory.

numba holds a tuple in registers, and copies or counts references to all its items at each step.
LLVM's time then grows with the square of the width. A boxed tuple is one pointer.

A box is a numba MemInfo. Its data is the number of its owners, those owners, and then the items,
each on a word boundary. Its destructor releases the owners. Items never change.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager, models
from numba.core.errors import LoweringError
from numba.core.extending import register_model

from minirt.compile.kernels.weak_types import strong
from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import WORD

_MOST_WORDS_UNBOXED = 168  # 24 vectors
_POINTER = cgutils.voidptr_t
_MEMINFO_WORDS = 6
_MEMINFO_DESTRUCTOR, _MEMINFO_DATA = 1, 3
"""Words of a MemInfo. The first is its reference count."""
_BOX_TAG = "box"


class Size(NamedTuple):
    words: int
    owners: int
    """The references that it holds, to arrays' memory and to boxes."""


class Boxed:
    """Mixed into numba's tuple types, so that they are typed alike and differ only in layout."""

    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return _boxed(types.BaseTuple.from_types(items))

    def make(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        values: Iterable[ir.Value],
        on_stack: bool,
    ) -> ir.Value:
        """Each value is stored before the next is computed."""
        box = _Box.new(context, builder, self, on_stack)
        for index, value in enumerate(values):
            box.write(context, index, self.types[index], value)  # type: ignore[attr-defined]
        return box.meminfo

    def __unliteral__(self) -> types.BaseTuple:
        return self._without_literals

    @functools.cached_property
    def _without_literals(self) -> types.BaseTuple:
        """numba asks for it at each read of an item."""
        return self.with_items([types.unliteral(item) for item in self.types])  # type: ignore[attr-defined]

    @functools.cached_property
    def starts(self) -> list[Size]:
        """The size of what precedes each item, and last that of all."""
        found = [Size(0, 0)]
        for size in filter(None, map(size_of, self.types)):  # type: ignore[attr-defined]
            found.append(Size(found[-1].words + size.words, found[-1].owners + size.owners))
        return found


class BoxedUniTuple(Boxed, types.UniTuple):
    pass


class BoxedTuple(Boxed, types.Tuple):
    def __new__(cls, items: Sequence[types.Type]) -> "BoxedTuple":
        return object.__new__(cls)  # numba's makes an instance of its own class


class BoxedNamedUniTuple(Boxed, types.NamedUniTuple):
    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return BoxedNamedUniTuple(items[0], len(items), self.instance_class)


class BoxedNamedTuple(Boxed, types.NamedTuple):
    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return BoxedNamedTuple(items, self.instance_class)


def size_of(kind: types.Type) -> Size | None:
    """An upper bound. None for a value that no box can hold."""
    if isinstance(kind, Boxed):
        return Size(1, 1)
    if isinstance(kind, types.Array):
        return Size(5 + 2 * kind.ndim, 1)
    if isinstance(kind, types.BaseTuple):
        sizes = list(filter(None, map(size_of, kind)))
        total = Size(sum(each.words for each in sizes), sum(each.owners for each in sizes))
        return total if len(sizes) == len(kind) else None
    if isinstance(kind, types.Complex):
        return Size(2, 0)
    is_word = isinstance(kind, types.Number | types.Boolean | types.StringLiteral | types.NoneType)
    return Size(1, 0) if is_word else None


def _boxed(kind: types.BaseTuple) -> types.BaseTuple:
    if isinstance(kind, types.NamedUniTuple):
        return BoxedNamedUniTuple(kind.dtype, len(kind), kind.instance_class)
    if isinstance(kind, types.NamedTuple):
        return BoxedNamedTuple(kind.types, kind.instance_class)
    if isinstance(kind, types.UniTuple):
        return BoxedUniTuple(kind.dtype, len(kind))
    return BoxedTuple(kind.types)


class Boxing:
    """A `value_types.Representation`, which boxes the wide tuples."""

    is_used = False

    def __call__(self, kind: types.BaseTuple) -> types.BaseTuple:
        if (size := size_of(kind)) is None or size.words <= _MOST_WORDS_UNBOXED:
            return kind
        self.is_used = True
        return _boxed(kind)


class _BoxPointer(type(_POINTER)):  # type: ignore[misc]
    """Has as much of a struct type as numba's code for tuples looks at."""

    def __init__(self, kind: Boxed, elements: Sequence[ir.Type]) -> None:
        super().__init__(_POINTER.pointee)
        self.elements, self.starts = elements, kind.starts


@register_model(BoxedTuple)
@register_model(BoxedUniTuple)
@register_model(BoxedNamedTuple)
@register_model(BoxedNamedUniTuple)
class _BoxModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: types.BaseTuple) -> None:
        elements = [manager[item].get_value_type() for item in kind]
        super().__init__(manager, kind, _BoxPointer(kind, elements))

    def has_nrt_meminfo(self) -> bool:
        return True

    def get_nrt_meminfo(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value


def _alias_tag(module: ir.Module, name: str) -> ir.MDValue:
    """LLVM takes accesses with different tags for accesses to different memory."""
    kind = module.add_metadata([name, module.add_metadata(["minirt"]), I64(0)])
    return module.add_metadata([kind, kind, I64(0)])


def separate_from_other_memory(module: ir.Module) -> None:
    """Tells LLVM that no other store changes a box, so that `p["w"][i] = x` can be vectorised."""
    if not vars(module).get("has_boxes"):
        return
    tag = _alias_tag(module, "other")
    for block in (block for function in module.functions for block in function.blocks):
        for instruction in block.instructions:
            if isinstance(instruction, ir.StoreInstr):
                instruction.metadata.setdefault("tbaa", tag)


def _word(builder: ir.IRBuilder, start: ir.Value, index: int, kind: ir.Type = _POINTER) -> ir.Value:
    return builder.bitcast(builder.gep(start, [I64(WORD * index)], True), kind.as_pointer())


class _Box:
    def __init__(self, builder: ir.IRBuilder, meminfo: ir.Value) -> None:
        self._builder, self.meminfo, self._starts = builder, meminfo, meminfo.type.starts
        builder.module.has_boxes = True
        self._data = self._tagged(builder.load(_word(builder, meminfo, _MEMINFO_DATA)))

    @classmethod
    def new(
        cls, context: BaseContext, builder: ir.IRBuilder, kind: Boxed, on_stack: bool = False
    ) -> "_Box":
        size = kind.starts[-1]
        words = 1 + size.owners + size.words
        if on_stack:  # its count never falls to zero
            meminfo = builder.bitcast(builder.alloca(I64, _MEMINFO_WORDS + words), _POINTER)
            data = builder.bitcast(_word(builder, meminfo, _MEMINFO_WORDS), _POINTER)
            builder.store(I64(2), _word(builder, meminfo, 0, I64))
            store = builder.store(data, _word(builder, meminfo, _MEMINFO_DATA))
            store.set_metadata("tbaa", _alias_tag(builder.module, _BOX_TAG))
        else:
            # As an array's memory, which the launch frees even if an exception passes.
            meminfo = context.nrt.meminfo_alloc_aligned(builder, I64(WORD * words), WORD)
            release = builder.bitcast(_function(context, builder.module, _release), _POINTER)
            builder.store(release, _word(builder, meminfo, _MEMINFO_DESTRUCTOR))
        meminfo = builder.gep(meminfo, [I64(0)])
        meminfo.type = context.get_value_type(kind)
        box = cls(builder, meminfo)
        box._tagged(builder.store(I64(size.owners), _word(builder, box._data, 0, I64)))
        return box

    def _tagged(self, access: ir.Instruction) -> ir.Instruction:
        access.set_metadata("tbaa", _alias_tag(self._builder.module, _BOX_TAG))
        return access

    def owners(self, index: int, number: int = 0) -> ir.Value:
        return _word(self._builder, self._data, 1 + self._starts[index].owners + number)

    def item(self, index: int) -> ir.Value:
        word = 1 + self._starts[-1].owners + self._starts[index].words
        return _word(self._builder, self._data, word, self.meminfo.type.elements[index])

    def read(self, index: int) -> ir.Value:
        return self._tagged(self._builder.load(self.item(index), align=WORD))

    def write(self, context: BaseContext, index: int, kind: types.Type, value: ir.Value) -> None:
        builder = self._builder
        self._tagged(builder.store(value, self.item(index), align=WORD))
        for number, (_, owner) in enumerate(context.nrt.get_meminfos(builder, kind, value)):
            self._tagged(builder.store(owner, self.owners(index, number)))

    def take(self, context: BaseContext, old: "_Box", start: int, stop: int) -> None:
        """Fill in these items from a box that is not read again."""
        if start < stop:
            builder, first, last = self._builder, self._starts[start], self._starts[stop]
            words = I64(last.words - first.words)
            cgutils.raw_memcpy(builder, self.item(start), old.item(start), words, WORD)
            operands = self.owners(start), old.owners(start), I64(last.owners - first.owners)
            builder.call(_function(context, builder.module, _take), [old.meminfo, *operands])


def _count(context: BaseContext, builder: ir.IRBuilder, owner: ir.Value, *, up: bool) -> None:
    change = context.nrt.incref if up else context.nrt.decref
    change(builder, types.MemInfoPointer(types.voidptr), owner)


def _release(context: BaseContext, builder: ir.IRBuilder) -> None:
    data = builder.function.args[0]
    owners = _word(builder, data, 1)
    with cgutils.for_range(builder, builder.load(_word(builder, data, 0, I64))) as loop:
        _count(context, builder, builder.load(builder.gep(owners, [loop.index])), up=False)


def _take(context: BaseContext, builder: ir.IRBuilder) -> None:
    """A box that nothing else holds gives up its references, which saves counting them."""
    old, target, source, count = builder.function.args
    is_alone = builder.icmp_unsigned("==", builder.load(_word(builder, old, 0, I64)), I64(1))
    cgutils.raw_memcpy(builder, target, source, count, WORD)
    with builder.if_else(is_alone) as (alone, shared):
        with alone:
            cgutils.memset(builder, source, builder.mul(count, I64(WORD)), 0)
        with shared, cgutils.for_range(builder, count) as loop:
            _count(context, builder, builder.load(builder.gep(source, [loop.index])), up=True)


_Body = Callable[[BaseContext, ir.IRBuilder], None]
_PARAMETERS: dict[_Body, list[ir.Type]] = {
    _release: [_POINTER, I64, _POINTER],
    _take: [_POINTER, _POINTER.as_pointer(), _POINTER.as_pointer(), I64],
}


def _function(context: BaseContext, module: ir.Module, body: _Body) -> ir.Function:
    kind = ir.FunctionType(ir.VoidType(), _PARAMETERS[body])
    function = cgutils.get_or_insert_function(module, kind, f"minirt.box{body.__name__}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        body(context, builder := ir.IRBuilder(function.append_basic_block()))
        builder.ret_void()
    return function


def replace_item(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.BaseTuple,
    old: ir.Value,
    index: int,
    value: ir.Value,
) -> ir.Value:
    """A box like `old`, which is not read again, with one item replaced or appended."""
    source, box = _Box(builder, old), _Box.new(context, builder, kind)
    box.take(context, source, 0, index)
    box.write(context, index, kind[index], value)
    box.take(context, source, index + 1, len(kind))
    return box.meminfo


_extract_value = ir.IRBuilder.extract_value


def extract_value(builder: ir.IRBuilder, value: ir.Value, index: int, name: str = "") -> ir.Value:
    """Stands in for the builder's method, through which all code reads a tuple's items."""
    if isinstance(value.type, _BoxPointer):
        return _Box(builder, value).read(index)
    return _extract_value(builder, value, index, name)


def _has_layout_of(first: types.Type, second: types.Type) -> bool:
    if isinstance(first, types.BaseTuple) and isinstance(second, types.BaseTuple):
        keys = [
            getattr(getattr(k, "instance_class", ()), "node_keys", None) for k in (first, second)
        ]
        return (
            isinstance(first, Boxed) == isinstance(second, Boxed)
            and len(first) == len(second)
            and (None in keys or keys[0] == keys[1])
            and all(map(_has_layout_of, first, second))
        )
    if isinstance(first, types.Array) and isinstance(second, types.Array):
        return (first.dtype, first.ndim) == (second.dtype, second.ndim)
    return strong(first) == strong(second)


_cast = BaseContext.cast


def cast(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    source: types.Type,
    target: types.Type,
) -> ir.Value:
    """Stands in for the context's method. numba counts on a cast to keep its value's owner."""
    pair = source, target
    if not any(isinstance(kind, Boxed) for kind in pair) or not all(
        isinstance(kind, types.BaseTuple) for kind in pair
    ):
        return _cast(context, builder, value, source, target)
    if source is not target and not _has_layout_of(source, target):
        raise LoweringError("A boxed tuple cannot change its layout.")
    return value
