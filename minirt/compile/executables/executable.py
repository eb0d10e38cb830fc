"""`Executable`: a program with its argument specs and devices, as PjRt has it."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from minirt.compile.executables import arguments, serialization
from minirt.compile.executables.execution import (
    Execution,
    RecvCallbacks,
    SendCallbacks,
    checked_options,
)
from minirt.compile.executables.memory_stats import CompiledMemoryStats, memory_stats_of
from minirt.compile.kernels.interpreter.interpretation import Interpretation
from minirt.compile.program import Program
from minirt.core import tree_util
from minirt.core.caching import BoundedCache, InternTable
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_util import Tree, leaves
from minirt.core.validation import as_int64, as_tuple
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device, memory_of
from minirt.devices.execution.handles import EventHandle, JoinedStorage
from minirt.devices.execution.launcher import LaunchArgument, Launcher
from minirt.devices.execution.loaded_program import Check, ProgramSpec
from minirt.devices.execution.shape_checks_native import HAS_LENGTH
from minirt.devices.layout import ShapeSpec
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import InvalidArgumentError

_MOST_LAUNCHERS = 1024


class ClientLike(Protocol):
    """What this layer needs of the `Client` above it."""

    interned: InternTable

    def local_devices(self) -> list[Device]: ...
    def lookup_device(self, id: int) -> Device: ...


class Executable:
    """Made by `client.compile`."""

    def __init__(
        self,
        client: ClientLike,
        program: Program,
        specs: tuple[Tree, ...],
        donated: Sequence[bool],
        assignment: DeviceAssignment | None,
        group_keys: tuple[str, ...] | None = None,
    ) -> None:
        self._client = client
        self._program = program
        self._spec_tree = specs
        self._specs: tuple[ShapeSpec, ...] = tuple(leaves(specs))
        self._donated = tuple(donated)
        self._results = program.results
        self._launchers: BoundedCache[tuple[int, int], Launcher] = BoundedCache(_MOST_LAUNCHERS)
        self._assignment = assignment
        self._group_keys = group_keys
        if assignment is None:
            self._devices = client.local_devices()[:1]
            self._axes = {"replica": 1, "partition": 1}
        else:
            self._devices = _assigned_devices(client, assignment)
            self._axes = {
                "replica": assignment.replica_count,
                "partition": assignment.computation_count,
            }
        self._local_positions = [at for at, each in enumerate(self._devices) if each.is_addressable]
        self._spec(self._devices)  # so that bad groups are refused now

    @property
    def name(self) -> str:
        """That of the function that it was compiled from."""
        return self._program.name

    @property
    def devices(self) -> list[Device]:
        """In row-major (replica, partition) order. Without an assignment, the default device."""
        return list(self._devices)

    @property
    def addressable_devices(self) -> list[Device]:
        """Those of `devices` that are in this process."""
        return [self._devices[at] for at in self._local_positions]

    @property
    def device_assignment(self) -> DeviceAssignment | None:
        """The devices that it runs on, or None if it is portable."""
        return self._assignment

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the machine code, its groups, the argument specs, donation and assignment."""
        settings = self._program.group_keys, self._specs, self._donated, str(self._assignment)
        return hashlib.sha256(self._program.machine_code() + repr(settings).encode()).hexdigest()

    def memory_stats(self) -> CompiledMemoryStats:
        """The bytes of the code, and of arguments and results where their shapes are known."""
        return memory_stats_of(self._program, self._specs, self._donated)

    def serialize(self) -> bytes:
        """Bytes for `client.deserialize_executable`, which needs no source and compiles nothing."""
        return serialization.dumps(
            serialization.Parts(self._program, self._spec_tree, self._donated, self._assignment)
        )

    def execute(
        self,
        args_per_device: Sequence[Sequence[object]],
        *,
        launch_id: int = 0,
        stream_id: int = 0,
        send_callbacks: SendCallbacks | None = None,
        recv_callbacks: RecvCallbacks | None = None,
        device: Device | None = None,
    ) -> Execution[list[list[Buffer]]]:
        """Launch, with a list of buffers and scalars for each of `addressable_devices`.

        An executable without an assignment runs on `device`, or else where its buffers are.
        Callbacks are `{channel: function}`. Each call runs on a thread of its own, while its device
        waits: a send callback gets `(device, array)`, and a recv callback gets `(device)` and
        returns an array or an iterable of byte chunks.
        """
        stream_id = as_int64(stream_id, "stream_id")
        rows = self._flat_arguments(args_per_device)
        devices = self._devices_for(rows[0], device)
        options = checked_options(devices, launch_id, send_callbacks, recv_callbacks)
        local = {at: devices[at] for at in self._local_positions}
        columns = [
            [
                arguments.as_buffer(row[index], spec, index, device)
                for row, device in zip(rows, local.values(), strict=True)
            ]
            for index, spec in enumerate(self._specs)
        ]
        options.donated = self._donated
        options.donors = arguments.donated_buffers(columns, self._donated)
        options.python_task = task = self._program.python_task()
        joined: list[LaunchArgument] = [_joined(column, local) for column in columns]
        results = self.launcher(stream_id, devices).launch(joined, options)
        if isinstance(task, Interpretation):
            upload = functools.partial(_upload_results, options.event, task, local)
            return Execution(options, functools.cache(upload), devices[0])
        outputs = [
            [
                Buffer(storage.part(position), device.default_memory(), value.dtype, value.ndim)
                for storage, value in zip(results, self._results, strict=True)
            ]
            for position, device in local.items()
        ]
        return Execution(options, lambda: outputs, devices[0])

    def launcher(self, stream: int = 0, devices: Sequence[Device] = ()) -> Launcher:
        """Internal. `devices` is for an executable without an assignment."""
        devices = devices or self._devices

        def load() -> Launcher:
            ids = [device.id for device in devices]
            return devices[0].scheduler.load(self._spec(devices), ids, stream)

        return self._launchers.lookup((devices[0].id, stream), load)

    def _spec(self, devices: Sequence[Device]) -> ProgramSpec:
        def complain(index: int, dim: int, position: int, found: int, expected: int) -> str:
            return (
                f"Dimension {dim} of argument {index} on device {ids[position]} has length "
                f"{found}, but the executable was compiled for {expected}. Use None in the "
                "ShapeSpec for a length that varies."
            )

        ids = [device.id for device in devices]
        checks = [
            Check(functools.partial(complain, index, dim), HAS_LENGTH, index, dim, length)
            for index, spec in enumerate(self._specs)
            for dim, length in enumerate(spec.shape)
            if length is not None
        ]
        spec = self._program.spec(self._axes, ids, self._group_keys)
        return dataclasses.replace(spec, argument_checks=checks)

    def _flat_arguments(self, args_per_device: object) -> list[list[object]]:
        rows = as_tuple(args_per_device, "args_per_device", of="argument lists")
        count = len(self.addressable_devices)
        if not count:
            raise InvalidArgumentError(
                f"{self.name} has no device in this process. Execute it in its devices' processes."
            )
        if len(rows) != count:
            raise InvalidArgumentError(
                f"execute got {len(rows)} argument lists, but {self.name} runs on {count} "
                "device(s) here. Give one list for each of executable.addressable_devices."
            )
        flat = [
            arguments.flatten(row, self._spec_tree, position) for position, row in enumerate(rows)
        ]
        for position, row in enumerate(flat):
            if len(row) != len(self._specs):
                raise InvalidArgumentError(
                    f"args_per_device[{position}] has {len(row)} argument(s), but {self.name} was "
                    f"compiled for {len(self._specs)}."
                )
        return flat

    def _devices_for(self, row: list[object], device: Device | None) -> list[Device]:
        if self._assignment is not None:
            if device is not None:
                raise InvalidArgumentError(
                    "device= is for an executable without a device assignment. Leave it out."
                )
            return self._devices
        held_on = [argument.device for argument in row if isinstance(argument, Buffer)]
        return [memory_of(device or [*held_on, *self._devices][0], self._client).device]

    def __repr__(self) -> str:
        return f"Executable({self.name} on {len(self._devices)} device(s))"


def signature_of(specs: tuple[Tree, ...], donated: Sequence[bool]) -> tuple[Tree, ...]:
    pairs = zip(leaves(specs), donated, strict=True)
    return tree_util.unflatten(
        specs, [AbstractValue(spec.dtype, spec.ndim, gives) for spec, gives in pairs]
    )


def _joined(column: Sequence[Buffer], positions: Iterable[int]) -> JoinedStorage:
    pairs = zip(positions, column, strict=True)
    return JoinedStorage({at: (buffer.live_storage("An argument"), 0) for at, buffer in pairs})


def _upload_results(
    event: EventHandle | None, task: Interpretation, devices: Mapping[int, Device]
) -> list[list[Buffer]]:
    assert event is not None
    event.in_flight.wait(event.event)
    _, blocks = task.results()
    return [
        [device.client.buffer_from_host(block, device) for block in blocks[position]]
        for position, device in devices.items()
    ]


def _assigned_devices(client: ClientLike, assignment: DeviceAssignment) -> list[Device]:
    ids = [device_id for row in assignment for device_id in row]
    if len(set(ids)) < len(ids):
        raise InvalidArgumentError(
            f"{assignment} names a device twice. Give each place its own device."
        )
    return [client.lookup_device(device_id) for device_id in ids]
