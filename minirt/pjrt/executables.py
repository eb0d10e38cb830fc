"""The Python slots of compilation and executables."""

import ctypes
import dataclasses
import hashlib
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import numpy as np

from minirt.compile.lowering.analysis import Analysis
from minirt.compile.program import Program
from minirt.devices.device import MEMORY_KINDS
from minirt.devices.execution.launch_native import LaunchPlan
from minirt.devices.execution.launcher import Callbacks, Launcher
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import InvalidArgumentError, UnimplementedError
from minirt.native.language.structs import Words
from minirt.pjrt import abi, execute_native
from minirt.pjrt.devices import ClientHandle
from minirt.pjrt.element_types import element_type_of
from minirt.pjrt.layouts_native import layout_handle
from minirt.pjrt.python_calls import Failed
from minirt.pjrt.slots import Getters, Handle, packed, slot


class ArrayType(NamedTuple):
    """A parameter or an output, on one device."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    memory_kind: str = MEMORY_KINDS[0]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What a compiler gives the plugin."""

    name: str
    program: Program
    assignment: DeviceAssignment
    parameters: Sequence[ArrayType]
    outputs: Sequence[ArrayType]
    per_device_module: Callable[[], bytes]
    """Gives one device's program as MLIR bytecode, for people to read."""
    analysis: Callable[[], Analysis]
    donated: Sequence[int] = ()
    parameter_shardings: Sequence[bytes] | None = None
    """Serialized `OpSharding`s, if the program was partitioned."""
    output_shardings: Sequence[bytes] | None = None
    make_callbacks: Callable[[Sequence[object], int], Callbacks] | None = None
    """What answers one launch's `send` and `recv`, given its devices and its user data."""


Compiler = Callable[[bytes, bytes], Compiled]
"""From a StableHLO portable artifact and a serialized `CompileOptionsProto`."""


class ExecutableHandle(Handle):
    def __init__(self, owner: ClientHandle, code: bytes, options: bytes) -> None:
        super().__init__(execute_native.Executable.SIZE)
        self.code, self.options, self.client = code, options, owner.client
        self.compiled: Compiled = owner.compiler(code, options)
        ids = [device_id for row in self.compiled.assignment for device_id in row]
        self.devices = [self.client.lookup_device(device_id) for device_id in ids]
        self.positions = [at for at, device in enumerate(self.devices) if device.is_addressable]
        self.local_devices = [owner.devices[ids[at]].address for at in self.positions]
        self._launchers: dict[int, Launcher] = {}
        self._fill(execute_native.Executable(self.address), owner.streams.main)

    def plan_on(self, stream: int) -> int:
        if stream not in self._launchers:
            assignment, ids = self.compiled.assignment, [device.id for device in self.devices]
            axes = {"replica": assignment.replica_count, "partition": assignment.computation_count}
            spec = self.compiled.program.spec(axes, ids)
            spec = dataclasses.replace(spec, name=self.compiled.name)
            launcher = self.client.scheduler.load(spec, ids, stream)
            LaunchPlan(launcher.plan).copies_arguments = True  # DLPack's consumers may write
            self._launchers.setdefault(stream, launcher)
        return self._launchers[stream].plan

    def _fill(self, record: execute_native.Executable, main_stream: int) -> None:
        compiled, arena = self.compiled, self.arena
        record.references.value = 1
        record.spans_processes = len(self.positions) < len(self.devices)
        record.plan = LaunchPlan(self.plan_on(0 if record.spans_processes else main_stream))
        record.has_callbacks = compiled.make_callbacks is not None
        # As on XLA, a call on one device returns after its callbacks, whose effects scripts expect.
        waits_for_callbacks = record.has_callbacks and len(self.devices) == 1
        record.is_synchronous = (
            waits_for_callbacks or not self.client.scheduler.in_flight.asynchronous
        )
        record.replica_count = compiled.assignment.replica_count
        record.partition_count = compiled.assignment.computation_count
        record.local_count = len(self.positions)
        record.devices = arena.words(self.local_devices)
        record.parameter_count = len(compiled.parameters)
        record.parameter_bytes = arena.words(each.nbytes for each in compiled.parameters)
        donated = set(compiled.donated)
        record.donated = arena.words(index in donated for index in range(record.parameter_count))
        record.output_count = len(compiled.outputs)
        record.outputs = execute_native.Output(
            arena.allocate(execute_native.Output.SIZE * len(compiled.outputs))
        )
        for index, (dtype, shape, memory_kind) in enumerate(compiled.outputs):
            output = record.outputs[index]
            output.element_type, output.ndim = element_type_of(dtype), len(shape)
            output.dims = Words(self.keep_words(shape))
            output.memory_kind = MEMORY_KINDS.index(memory_kind)

    def fingerprint(self) -> str:
        compiled = self.compiled
        facts = compiled.program.identity, compiled.assignment, compiled.output_shardings
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def serialize(self) -> bytes:
        """The source, which any CPU can load. The disk cache spares it a second compilation."""
        return _HEADER.pack(_MAGIC, len(self.code)) + self.code + self.options


