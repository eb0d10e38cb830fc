"""The slots of layouts. All are row-major, so a layout's handle is just its rank plus one."""

from minirt.core.dtypes import MAX_RANK
from minirt.pjrt import abi
from minirt.pjrt.buffers_native import Buffer
from minirt.pjrt.state_native import Error, Refusal, native_slot, refuse, state

TEXTS = [
    ("{" + ",".join(map(str, reversed(range(ndim)))) + "}").encode() for ndim in range(MAX_RANK + 1)
]


def layout_handle(ndim: int) -> int:
    return ndim + 1


@native_slot("Layouts_Buffer_MemoryLayout")
def _buffer_layout(args: abi.WordQuery) -> Error:
    args.answer = Buffer(args.handle).ndim + 1
    return Error(0)


@native_slot("Layouts_Client_GetDefaultLayout", "Layouts_Topology_GetDefaultLayout")
def _default_layout(args: abi.DefaultLayoutArgs) -> Error:
    args.layout = args.ndim + 1
    return Error(0)


@native_slot("Layouts_MemoryLayout_Serialize")
def _serialize_layout(args: abi.OwnedArrayQuery) -> Error:
    ndim = args.handle - 1
    if ndim > MAX_RANK:
        return refuse(Refusal.RANK, ndim)
    args.items, args.count = state().layout_texts[2 * ndim], state().layout_texts[2 * ndim + 1]
    args.owner, args.deleter = args.items, state().no_deleter
    return Error(0)
