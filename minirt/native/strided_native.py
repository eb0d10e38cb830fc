"""Arrays as native code sees them, and copies between any two layouts."""

from minirt.core.dtypes import MAX_RANK
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    copy_bytes,
    copy_line_nontemporal,
    divide,
    fence_nontemporal,
    saturating_product,
    stack,
    zero_bytes,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Function, Struct, Words

SHAPE_BYTES = WORD * (MAX_RANK + 1)
TOO_LARGE = 1 << 57
"""Stands for every size from here up. No allocator grants it, and a few can be added safely."""
NONTEMPORAL_BYTES = 8 * 2**20
"""A copy this long would leave a core's share of the caches before anything reads it."""


class StridedArray(Struct):
    """An array or, with no dimensions, a scalar. Strides are in bytes."""

    data: int
    ndim: int
    itemsize: int
    shape: Words
    strides: Words
    owner: int
    """The address of the numba MemInfo that keeps `data` alive, or 0."""


class Convert(Function):
    """Copies a row of elements to another dtype."""

    def __call__(
        self, target: int, target_step: int, source: int, source_step: int, count: int
    ) -> None: ...


SAME_DTYPE = Convert(0)


@native
def size_product(a: int, b: int) -> int:
    """The product of two sizes, or TOO_LARGE."""
    return min(saturating_product(a, b), TOO_LARGE)


@native
def size_sum(a: int, b: int) -> int:
    """The sum of two sizes, or TOO_LARGE."""
    return min(min(a, TOO_LARGE) + min(b, TOO_LARGE), TOO_LARGE)


@native
def product(values: Words, start: int, stop: int) -> int:
    """Of some lengths, or TOO_LARGE."""
    result = 1
    while start < stop:
        result = size_product(result, values[start])
        start += 1
    return result


@native
def cut_start(length: int, parts: int, index: int) -> int:
    """Where part `index` starts when `length` is cut as `np.array_split` cuts it.

    This is the one even cut: Python calls its `source`.
    """
    each = length // parts
    return index * each + min(index, length - each * parts)


@native
def nested_cut_start(factors: Words, count: int, length: int, block: int) -> int:
    """Where one of `count` blocks starts if `length` is cut by each factor in turn, and then by
    what is left of `count`. `factors` starts with their number. Block `count` starts at `length`.
    """
    start = 0
    for level in range(factors[0]):
        parts = factors[1 + level]
        count = divide(count, parts)
        part = divide(block, count)
        block -= part * count
        start += cut_start(length, parts, part)
        length = cut_start(length, parts, part + 1) - cut_start(length, parts, part)
    return start + cut_start(length, count, block)


@native
def element_count(view: StridedArray) -> int:
    return product(view.shape, 0, view.ndim)


@native
def byte_count(shape: Words, ndim: int, itemsize: int) -> int:
    """The size of a dense array, or TOO_LARGE."""
    return size_product(product(shape, 0, ndim), itemsize)


@native
def fill_dense_strides(strides: Words, shape: Words, ndim: int, itemsize: int) -> int:
    """Write row-major strides, and return the array's size in bytes, or TOO_LARGE."""
    while ndim > 0:
        ndim -= 1
        strides[ndim] = itemsize
        itemsize = size_product(itemsize, shape[ndim])
    return itemsize


@native
def is_dense(view: StridedArray) -> bool:
    step = view.itemsize
    dim = view.ndim
    while dim > 0:
        dim -= 1
        if view.strides[dim] != step and view.shape[dim] != 1:
            return False
        step = size_product(step, view.shape[dim])
    return True


@native
def _reach(view: StridedArray, direction: int) -> int:
    """The lowest address that the view covers (direction -1), or its last element's (1)."""
    address = view.data
    for dim in range(view.ndim):
        if view.strides[dim] * direction > 0:
            address += view.strides[dim] * (view.shape[dim] - 1)
    return address


@CORE.function
def may_overlap(a: StridedArray, b: StridedArray) -> bool:
    return _reach(a, -1) < _reach(b, 1) + b.itemsize and _reach(b, -1) < _reach(a, 1) + a.itemsize


@CORE.function
def _copy_nontemporal(target: int, source: int, nbytes: int) -> None:
    """Write past the caches, which saves reading the target first: a third of the traffic.

    The C library does so only above a share of the last-level cache, which it overrates where
    that is split among groups of cores or among virtual machines.
    """
    first = min(-target & (CACHE_LINE - 1), nbytes)
    last = first + ((nbytes - first) & -CACHE_LINE)
    copy_bytes(target, source, first)
    for offset in range(first, last, CACHE_LINE):
        copy_line_nontemporal(target + offset, source + offset)
    copy_bytes(target + last, source + last, nbytes - last)
    fence_nontemporal()


