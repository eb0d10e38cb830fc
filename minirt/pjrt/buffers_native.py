"""The native slots of buffers. A `PJRT_Buffer` is one storage, with a shape known in advance."""

from minirt.core.dtypes import MAX_RANK
from minirt.devices.memory.storage_native import (
    FAILING,
    OVER,
    Event,
    ResultLayout,
    Storage,
    new_event,
    release_event,
    release_storages,
    reserve_data,
    set_shape,
    storages_of,
)
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, fetch_add_relaxed, stack, zero_bytes
from minirt.native.language.structs import WORD, Atomic, Struct, Words
from minirt.native.strided_native import Convert, StridedArray, pack, product
from minirt.native.threads import libc
from minirt.native.threads.wait_native import advance, wait_plainly
from minirt.pjrt import abi, element_types
from minirt.pjrt.events_native import BRIEF_WAIT_NS, await_event, share_event
from minirt.pjrt.state_native import PJRT, Error, Refusal, field_slot, native_slot, refuse, state


class Memory(Struct):
    """`PJRT_Memory`. A device's lie side by side, in the order of their kind ids."""

    vtable: int
    """Callers read this word, and accept null."""
    device: int
    device_state: int
    kind: int
    kind_size: int


class Device(Struct):
    """`PJRT_Device`, and its `PJRT_DeviceDescription`."""

    memories: Memory
    """Null for a device in another process."""


class Buffer(Struct):
    """Its dimensions follow it."""

    storage: Storage
    """Null once the buffer is deleted."""
    exported: Storage
    """Holds a reference of its own while there are `external_references`."""
    external_references: int
    is_destroyed: int
    follows_callback: int
    """Whether its launch did. `streams.py` says what that means."""
    memory: Memory
    element_type: int
    nbytes: int
    ndim: int


@native
def dims_of(buffer: Buffer) -> Words:
    return Words(buffer.address + Buffer.SIZE)


@PJRT.function
def new_buffer(memory: Memory, element_type: int, dims: Words, ndim: int) -> Buffer:
    """A buffer with no storage yet, or null."""
    buffer = Buffer(libc.malloc(Buffer.SIZE + WORD * ndim))
    if buffer.address:
        buffer.storage = buffer.exported = Storage(0)
        buffer.external_references = buffer.is_destroyed = buffer.follows_callback = 0
        buffer.memory, buffer.element_type, buffer.ndim = memory, element_type, ndim
        buffer.nbytes = state().item_sizes[element_type] * product(dims, 0, ndim)
        copy_bytes(dims_of(buffer).address, dims.address, WORD * ndim)
    return buffer


@PJRT.function
def retain_storage_of(buffer: Buffer) -> Storage:
    """A reference that a deletion on another thread leaves alone, or null."""
    libc.pthread_mutex_lock(state().mutex)
    storage = buffer.storage
    if storage.address:
        fetch_add_relaxed(storage.references, 1)
    libc.pthread_mutex_unlock(state().mutex)
    return storage


@PJRT.function
def release_storage(storage: Storage) -> None:
    if storage.address:
        table = Words(stack(WORD))
        table[0] = storage.address
        release_storages(table, 1, Atomic(state().host_queue))


@PJRT.function
def replace_storage(buffer: Buffer, storage: Storage) -> None:
    """The buffer takes over the caller's reference to `storage`. Null deletes the buffer."""
    libc.pthread_mutex_lock(state().mutex)
    old = buffer.storage
    buffer.storage = storage
    libc.pthread_mutex_unlock(state().mutex)
    release_storage(old)


@PJRT.function
def share_storage(buffer: Buffer, storage: Storage) -> None:
    fetch_add_relaxed(storage.references, 1)
    replace_storage(buffer, storage)


@native
def _upload(buffer: Buffer, args: abi.FromHostArgs) -> bool:
    words, layout = Words(stack(3 * WORD)), ResultLayout(stack(ResultLayout.SIZE))
    words[0], words[1] = buffer.ndim, state().item_sizes[buffer.element_type]
    words[2] = buffer.memory.device_state
    zero_bytes(layout.address, ResultLayout.SIZE)
    layout.count = layout.size = 1
    layout.ndims, layout.itemsizes = words, Words(words.address + WORD)
    layout.memory_stats = Words(words.address + 2 * WORD)
    event = new_event(layout, 1)
    if event.address == 0:
        return False
    storage = Storage(storages_of(event, 1, 0)[0])
    advance(event.state, OVER)
    release_event(event, 1, Atomic(state().host_queue))
    if args.data == state().placeholder:
        buffer.storage = storage
        return True
    if not reserve_data(storage, set_shape(storage, args.dims)):
        release_storage(storage)
        return False
    source = StridedArray(stack(StridedArray.SIZE))
    copy_bytes(source.address, storage.address, StridedArray.SIZE)
    source.data = args.data
    if args.stride_count:
        source.strides = args.byte_strides
    pack(storage.data, source, storage.itemsize, Convert(0))
    buffer.storage = storage
    return True