_FORMAT = b"mlir"
_HEADER = struct.Struct("<16sq")
_MAGIC = b"minirt.pjrt.1".ljust(16, b"\0")


COMPILING_SLOTS = ("Client_Compile", "Executable_DeserializeAndLoad")
_compilations: set[Future[ExecutableHandle]] = set()
os.register_at_fork(after_in_child=_compilations.clear)


def finish_compilations() -> None:
    """For the exit. After Ctrl-C a compilation goes on, on a thread that Python does not join."""
    wait(_compilations.copy())


def _new_executable(client: int, code: bytes, options: bytes) -> int:
    """The main thread only waits, so that a signal handler never raises inside the compiler."""
    outcome = Future[ExecutableHandle]()

    def compile() -> None:
        _compilations.add(outcome)
        try:
            outcome.set_result(ExecutableHandle(ClientHandle.at(client), code, options))
        except BaseException as error:
            outcome.set_exception(error)
        _compilations.discard(outcome)

    if threading.current_thread() is threading.main_thread():
        threading.Thread(target=compile, name="minirt compiler", daemon=True).start()
    else:
        compile()
    if error := outcome.exception():
        raise Failed(error)
    return outcome.result().publish()


@slot("Client_Compile")
def _compile(args: abi.CompileArgs) -> None:
    program = args.program
    if (found := ctypes.string_at(program.format, program.format_size)) != _FORMAT:
        raise UnimplementedError(f"The program's format is {found!r}. Give StableHLO, as 'mlir'.")
    code = ctypes.string_at(program.code, program.code_size)
    options = ctypes.string_at(args.options, args.options_size)
    args.executable = _new_executable(args.handle, code, options)


@slot("Executable_DeserializeAndLoad")
def _deserialize(args: abi.DeserializeArgs) -> None:
    data = ctypes.string_at(args.items, args.count)
    if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
        raise InvalidArgumentError("The executable was not serialized by minirt. Compile it again.")
    end = _HEADER.size + _HEADER.unpack_from(data)[1]
    options = ctypes.string_at(args.options, args.options_size) if args.options else data[end:]
    args.executable = _new_executable(args.handle, data[_HEADER.size : end], options)


@slot("Executable_OptimizedProgram")
def _optimized_program(args: abi.OptimizedProgramArgs) -> None:
    """The caller asks twice: first for the size, and then with room for the code."""
    handle, program = ExecutableHandle.at(args.handle), args.program
    code = handle.compiled.per_device_module()
    if program.code and program.code_size < len(code):
        raise InvalidArgumentError(f"The program needs {len(code):,} bytes of room.")
    if program.code:
        ctypes.memmove(program.code, code, len(code))
    program.code_size = len(code)
    program.format, program.format_size = handle.keep(_FORMAT), len(_FORMAT)


def _logical_ids(handle: ExecutableHandle) -> list[int]:
    """Each word is two int32s: the replica and the partition."""
    partitions = handle.compiled.assignment.computation_count
    pairs = (struct.pack("ii", *divmod(position, partitions)) for position in handle.positions)
    return [struct.unpack("q", pair)[0] for pair in pairs]


