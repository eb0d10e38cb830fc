"""The Python slots of the client, its topology, its devices and their memories."""

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

from minirt.client import Client
from minirt.devices.device import MEMORY_KINDS, Device, Memory
from minirt.errors import InvalidArgumentError
from minirt.pjrt import abi, buffers_native
from minirt.pjrt.slots import Getters, Handle, packed, slot
from minirt.pjrt.streams import Streams


class MemoryHandle(Handle):
    """Also its `PJRT_MemoryDescription`."""

    def __init__(self, memory: Memory, owner: "DeviceHandle", record: buffers_native.Memory):
        super().__init__()
        self.memory, self.owner, self.address = memory, owner, record.address
        record.device = owner.address
        record.device_state = memory.device.client.scheduler.devices[memory.device.id].address
        record.kind, record.kind_size = self.keep(memory.kind.encode()), len(memory.kind)
        self.publish()


class DeviceHandle(Handle):
    def __init__(self, device: Device, streams: Streams) -> None:
        super().__init__(buffers_native.Device.SIZE)
        self.device, self.streams = device, streams
        records = buffers_native.Memory(
            self.arena.allocate(buffers_native.Memory.SIZE * len(MEMORY_KINDS))
        )
        self.memories = [
            MemoryHandle(memory, self, records[memory.kind_id])
            for memory in device.addressable_memories()
        ]
        if device.is_addressable:
            buffers_native.Device(self.address).memories = records
        self.publish()

    def addressable_memories(self) -> list[int]:
        return [memory.address for memory in self.memories if self.device.is_addressable]


class ClientHandle(Handle):
    """Also its `PJRT_TopologyDescription`. `compiler` is an `executables.Compiler`."""

    def __init__(self, client: Client, compiler: Callable[..., Any]) -> None:
        super().__init__()
        self.client, self.compiler, self.streams = client, compiler, Streams(client)
        self.devices = {
            device.id: DeviceHandle(device, self.streams) for device in client.devices()
        }
        self.local_devices = [self.devices[device.id] for device in client.local_devices()]
        self.publish()


def memory_handle(memory: int, device: int = 0) -> MemoryHandle:
    """`memory`, or if that is null the default memory of `device`."""
    found = MemoryHandle.at(memory) if memory else DeviceHandle.at(device).memories[0]
    found.memory.device.client.scheduler.check_local(found.memory.device.id)
    return found


@functools.cache  # JAX asks at each compilation
def _fingerprint(handle: ClientHandle) -> int:
    digest = hashlib.sha256(handle.client.topology.serialize()).digest()
    return int.from_bytes(digest[:8], signed=True)


_client = Getters(ClientHandle)
_client.array("Client_PlatformName TopologyDescription_PlatformName", lambda h: h.client.platform)
_client.array(
    "Client_PlatformVersion TopologyDescription_PlatformVersion",
    lambda h: h.client.platform_version,
)
_client.array(
    "Client_Devices TopologyDescription_GetDeviceDescriptions",
    lambda h: [device.address for device in h.devices.values()],
)
_client.array("Client_AddressableDevices", lambda h: [device.address for device in h.local_devices])
_client.array(
    "Client_AddressableMemories",
    lambda h: [memory for device in h.local_devices for memory in device.addressable_memories()],
)
_client.number("Client_ProcessIndex", abi.IntQuery, lambda h: h.client.process_index)
_client.number("Client_TopologyDescription", abi.WordQuery, lambda h: h.address)
_client.number("TopologyDescription_Fingerprint", abi.WordQuery, _fingerprint)
_client.array(
    "TopologyDescription_Serialize", lambda h: h.client.topology.serialize(), abi.OwnedArrayQuery
)
_client.attributes("TopologyDescription_Attributes", abi.ArrayQuery, lambda h: {})

_device = Getters(DeviceHandle)
_device.number("Device_GetDescription", abi.WordQuery, lambda h: h.address)
_device.number("Device_IsAddressable", abi.BoolQuery, lambda h: h.device.is_addressable)
_device.number("Device_LocalHardwareId", abi.IntQuery, lambda h: h.device.local_hardware_id)
_device.array("Device_AddressableMemories", DeviceHandle.addressable_memories)
_device.number("DeviceDescription_Id", abi.IntQuery, lambda h: h.device.id)
_device.number("DeviceDescription_ProcessIndex", abi.IntQuery, lambda h: h.device.process_index)
_device.array("DeviceDescription_Kind", lambda h: h.device.device_kind)
_device.array("DeviceDescription_DebugString", lambda h: str(h.device))
_device.array("DeviceDescription_ToString", lambda h: repr(h.device))
# Not `local_hardware_id`, the only attribute there is: JAX's devices have that name already.
_device.attributes("DeviceDescription_Attributes", abi.CountFirstQuery, lambda h: {})
_device.attributes("Device_GetAttributes", abi.OwnedArrayQuery, lambda h: {})

_memory = Getters(MemoryHandle)
_memory.number("Memory_Id", abi.IntQuery, lambda h: h.memory.id)
_memory.number("Memory_Kind_Id", abi.IntQuery, lambda h: h.memory.kind_id)
_memory.array("Memory_DebugString Memory_ToString", lambda h: repr(h.memory))
_memory.array("Memory_AddressableByDevices", lambda h: [h.owner.address])


@slot("Client_LookupDevice")
def _lookup_device(args: abi.LookupArgs) -> None:
    handle = ClientHandle.at(args.handle)
    args.device = handle.devices[handle.client.lookup_device(args.id).id].address


@slot("Client_LookupAddressableDevice")
def _lookup_local_device(args: abi.LookupArgs) -> None:
    devices = ClientHandle.at(args.handle).local_devices
    if not 0 <= args.id < len(devices):
        raise InvalidArgumentError(f"This process has {len(devices)} devices, and no {args.id}.")
    args.device = devices[args.id].address


@slot("Client_DefaultDeviceAssignment")
def _default_assignment(args: abi.DefaultAssignmentArgs) -> None:
    counts = args.replica_count, args.partition_count
    assignment = ClientHandle.at(args.handle).client.default_device_assignment(*counts)
    if args.capacity < math.prod(counts):
        raise InvalidArgumentError(f"{args.capacity} ids are too few for {assignment}.")
    ids = packed((device_id for row in assignment for device_id in row), ctypes.c_int32)
    ctypes.memmove(args.device_ids, ids, len(ids))


@slot("Device_MemoryStats")
def _memory_stats(args: abi.MemoryStatsArgs) -> None:
    stats = DeviceHandle.at(args.handle).device.memory_stats()
    optional, room = abi.OptionalInt(args.address + args.SIZE), args.struct_size - args.SIZE
    ctypes.memset(optional.address, 0, room)
    args.bytes_in_use = stats["bytes_in_use"]
    for name, index in abi.OPTIONAL_MEMORY_STATS.items():
        if name in stats and index * optional.SIZE + abi.least_size(abi.OptionalInt) <= room:
            optional[index].value, optional[index].is_set = stats[name], True


@slot("DeviceDescription_MemoryDescriptions")
def _memory_descriptions(args: abi.MemoryDescriptionsArgs) -> None:
    handle = DeviceHandle.at(args.handle)
    args.items = handle.keep_words(memory.address for memory in handle.memories)
    args.count, args.default_index = len(handle.memories), 0


@slot("MemoryDescription_Kind")
def _memory_description_kind(args: abi.MemoryKindArgs) -> None:
    record = buffers_native.Memory(args.handle)
    args.kind_id = MemoryHandle.at(args.handle).memory.kind_id
    args.items, args.count = record.kind, record.kind_size
