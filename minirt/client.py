"""`Client`, which puts devices, buffers and compilation together, and the default client."""

import numbers
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from minirt import host_collectives
from minirt.compile.executables import serialization
from minirt.compile.executables.executable import Executable, signature_of
from minirt.compile.kernels.kernel import Kernel
from minirt.core import config, deferral, tree_util
from minirt.core.caching import InternTable
from minirt.core.cores import usable_cores
from minirt.core.dtypes import check_kernel_dtype, host_array
from minirt.core.tree_util import leaves
from minirt.core.validation import as_int64, as_tuple
from minirt.devices.buffer import Buffer, HostBufferSemantics
from minirt.devices.device import PLATFORM, Device, Memory, memory_of
from minirt.devices.execution.launch_native import MAX_DEVICES, MAX_DEVICES_ALONE
from minirt.devices.kv_store import KeyValueStore
from minirt.devices.layout import Layout, ShapeSpec, check_is_row_major
from minirt.devices.options import validate_options
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.devices.scheduler import Scheduler
from minirt.devices.service.exit_and_fork import DEFAULT_GRACE_SECONDS
from minirt.devices.topology import Topology
from minirt.devices.transfer import transfers
from minirt.devices.transfer.dlpack import import_dlpack
from minirt.devices.transfer_manager import TransferManager
from minirt.errors import ArgumentTypeError, InvalidArgumentError

_LATEST_INTERNED = 512
_OPTION_TYPES = {
    "num_devices": "int64",
    "max_inflight_computations": "int64",
    "asynchronous": "bool",
    "memory_limit": "int64",
    "collective_timeout": "float",
}