def costs_by_name(analysis: Analysis) -> dict[str, float]:
    """Under XLA's names."""
    return {
        "flops": float(analysis.flops),
        "transcendentals": float(analysis.transcendentals),
        "bytes accessed": float(analysis.bytes_accessed),
    }


def _layouts(types: Sequence[ArrayType]) -> list[int]:
    return [layout_handle(len(each.shape)) for each in types]


def _memory_kinds(types: Sequence[ArrayType]) -> list[bytes]:
    return [each.memory_kind.encode() for each in types]


_get = Getters(ExecutableHandle)
_get.array("Executable_Name", lambda h: h.compiled.name)
_get.array("Executable_Fingerprint LoadedExecutable_Fingerprint", ExecutableHandle.fingerprint)
_get.array("Executable_Serialize", ExecutableHandle.serialize, abi.OwnedArrayQuery)
_get.array("Executable_GetCompileOptions", lambda h: h.options, abi.OwnedArrayQuery)
_get.array("LoadedExecutable_AddressableDevices", lambda h: h.local_devices)
_get.array("LoadedExecutable_AddressableDeviceLogicalIds", _logical_ids)
_get.array(
    "LoadedExecutable_GetDeviceAssignment",
    lambda h: h.compiled.assignment.serialize(),
    abi.OwnedArrayQuery,
)
_get.array(
    "Layouts_Executable_GetParameterLayouts",
    lambda h: _layouts(h.compiled.parameters),
    abi.CountFirstQuery,
)
_get.array(
    "Layouts_Executable_GetOutputLayouts",
    lambda h: _layouts(h.compiled.outputs),
    abi.CountFirstQuery,
)
_get.number(
    "Executable_SizeOfGeneratedCodeInBytes",
    abi.WordQuery,
    lambda h: len(h.compiled.program.machine_code()),
)
_get.attributes(
    "Executable_GetCostAnalysis",
    abi.CountFirstQuery,
    lambda h: costs_by_name(h.compiled.analysis()),
)
_get.texts("Executable_ParameterMemoryKinds", lambda h: _memory_kinds(h.compiled.parameters))
_get.texts("Executable_OutputMemoryKinds", lambda h: _memory_kinds(h.compiled.outputs))
_get.texts("Shardings_Executable_ParameterShardings", lambda h: h.compiled.parameter_shardings)
_get.texts("Shardings_Executable_OutputShardings", lambda h: h.compiled.output_shardings)


@slot("Executable_OutputElementTypes")
def _output_element_types(args: abi.ArrayQuery) -> None:
    handle = ExecutableHandle.at(args.handle)
    types = [element_type_of(output.dtype) for output in handle.compiled.outputs]
    args.items, args.count = handle.keep(packed(types, ctypes.c_int32)), len(types)


@slot("Executable_OutputDimensions")
def _output_dimensions(args: abi.ArraysQuery) -> None:
    handle = ExecutableHandle.at(args.handle)
    shapes = [output.shape for output in handle.compiled.outputs]
    args.items = handle.keep_words(length for shape in shapes for length in shape)
    args.count, args.sizes = len(shapes), handle.keep_words(map(len, shapes))


@slot("Executable_GetCompiledMemoryStats")
def _memory_stats(args: abi.CompiledMemoryStatsArgs) -> None:
    compiled = ExecutableHandle.at(args.handle).compiled
    first = args.address + abi.HandleArgs.SIZE
    ctypes.memset(first, 0, args.struct_size - abi.HandleArgs.SIZE)
    args.code_bytes = len(compiled.program.machine_code())
    args.argument_bytes = sum(each.nbytes for each in compiled.parameters)
    args.output_bytes = sum(each.nbytes for each in compiled.outputs)
    args.alias_bytes = sum(compiled.parameters[index].nbytes for index in compiled.donated)
    args.temporary_bytes = compiled.analysis().temporary_bytes
    held = args.argument_bytes + args.output_bytes - args.alias_bytes
    args.peak_bytes = held + args.temporary_bytes