@native_slot("Client_BufferFromHostBuffer")
def _from_host(args: abi.FromHostArgs) -> Error:
    """The data is copied at once, which satisfies each of the four host buffer semantics."""
    memory, element_type = Memory(args.memory), args.element_type
    if memory.address == 0 and args.device != 0:
        memory = Device(args.device).memories
    if memory.address == 0:
        return refuse(Refusal.NO_DESTINATION, 0)
    if not 0 <= element_type < element_types.COUNT or state().item_sizes[element_type] == 0:
        return refuse(Refusal.ELEMENT_TYPE, element_type)
    if args.ndim > MAX_RANK:
        return refuse(Refusal.RANK, args.ndim)
    buffer = new_buffer(memory, element_type, args.dims, args.ndim)
    if buffer.address == 0:
        return refuse(Refusal.NO_MEMORY, Buffer.SIZE)
    if not _upload(buffer, args):
        nbytes = buffer.nbytes
        libc.free(buffer.address)
        return refuse(Refusal.NO_MEMORY, nbytes)
    args.buffer, args.done_with_host_buffer = buffer.address, share_event(state().ready)
    return Error(0)


@native_slot("Buffer_Delete")
def _delete(args: abi.HandleArgs) -> Error:
    replace_storage(Buffer(args.handle), Storage(0))
    return Error(0)


@native_slot("Buffer_Destroy")
def _destroy(args: abi.HandleArgs) -> Error:
    buffer = Buffer(args.handle)
    if buffer.address:
        libc.pthread_mutex_lock(state().mutex)
        storage, is_last = buffer.storage, buffer.external_references == 0
        buffer.storage, buffer.is_destroyed = Storage(0), 1
        libc.pthread_mutex_unlock(state().mutex)
        release_storage(storage)
        if is_last:
            libc.free(buffer.address)
    return Error(0)


@native_slot("Buffer_IncreaseExternalReferenceCount")
def _add_external_reference(args: abi.HandleArgs) -> Error:
    buffer = Buffer(args.handle)
    libc.pthread_mutex_lock(state().mutex)
    storage = buffer.storage
    if storage.address:
        if buffer.external_references == 0:
            fetch_add_relaxed(storage.references, 1)
            buffer.exported = storage
        buffer.external_references += 1
    libc.pthread_mutex_unlock(state().mutex)
    return Error(0) if storage.address else refuse(Refusal.DELETED_BUFFER, 0)


@native_slot("Buffer_DecreaseExternalReferenceCount")
def _drop_external_reference(args: abi.HandleArgs) -> Error:
    buffer = Buffer(args.handle)
    libc.pthread_mutex_lock(state().mutex)
    count, storage, is_destroyed = buffer.external_references, buffer.exported, buffer.is_destroyed
    buffer.external_references = max(0, count - 1)
    libc.pthread_mutex_unlock(state().mutex)
    if count == 1:
        release_storage(storage)
        if is_destroyed:
            libc.free(buffer.address)
    return Error(0) if count else refuse(Refusal.NOT_REFERENCED, 0)


@native_slot("Buffer_OpaqueDeviceMemoryDataPointer")
def _data_pointer(args: abi.WordQuery) -> Error:
    """This waits, since a launch allocates its results as it runs."""
    storage = retain_storage_of(Buffer(args.handle))
    if storage.address == 0:
        return refuse(Refusal.DELETED_BUFFER, 0)
    error = await_event(storage.event)
    args.answer = 0 if error.address else storage.data
    release_storage(storage)
    return error


@native_slot("Buffer_ReadyEvent")
def _ready_event(args: abi.WordQuery) -> Error:
    storage = retain_storage_of(Buffer(args.handle))
    if storage.address == 0:  # perhaps just now, by another thread. jaxlib aborts on an error here
        args.answer = share_event(state().deleted)
        return Error(0)
    args.answer = share_event(storage.event)
    release_storage(storage)
    # A caller that finds the event pending goes to sleep, which costs more than a short launch.
    wait_plainly(Event(args.answer).state, FAILING, BRIEF_WAIT_NS)
    return Error(0)


@native_slot("Buffer_IsDeleted")
def _is_deleted(args: abi.BoolQuery) -> Error:
    args.answer = int(Buffer(args.handle).storage.address == 0)
    return Error(0)


@native_slot("Buffer_IsOnCpu")
def _is_on_cpu(args: abi.BoolQuery) -> Error:
    args.answer = 1
    return Error(0)


@native_slot("Buffer_Dimensions", "Buffer_UnpaddedDimensions")
def _dimensions(args: abi.ArrayQuery) -> Error:
    args.items, args.count = dims_of(Buffer(args.handle)).address, Buffer(args.handle).ndim
    return Error(0)


@native_slot("Buffer_DynamicDimensionIndices")
def _dynamic_dimensions(args: abi.ArrayQuery) -> Error:
    args.items = args.count = 0
    return Error(0)


@native_slot("Buffer_Device")
def _device(args: abi.WordQuery) -> Error:
    args.answer = Buffer(args.handle).memory.device
    return Error(0)


@native_slot("Device_DefaultMemory")
def _default_memory(args: abi.WordQuery) -> Error:
    """JAX asks for each Python number that it passes to a program."""
    args.answer = Device(args.handle).memories.address
    return Error(0) if args.answer else refuse(Refusal.NO_DESTINATION, 0)


@native_slot("Memory_Kind")
def _memory_kind(args: abi.ArrayQuery) -> Error:
    args.items, args.count = Memory(args.handle).kind, Memory(args.handle).kind_size
    return Error(0)


field_slot("Buffer_ElementType", abi.IntQuery, Buffer.FIELDS["element_type"])
field_slot("Buffer_OnDeviceSizeInBytes", abi.WordQuery, Buffer.FIELDS["nbytes"])
field_slot("Buffer_Memory", abi.WordQuery, Buffer.FIELDS["memory"])