class Client:
    """A set of devices. Its threads start on first use, and end with `close()`.

    Each device admits `max_inflight_computations` unfinished launches; the next caller blocks.
    `memory_limit` is in bytes for each device, and `collective_timeout` in seconds.
    """

    def __init__(
        self,
        num_devices: int | None = None,
        *,
        max_inflight_computations: int = 32,
        asynchronous: bool = True,
        memory_limit: int | None = None,
        collective_timeout: float | None = None,
        kv_store: KeyValueStore | None = None,
    ) -> None:
        count = device_count_for(
            num_devices, config.python_cpu_count() or usable_cores(), MAX_DEVICES_ALONE
        )
        if collective_timeout is not None and not (
            isinstance(collective_timeout, numbers.Real) and collective_timeout > 0
        ):
            raise InvalidArgumentError(
                f"collective_timeout is {collective_timeout!r}. Give seconds above 0, or None for "
                "no limit."
            )
        self.scheduler = self._make_scheduler(
            count,
            as_int64(max_inflight_computations, "max_inflight_computations", 1),
            bool(asynchronous),
            None if memory_limit is None else as_int64(memory_limit, "memory_limit", 0),
            collective_timeout,
        )
        self._devices = {id: Device(self, self.scheduler, id) for id in self.scheduler.devices}
        self._kv_store = KeyValueStore() if kv_store is None else kv_store
        # Values that refer to devices are kept here, so that they do not keep the client alive.
        self.interned = InternTable(_LATEST_INTERNED)
        self.dispatch_caches: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        """For each function of global arrays, what it has worked out on this client."""
        weakref.finalize(self, self.scheduler.abandon).atexit = False

    def _make_scheduler(self, count: int, *options: Any) -> Scheduler:
        return Scheduler(range(count), *options)

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], *, kv_store: KeyValueStore | None = None
    ) -> Self:
        """A client from PJRT named values: the constructor's names, each with its exact type."""
        checked: dict[str, Any] = validate_options(options, _OPTION_TYPES)
        return cls(**checked, kv_store=kv_store)

    @property
    def platform(self) -> str:
        """The name by which PjRt knows the backend."""
        return PLATFORM

    @property
    def platform_version(self) -> str:
        """minirt's name and version."""
        from importlib import metadata  # It is slow to import.

        return f"minirt {metadata.version('minirt')}"

    @property
    def process_index(self) -> int:
        """This process's number in its job."""
        return self.scheduler.process_index

    @property
    def topology(self) -> Topology:
        """A description of its devices."""
        descriptions = [device.description for device in self._devices.values()]
        return Topology(self.platform, self.platform_version, descriptions)

    @property
    def kv_store(self) -> KeyValueStore:
        """The key-value store that its processes share."""
        return self._kv_store

    def devices(self) -> list[Device]:
        """All its devices, in all processes of a job."""
        return list(self._devices.values())

    def local_devices(self) -> list[Device]:
        """Its devices in this process."""
        return [device for device in self._devices.values() if device.is_addressable]

    def device_count(self) -> int:
        """How many devices it has, in all processes of a job."""
        return len(self._devices)

    def lookup_device(self, id: int) -> Device:
        """The device with this id."""
        device = self._devices.get(as_int64(id, "A device id"))
        if device is None:
            raise InvalidArgumentError(
                f"There is no device {id}: the client has {len(self._devices)}. Use an id from "
                "client.devices(), or make a client with more."
            )
        return device

    def default_device_assignment(
        self, replica_count: int, computation_count: int = 1
    ) -> DeviceAssignment:
        """The client's first devices, in row-major order."""
        shape = (
            as_int64(replica_count, "replica_count", 1),
            as_int64(computation_count, "computation_count", 1),
        )
        needed = shape[0] * shape[1]
        if needed > len(self._devices):
            raise too_few_devices(
                f"{shape[0]} replicas of {shape[1]} computations", needed, len(self._devices)
            )
        return DeviceAssignment(np.reshape(list(self._devices)[:needed], shape))

    def buffer_from_host(
        self,
        x: Any,
        device_or_memory: Device | Memory,
        *,
        semantics: HostBufferSemantics = HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        on_done: Callable[[], object] | None = None,
        layout: Layout | None = None,
    ) -> Buffer:
        """A buffer with the contents of `x`. `on_done()` runs when minirt has let go of `x`.

        `x` is what NumPy can convert, or a DLPack producer. The zero-copy semantics alias a
        C-contiguous array that starts on a multiple of 64 bytes. Every other case is copied before
        this returns. `layout` is the buffer's, which can only be row-major.
        """
        memory = memory_of(device_or_memory, self)
        if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            x = import_dlpack(x)
        source = host_array(x, "x")
        if layout is not None:
            check_is_row_major(layout, source.shape, source.itemsize)
        if semantics not in list(HostBufferSemantics):
            raise InvalidArgumentError(f"semantics is {semantics!r}. Use a HostBufferSemantics.")
        if on_done is not None and not callable(on_done):
            raise ArgumentTypeError(f"on_done is {on_done!r}. Give a function without arguments.")
        if semantics >= HostBufferSemantics.IMMUTABLE_ZERO_COPY and transfers.can_alias(source):
            is_mutable = (
                semantics == HostBufferSemantics.MUTABLE_ZERO_COPY and source.flags.writeable
            )
            storage = transfers.alias(self.scheduler, memory.device.id, source, is_mutable, on_done)
        else:
            storage = transfers.copy_block(self.scheduler, memory.device.id, source)
            if on_done is not None:
                on_done()
        return Buffer(storage, memory, source.dtype, source.ndim, source.shape)

    def create_transfer_manager(
        self, shape_specs: Sequence[ShapeSpec], device_or_memory: Device | Memory
    ) -> TransferManager:
        """Buffers that can go into launches now, and get their data later."""
        return TransferManager(shape_specs, memory_of(device_or_memory, self))

    def compile(
        self,
        kernel: Callable[..., Any],
        shape_specs: Sequence[Any],
        *,
        device_assignment: DeviceAssignment | None = None,
        donate_argnums: int | Sequence[int] = (),
        **numba_options: Any,
    ) -> Executable:
        """Compile `kernel` for arguments like `shape_specs`, to run on the assignment's devices."""
        self.scheduler.in_flight.check_open()
        given = as_tuple(shape_specs, "shape_specs", of="ShapeSpecs")
        specs = tree_util.normalize(given)
        donated = tree_util.donated_leaves(donate_argnums, specs)
        for spec, path in zip(leaves(specs), tree_util.paths(specs, "shape_specs"), strict=True):
            if not isinstance(spec, ShapeSpec):
                raise ArgumentTypeError(f"{path} is {spec!r}. Use ShapeSpec(shape, dtype).")
            check_kernel_dtype(spec.dtype, path)
        assignment = _as_assignment(device_assignment)
        program = Kernel(kernel, numba_options).program(signature_of(specs, donated))
        return Executable(self, program, specs, donated, assignment)

    def compile_stablehlo(
        self, program: str | bytes, *, device_assignment: DeviceAssignment | None = None
    ) -> Executable:
        """Compile one device's StableHLO module, as text or bytecode. It needs the `jax` extra."""
        from minirt.compile.executables.stablehlo import compile_executable  # imports JAX

        self.scheduler.in_flight.check_open()
        assignment = _as_assignment(device_assignment)
        return compile_executable(self, program, assignment, self.default_device_assignment)

    def deserialize_executable(
        self, data: bytes, *, device_assignment: DeviceAssignment | None = None
    ) -> Executable:
        """Load what `Executable.serialize` returned. That is running its code: trust its source.

        `device_assignment` replaces the one that it was compiled with.
        """
        self.scheduler.in_flight.check_open()
        parts = serialization.loads(data)
        assignment = _as_assignment(device_assignment) or parts.assignment
        return Executable(self, parts.program, parts.specs, parts.donated, assignment)

    def all_reduce(
        self, buffers: Sequence[Buffer], groups: Any = None, op: str = "sum"
    ) -> list[Buffer]:
        """Reduce one buffer for each device. Ids in `groups` are positions in `buffers`."""
        return host_collectives.launch(self, host_collectives.reducer(op), buffers, groups)

    def all_gather(
        self, buffers: Sequence[Buffer], groups: Any = None, *, tiled: bool = False
    ) -> list[Buffer]:
        """Give each device its group's buffers: stacked or, if `tiled`, concatenated."""
        return host_collectives.launch(
            self, host_collectives.gatherer(bool(tiled)), buffers, groups
        )

    def transport_stats(self) -> dict[str, int]:
        """The `messages_sent` and `bytes_sent` by this process's launches to other processes."""
        return {"messages_sent": 0, "bytes_sent": 0}

    def synchronize(self) -> None:
        """Wait until every launch made so far has ended. Errors stay with their results."""
        self.scheduler.in_flight.check_open()
        deferral.run_pending()
        self.scheduler.in_flight.synchronize()

    def close(self, grace: float | None = DEFAULT_GRACE_SECONDS) -> None:
        """Give queued work `grace` seconds (None for no limit), cancel the rest, end the threads.

        Results that were finished stay readable.
        """
        deferral.run_pending()
        self.scheduler.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(DEFAULT_GRACE_SECONDS if kind is None else 0)

    def __repr__(self) -> str:
        return f"Client(num_devices={len(self._devices)})"