@native
def copy_data(target: int, source: int, nbytes: int) -> None:
    """`copy_bytes`, for what may be very long."""
    if nbytes < NONTEMPORAL_BYTES:
        copy_bytes(target, source, nbytes)
    else:
        _copy_nontemporal(target, source, nbytes)


@native
def _copy_each(
    target: int, target_step: int, source: int, source_step: int, count: int, nbytes: int
) -> None:
    while count > 0:
        copy_data(target, source, nbytes)
        target += target_step
        source += source_step
        count -= 1


@native
def _copy_row(
    target: int, target_step: int, source: int, source_step: int, count: int, nbytes: int
) -> None:
    # A constant size turns each copy into one load and one store.
    if nbytes == 8:
        _copy_each(target, target_step, source, source_step, count, 8)
    elif nbytes == 4:
        _copy_each(target, target_step, source, source_step, count, 4)
    else:
        _copy_each(target, target_step, source, source_step, count, nbytes)


@CORE.function
def copy_box(target: int, target_strides: Words, source: StridedArray, convert: Convert) -> None:
    """Copy `source` to an array of the same shape at `target`. The two must not overlap."""
    shape, strides, ndim = source.shape, source.strides, source.ndim
    run = source.itemsize
    while ndim > 0 and convert.address == 0:
        if shape[ndim - 1] != 1 and (strides[ndim - 1] != run or target_strides[ndim - 1] != run):
            break
        ndim -= 1
        run *= shape[ndim]
    count, step, target_step = 1, 0, 0
    if ndim > 0:
        ndim -= 1
        count, step, target_step = shape[ndim], strides[ndim], target_strides[ndim]
    index = Words(stack(SHAPE_BYTES))
    for dim in range(ndim):
        index[dim] = 0
    position = source.data
    rows = product(shape, 0, ndim) if run * count else 0
    while rows > 0:
        if convert.address:
            convert(target, target_step, position, step, count)
        else:
            _copy_row(target, target_step, position, step, count, run)
        rows -= 1
        dim = ndim - 1
        while dim >= 0:
            index[dim] += 1
            position += strides[dim]
            target += target_strides[dim]
            if index[dim] < shape[dim]:
                break
            index[dim] = 0
            position -= strides[dim] * shape[dim]
            target -= target_strides[dim] * shape[dim]
            dim -= 1


@native
def pack(target: int, source: StridedArray, itemsize: int, convert: Convert) -> None:
    """Copy `source` to dense memory whose elements have `itemsize` bytes."""
    if convert.address == 0 and is_dense(source):
        nbytes = element_count(source) * itemsize
        if nbytes == WORD:
            copy_bytes(target, source.data, WORD)
        else:
            copy_bytes(target, source.data, nbytes)
    else:
        strides = Words(stack(SHAPE_BYTES))
        fill_dense_strides(strides, source.shape, source.ndim, itemsize)
        copy_box(target, strides, source, convert)


@native
def view_dense(view: StridedArray, data: int, shape: Words, ndim: int, itemsize: int) -> None:
    """Make `view`, which brings its own room for strides, describe dense memory."""
    view.data = data
    view.ndim = ndim
    view.itemsize = itemsize
    view.shape = shape
    fill_dense_strides(view.strides, shape, ndim, itemsize)


@CORE.function
def unpack(target: StridedArray, source: int) -> None:
    """Fill `target` from dense memory."""
    dense = StridedArray(stack(StridedArray.SIZE))
    dense.strides = Words(stack(SHAPE_BYTES))
    view_dense(dense, source, target.shape, target.ndim, target.itemsize)
    copy_box(target.data, target.strides, dense, SAME_DTYPE)


@CORE.function
def fill_zeros(target: StridedArray) -> None:
    if is_dense(target):
        zero_bytes(target.data, element_count(target) * target.itemsize)
        return
    zeros = StridedArray(stack(StridedArray.SIZE))
    copy_bytes(zeros.address, target.address, StridedArray.SIZE)
    zeros.data = stack(SHAPE_BYTES)  # serves as both the one element and its strides
    zeros.strides = Words(zeros.data)
    zero_bytes(zeros.data, SHAPE_BYTES)
    copy_box(target.data, target.strides, zeros, SAME_DTYPE)
