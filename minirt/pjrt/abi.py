"""The layouts of the C API's structs.

Each slot takes one struct, and many have the same layout under other names, so they share a class
here. A class ends at the last field that minirt uses: a caller's struct may be longer, and one that
is shorter is refused.
"""

from minirt.native.language.structs import I32, U8, Function, Struct, Words, inline


def least_size(kind: type[Struct]) -> int:
    """The `struct_size` of a caller that knows all the fields, which counts no final padding."""
    return max(field.offset + field.nbytes for field in kind.FIELDS.values())


class Extensible(Struct):
    struct_size: int
    extension_start: int


class Version(Extensible):
    major: I32
    minor: I32


class Api(Extensible):
    """The slots follow."""

    version: Version = inline()


class Extension(Struct):
    """Its slots follow."""

    struct_size: int
    type: I32
    next: int


class NamedValue(Extensible):
    name: int
    name_size: int
    type: I32
    value: int
    value_size: int


STRING, INT64, INT64_LIST, FLOAT = range(4)


# A handle, and what is asked about it


class HandleArgs(Extensible):
    handle: int


class WordQuery(HandleArgs):
    answer: int


class IntQuery(HandleArgs):
    answer: I32


class BoolQuery(HandleArgs):
    answer: U8


class ArrayQuery(HandleArgs):
    """An array or a text, which lives as long as the handle."""

    items: int
    count: int


class CountFirstQuery(HandleArgs):
    count: int
    items: int


class OwnedArrayQuery(ArrayQuery):
    """The caller ends with `deleter(owner)`."""

    owner: int
    deleter: int


class ArraysQuery(CountFirstQuery):
    sizes: int


class LookupArgs(HandleArgs):
    id: I32
    device: int


# The plugin, clients and devices


class PluginAttributesArgs(Extensible):
    attributes: int
    count: int


class ClientCreateArgs(Extensible):
    options: NamedValue
    option_count: int
    key_value_callbacks: Words = inline(32)
    client: int


class DefaultAssignmentArgs(HandleArgs):
    replica_count: I32
    partition_count: I32
    capacity: int
    device_ids: int


class MemoryStatsArgs(HandleArgs):
    bytes_in_use: int


class OptionalInt(Struct):
    """The rest of `MemoryStatsArgs` is as many of these as the caller knows."""

    value: int
    is_set: U8


OPTIONAL_MEMORY_STATS = {"peak_bytes_in_use": 0, "bytes_limit": 3}


class MemoryDescriptionsArgs(ArrayQuery):
    default_index: int


class MemoryKindArgs(ArrayQuery):
    kind_id: I32


class DefaultLayoutArgs(HandleArgs):
    element_type: I32
    dims: Words
    ndim: int
    layout: int


# Events and buffers


class ReadyCallback(Function):
    def __call__(self, error: int, argument: int) -> None: ...


class OnReadyArgs(HandleArgs):
    callback: ReadyCallback
    argument: int


class MemoryLayout(Extensible):
    """A union. For `type` 0 the items are `minor_to_major`, and for 1 they are byte strides."""

    member: Extensible = inline()
    items: Words
    count: int
    tile_dims: int
    tile_dim_sizes: int
    tile_count: int
    type: I32


class FromHostArgs(HandleArgs):
    data: int
    element_type: I32
    dims: Words
    ndim: int
    byte_strides: Words
    stride_count: int
    semantics: I32
    device: int
    memory: int
    device_layout: MemoryLayout
    done_with_host_buffer: int
    buffer: int


class ViewArgs(HandleArgs):
    data: int
    dims: Words
    ndim: int
    element_type: I32
    layout: MemoryLayout
    device: int
    on_delete: int
    on_delete_argument: int
    stream: int
    buffer: int
    memory: int


class ToHostArgs(HandleArgs):
    layout: MemoryLayout
    target: int
    target_size: int
    event: int


class RawToHostArgs(HandleArgs):
    target: int
    offset: int
    nbytes: int
    event: int


class CopyArgs(HandleArgs):
    destination: int
    buffer: int


# Executables


class Program(Extensible):
    code: int
    code_size: int
    format: int
    format_size: int


class OptimizedProgramArgs(HandleArgs):
    program: Program


class CompileArgs(HandleArgs):
    program: Program
    options: int
    options_size: int
    executable: int


class DeserializeArgs(ArrayQuery):
    executable: int
    options: int
    options_size: int


class CompiledMemoryStatsArgs(HandleArgs):
    code_bytes: int
    argument_bytes: int
    output_bytes: int
    alias_bytes: int
    temporary_bytes: int
    host_sizes: Words = inline(40)
    """The same five for a GPU's host."""
    peak_bytes: int


class ExecuteContext(Struct):
    user_data: int
    """What the caller added last, or 0. jaxlib adds just one thing."""


class UserDataArgs(HandleArgs):
    type_id: int
    data: int


class ExecuteOptions(Extensible):
    send_callbacks: int
    recv_callbacks: int
    send_count: int
    recv_count: int
    launch_id: I32
    non_donatable: Words
    non_donatable_count: int
    context: ExecuteContext


class ExecuteArgs(HandleArgs):
    options: ExecuteOptions
    argument_lists: Words
    device_count: int
    argument_count: int
    output_lists: Words
    events: Words
    device: int


# The profiler's structs have no extension field, but for its table and errors.


class ProfilerArgs(Struct):
    struct_size: int
    profiler: int


class ProfilerCreateArgs(Struct):
    struct_size: int
    options: int
    options_size: int
    profiler: int


class ProfilerCollectArgs(ProfilerArgs):
    data: int
    nbytes: int