def _as_assignment(given: Any) -> DeviceAssignment | None:
    return given if isinstance(given, DeviceAssignment | None) else DeviceAssignment(given)


def too_few_devices(what: str, needed: int, available: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} needs {needed} devices, but there are only {available}. Make more with "
        f"set_default_client(Client(num_devices={needed})), or set MINIRT_NUM_DEVICES."
    )


def device_count_for(requested: int | None, cores: int, limit: int = MAX_DEVICES) -> int:
    if requested is None:
        return config.num_devices(limit) or min(cores, limit)
    count = as_int64(requested, "num_devices")
    if not 1 <= count <= limit:
        raise InvalidArgumentError(
            f"num_devices is {count}, but the limit is 1 to {limit} devices in a process."
        )
    return count


class _Default:
    __slots__ = ("client",)  # The shortcuts read it.

    def __init__(self) -> None:
        self.client: Client | None = None


default = _Default()
_default_lock = threading.Lock()


def default_client() -> Client:
    """Made on first use, with `MINIRT_NUM_DEVICES` devices or else one for each usable core."""
    with _default_lock:
        if default.client is None:
            default.client = Client()
        return default.client


def has_default_client() -> bool:
    return default.client is not None


def set_default_client(client: Client | None) -> None:
    """Meshes and arrays that exist keep their client. None brings back the automatic one."""
    if client is not None and not isinstance(client, Client):
        raise ArgumentTypeError(f"set_default_client takes a Client, but got {client!r}.")
    default.client = client


def _after_fork() -> None:
    """The child gets a default client of its own, as large as the parent's."""
    global _default_lock
    _default_lock = threading.Lock()
    if default.client is not None and default.client.scheduler.in_flight.is_stale_after_fork:
        default.client = Client(len(default.client.local_devices()))


os.register_at_fork(after_in_child=_after_fork)


def devices() -> list[Device]:
    """The default client's devices, in all processes of a job."""
    return default_client().devices()


def local_devices() -> list[Device]:
    """The default client's devices in this process."""
    return default_client().local_devices()


def device_count() -> int:
    """How many devices the default client has, in all processes of a job."""
    return default_client().device_count()


def local_device_count() -> int:
    """How many of the default client's devices are in this process."""
    return len(local_devices())


def process_index() -> int:
    """This process's number in its job. It is 0 without a job."""
    return default_client().process_index


def process_count() -> int:
    """How many processes the default client spans."""
    return len({device.process_index for device in devices()})
