"""`TransferManager`: buffers that exist, and can go into launches, before their data does."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt.core.dtypes import host_array
from minirt.core.host_recording import recorded
from minirt.core.interrupts import run_to_completion
from minirt.core.validation import as_int64, as_tuple
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device, Memory, check_is_exception
from minirt.devices.execution.handles import ShardedStorage
from minirt.devices.host_io.callbacks import as_bytes
from minirt.devices.layout import ShapeSpec
from minirt.devices.memory import handles_native
from minirt.devices.memory.failures import HostFailure
from minirt.devices.memory.handles_native import TransferReference
from minirt.devices.memory.storage_native import Event, Failure
from minirt.devices.transfer import transfers
from minirt.errors import (
    ArgumentTypeError,
    CancelledError,
    InternalError,
    InvalidArgumentError,
    OutOfRangeError,
)
from minirt.native.handles import Handle, fields_of


class _Transfer(Handle):
    """One buffer's way from pending to ready or failed."""

    _fields_ = fields_of(TransferReference)
    event: int

    def __init__(self, storage: ShardedStorage, if_dropped: HostFailure) -> None:
        super().__init__()
        self.storage: ShardedStorage | None = storage
        self.pieces: list[tuple[int, int]] = []
        self.lock = threading.RLock()
        self._in_flight = storage.in_flight
        handles_native.hold_transfer(
            TransferReference(self.address),
            Event(storage.event),
            if_dropped.struct,
            storage.in_flight.state.host_queue,
        )

    def end(self, error: BaseException | None) -> None:
        """Only the first call counts."""
        in_flight = self._in_flight

        def step() -> None:
            self.storage = None  # first, so that a launch that it was donated to need not copy it
            failure = None if error is None else HostFailure(error)
            struct = Failure(0) if failure is None else failure.struct
            handles_native.end_transfer(Event(self.event), struct, in_flight.state.host_queue)

        with self.lock:
            if not in_flight.is_stale_after_fork:
                run_to_completion(step)


class TransferManager:
    """Made by `client.create_transfer_manager`. Its data is copied before each call returns."""

    def __init__(self, shape_specs: Sequence[ShapeSpec], memory: Memory) -> None:
        self._memory = memory
        self._specs: tuple[Any, ...] = as_tuple(shape_specs, "shape_specs", of="ShapeSpecs")
        for index, spec in enumerate(self._specs):
            if not isinstance(spec, ShapeSpec):
                raise ArgumentTypeError(
                    f"shape_specs[{index}] is {spec!r}. Use ShapeSpec(shape, dtype)."
                )
            if None in spec.shape:
                raise InvalidArgumentError(
                    f"shape_specs[{index}] has the shape {spec.shape}, but a transfer's memory is "
                    "set aside at once. Give every length."
                )
        scheduler = memory.device.scheduler
        scheduler.start()
        _Transfer.destroy_with(handles_native.drop_transfer)
        if_dropped = HostFailure(
            InternalError(
                "The transfer manager was dropped before this buffer's data arrived. Keep it until "
                "each buffer has had its last transfer, or set_error."
            )
        )
        self._buffers, self._transfers = [], []
        for spec in self._specs:
            storage = transfers.reserve_blocks(
                scheduler, (memory.device.id,), [spec.shape], spec.dtype
            )
            self._buffers.append(Buffer(storage, memory, spec.dtype, spec.ndim, spec.shape))
            self._transfers.append(_Transfer(storage, if_dropped))
        scheduler.on_close[self] = TransferManager._cancel
        scheduler.in_flight.check_open()  # it may have closed before it knew of these transfers

    def _cancel(self) -> None:
        for transfer in self._transfers:
            transfer.end(CancelledError("The client was closed before this buffer's data arrived."))

    @property
    def device(self) -> Device:
        """The device that its buffers lie on."""
        return self._memory.device

    @property
    def buffer_count(self) -> int:
        """How many buffers it fills."""
        return len(self._buffers)

    def buffer(self, i: int) -> Buffer:
        """Buffer `i`, which may not be ready. Every call gives the same object."""
        return self._buffers[self._index(i)]

    @recorded("host to device", "transfer", lambda *_: {})
    def transfer(self, i: int, array: Any) -> None:
        """Fill buffer `i` with an array of its dtype and shape, which makes it ready."""
        i, source = self._index(i), host_array(array, "array")
        spec, transfer = self._specs[i], self._transfers[i]
        if (source.dtype, source.shape) != (spec.dtype, spec.shape):
            raise InvalidArgumentError(
                f"Buffer {i} is {spec.dtype} of shape {spec.shape}, but the array is "
                f"{source.dtype} of shape {source.shape}. Give both the same dtype and shape."
            )
        with transfer.lock:
            self._pending_storages(i).view(0, spec.dtype, writable=True)[...] = source
            transfer.end(None)

    @recorded("host to device", "transfer", lambda *_: {})
    def transfer_bytes(self, i: int, data: Any, offset: int = 0, is_last: bool = True) -> None:
        """Write a piece at a byte `offset`. Pieces come in any order, and cover the buffer."""
        i, offset = self._index(i), as_int64(offset, "offset", 0)
        piece, transfer, nbytes = (
            as_bytes(data, "data"),
            self._transfers[i],
            self._buffers[i].nbytes,
        )
        stop = offset + len(piece)
        with transfer.lock:
            target = self._pending_storages(i).view(0, self._specs[i].dtype, writable=True)
            if stop > nbytes:
                raise InvalidArgumentError(
                    f"{len(piece):,} bytes at offset {offset:,} do not fit in buffer {i}, which "
                    f"has {nbytes:,}."
                )
            if is_last and (gap := _first_gap([*transfer.pieces, (offset, stop)], nbytes)):
                raise InvalidArgumentError(
                    f"This piece is marked as the last, but bytes {gap[0]:,} to {gap[1]:,} of "
                    f"buffer {i} have not been transferred. Transfer them first."
                )
            target.reshape(-1).view(np.uint8)[offset:stop] = piece
            del target
            transfer.pieces.append((offset, stop))
            if is_last:
                transfer.end(None)

    def set_error(self, i: int, error: BaseException) -> None:
        """Fail buffer `i`, and whatever depends on it."""
        i = self._index(i)
        check_is_exception(error)
        with self._transfers[i].lock:
            self._pending_storages(i)
            self._transfers[i].end(error)

    def _index(self, i: int) -> int:
        if not 0 <= (index := as_int64(i, "A buffer's index")) < len(self._buffers):
            raise OutOfRangeError(f"There is no buffer {i}: the manager has {len(self._buffers)}.")
        return index

    def _pending_storages(self, i: int) -> ShardedStorage:
        self.device.scheduler.in_flight.check_open()
        storage = self._transfers[i].storage
        if storage is None:
            raise InvalidArgumentError(
                f"Buffer {i} has already had its last transfer, or an error. Buffers never change: "
                "make a new one."
            )
        return storage

    def __repr__(self) -> str:
        return f"TransferManager({len(self._buffers)} buffer(s) on {self.device})"


def _first_gap(pieces: list[tuple[int, int]], nbytes: int) -> tuple[int, int] | None:
    covered = 0
    for start, stop in [*sorted(pieces), (nbytes, nbytes)]:
        if start > covered:
            return covered, start
        covered = max(covered, stop)
    return None
