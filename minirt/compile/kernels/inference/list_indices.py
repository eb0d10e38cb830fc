"""The indices of arrays that numba lacks.

A list stands for an array, where numba would take it for a tuple of indices. A mask of several
dimensions stands for an array of indices along each, which `passes/masks.py` computes.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.errors import TypingError
from numba.core.extending import lower_cast

from minirt.compile.kernels.value_types import class_of
from minirt.compile.kernels.views import array_at
from minirt.core.tree_nodes import ListNode
from minirt.native.language.intrinsics import I64


def is_wide_mask(kind: types.Type) -> bool:
    return isinstance(kind, types.Array) and kind.dtype == types.boolean and kind.ndim > 1


def index_type(target: types.Type, index: types.Type) -> types.Type:
    if isinstance(target, types.Array) and is_wide_mask(index):
        return types.UniTuple(types.Array(types.int64, 1, "C"), index.ndim)
    if not isinstance(target, types.Array) or not isinstance(index, types.BaseTuple):
        return index
    if any(map(is_wide_mask, index)):
        raise TypingError(
            "A mask of several dimensions must be the whole index. Index with the arrays that "
            "np.nonzero(mask) gives."
        )
    if not issubclass(class_of(index), ListNode):
        items = [index_type(target, item) for item in index]
        return index if items == list(index) else types.Tuple(items)
    if not all(isinstance(item, types.Integer | types.Boolean) for item in index):
        raise TypingError("A list that indexes an array holds integers or bools. Use np.array.")
    is_mask = len(index) and all(isinstance(item, types.Boolean) for item in index)
    return types.Array(types.boolean if is_mask else types.int64, 1, "C")


@lower_cast(types.BaseNamedTuple, types.Array)
def _on_the_stack(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.BaseNamedTuple,
    target: types.Array,
    value: ir.Value,
) -> ir.Value:
    element = context.get_data_type(target.dtype)
    data = cgutils.alloca_once(builder, element, max(1, len(source)))
    for index, kind in enumerate(source):
        item = context.cast(builder, builder.extract_value(value, index), kind, target.dtype)
        context.pack_value(builder, target.dtype, item, builder.gep(data, [I64(index)]))
    strides = [I64(context.get_abi_sizeof(element))]
    return array_at(context, builder, target, data, [I64(len(source))], strides)
