"""`Base`: the elements that an array and all its views share, wherever they are at the moment.

They are in a storage, which launches take and which never changes; or in memory, which NumPy reads
and writes; or in both; or a tape has yet to compute them. Both are the same bytes where that is
possible. Before a write, whatever else still needs the old values is left with them.
"""

import ctypes
import math
import sys
import threading
import time
from types import CodeType, FrameType
from typing import Any, Protocol, Self

import numpy as np

from minirt.devices.execution.handles import EventHandle, ShardedStorage
from minirt.devices.memory.allocator_native import PINNED_IMMUTABLE, PINNED_MUTABLE, Allocation
from minirt.devices.memory.storage_native import is_alone
from minirt.devices.transfer import transfers
from minirt.errors import DeletedError, FailedPreconditionError
from minirt.native.handles import python_object_at
from minirt.sharding.named_sharding import ArrayType
from minirt.sharding.partition import Block, Lengths, gather

SMALL = 2**13
"""Work on at most this many elements takes NumPy no longer than it takes to put it off."""
MEDIUM = 2**18
calm_sites: dict[int, CodeType] = {}
"""The instructions whose work has not gained by being put off. Up to `MEDIUM` it no longer is."""
SITE_SHIFT = 46
_SHARED_BYTES = 2**15
"""Less memory than this is copied to a launch, which is as quick as lending it."""

lock = threading.RLock()
"""Guards every base and tape. Only the native shortcuts, which hold the GIL, go without it."""

WRITER_SLOTS = 61
writers = (ctypes.c_int64 * WRITER_SLOTS)()
"""By `id(memory) % WRITER_SLOTS`, the shortcuts that are writing, perhaps without the GIL."""
_WRITER_SECONDS = 1.0


class Tape(Protocol):
    def run(self) -> None: ...


def site_of(frame: FrameType) -> int:
    """A number for its current instruction, for as long as its code is kept."""
    return id(frame.f_code) ^ (frame.f_lasti << SITE_SHIFT)


def held_elsewhere() -> FailedPreconditionError:
    return FailedPreconditionError(
        "Blocks of this array lie only in other processes. To read it, call "
        "minirt.process_allgather(x) in every process, or use x.addressable_shards."
    )


def suits_numpy(kind: ArrayType) -> bool:
    """Whether NumPy may do the work. It promotes bfloat16 otherwise, and keeps no memory limit."""
    tiling = kind.tiling
    is_here = bool(tiling.local_positions) and not any(tiling.axes)
    limit = tiling.mesh.client.scheduler.in_flight.memory_limit
    return is_here and kind.dtype.isbuiltin != 2 and limit is None


def await_writers(memory: np.ndarray) -> None:
    """The wait is bounded, as the writer may be this thread, in a warning's handler."""
    if writers[slot := id(memory) % WRITER_SLOTS]:
        deadline = time.monotonic() + _WRITER_SECONDS
        while writers[slot] and time.monotonic() < deadline:
            time.sleep(0)


class Base:
    """A shortcut makes one with its memory, and None in all else: `View` then fills in its type."""

    __slots__ = (
        "array_type", "failure", "found_lengths", "is_written", "lengths", "memory", "pin",
        "readable", "reader", "shown", "slot", "storage", "tape", "writable",
    )  # fmt: skip

    memory: np.ndarray | None
    """All the elements, in C order."""
    readable: np.ndarray | bool
    writable: np.ndarray | bool
    """The memory, if NumPy may use it so without asking. Else False."""
    pin: ShardedStorage | None
    """If launches know the memory: a reference to it, by which to count the others."""
    reader: EventHandle | None
    """The last tape's launch that read it, which is worth waiting for to save a copy."""
    shown: object
    """Each NumPy array on the memory that was given to the user refers to this."""
    tape: Tape | None
    """The tape that has it in `slot`, and will read it or, if `is_written`, write it."""
    slot: int
    failure: BaseException | None
    """Why it has no value, if a tape could not be run to its end."""
    found_lengths: Lengths | None

    def of(
        self, storage: ShardedStorage | None, array_type: ArrayType, lengths: Lengths | None
    ) -> Self:
        """In place of `__init__`, which Python is slow to call."""
        self.storage, self.array_type = storage, array_type
        self.lengths = lengths
        """Only if the host knew them from the start, and so the same in every process."""
        self.readable = self.writable = self.is_written = False
        self.memory = self.pin = self.shown = self.tape = None
        self.reader = self.failure = self.found_lengths = None
        return self

    def block_lengths(self) -> Lengths:
        if self.lengths is not None:
            return self.lengths
        if self.found_lengths is None:
            tiling = self.array_type.tiling
            if not tiling.ndim:
                self.found_lengths = ()
                return ()
            if not tiling.local_positions:
                raise held_elsewhere()
            storage = self.ready_storage()
            self.found_lengths = tuple(
                tuple(storage.shape(position)[dim] for position in tiling.line(dim))
                for dim in range(tiling.ndim)
            )
        return self.found_lengths

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.block_lengths()))

    def has_value(self) -> bool:
        return self.is_written or not (self.storage is self.memory is self.failure is None)

    def is_shown(self) -> bool:
        """Whether code that minirt cannot see may read or write the memory at any time."""
        return self.shown is not None and sys.getrefcount(self.shown) > _UNSHARED

    def settle(self, writes: bool = False) -> None:
        """Run the tape if it writes this base or, with `writes`, if it uses it at all."""
        if self.tape is not None and (writes or self.is_written):
            with lock:
                if self.tape is not None:
                    self.tape.run()

    def live_storage(self, what: str = "") -> ShardedStorage:
        """The value as it is now, for a launch. Later writes do not reach it."""
        with lock:
            self.settle()
            if self.storage is not None:
                return self.storage
            if (memory := self.memory) is None:
                raise self.failure or DeletedError(
                    f"{what or 'The array'} was deleted, or donated to a launch. Use that launch's "
                    "result instead, or leave it out of donate_argnums."
                )
            if self.is_shown():
                return self._scattered(memory)
            self.stop_writes()
            if self._can_lend(memory):
                self.pin = self.pin or self._alias(memory)
                self.storage = self.pin.part(0)
            else:
                self.storage = self._scattered(memory)
                if self.readable is False or memory.nbytes >= _SHARED_BYTES:
                    self._forget_memory()
            return self.storage

    def ready_storage(self) -> ShardedStorage:
        storage = self.live_storage()
        storage.in_flight.wait(storage.event)
        return storage

    def wait(self) -> None:
        self.settle()
        if self.memory is None:
            self.ready_storage()

    def stop_writes(self) -> None:
        if (memory := self.memory) is not None and self.writable is memory:
            self.writable = False
            await_writers(memory)

    def surrender(self) -> ShardedStorage:
        """The storage, for a launch that overwrites it. `hold` must follow, under the same lock."""
        self.stop_writes()
        if self.memory is not None and self._can_lend(self.memory):
            storage = self._alias(self._own_memory())
        else:
            storage = self.live_storage()
        self.storage = None
        self._forget_memory()
        return storage

    def hold(self, storage: ShardedStorage, kind: ArrayType, lengths: Lengths | None) -> None:
        """Have this value from now on. No tape may use the base, and it must not be shown."""
        if self.memory is not None:
            self.stop_writes()
            self._forget_memory()
        self.storage, self.array_type, self.lengths = storage, kind, lengths
        self.found_lengths = self.failure = None

    def fail(self, error: BaseException) -> None:
        """Have no value, but raise this when it is asked for."""
        self._forget_memory()
        self.storage, self.failure = None, error

    def hold_memory(self, memory: np.ndarray) -> None:
        """The first value of a base whose elements NumPy has computed."""
        self.memory = self.readable = self.writable = memory

    def open(self, writes: bool = False) -> np.ndarray:
        """The memory, up to date. A base of several blocks is gathered into it."""
        while True:
            with lock:
                self.settle(writes)
                if (memory := self.memory) is not None:
                    memory = self._own_memory() if writes else memory
                    if suits_numpy(self.array_type):
                        self.readable = memory
                        self.writable = memory if writes else self.writable
                    return memory
            self._load()

    def _load(self) -> None:
        """It waits without the lock, which a kernel's callback may need."""
        lengths, storage = self.block_lengths(), self.ready_storage()
        tiling, dtype = self.array_type.tiling, self.array_type.dtype
        pin = None
        if len(tiling.holders) > 1:
            memory = self.read_box(storage, list(map(range, map(sum, lengths))))
        elif not tiling.local_positions:
            raise held_elsewhere()
        elif tiling.ndim:
            pin = storage.part(tiling.local_positions[0])
            memory = _memory_in(pin, dtype, tuple(map(sum, lengths)))
        else:
            memory = storage.view(tiling.local_positions[0], dtype).copy()
        with lock:
            if self.storage is storage and self.memory is None:
                self.memory, self.pin = memory, pin

    def read_box(self, storage: ShardedStorage, box: list[range]) -> np.ndarray:
        """A copy of these elements of a storage that is ready."""
        holders, dtype = self.array_type.tiling.local_holders, self.array_type.dtype

        def read(block: Block) -> np.ndarray:
            if block not in holders:
                raise held_elsewhere()
            return storage.view(holders[block], dtype)

        return gather(self.block_lengths(), dtype, box, read)

    def is_borrowed(self) -> bool:
        """Whether the memory is another library's, which minirt has promised not to write."""
        owner = self.pin and self.pin[0].owner
        return bool(owner) and Allocation(owner or 0).origin == PINNED_IMMUTABLE

    def _own_memory(self) -> np.ndarray:
        assert self.memory is not None
        if self.pin is not None and self.writable is not self.memory and not self.is_shown():
            if self.reader is not None:
                self.reader.in_flight.outcome(self.reader.event)
            self.storage = self.reader = None
            if self.is_borrowed() or not is_alone(self.pin[0]):
                copy = self.memory.copy()
                self._forget_memory()
                self.memory = copy
        self.storage = None
        return self.memory

    def _forget_memory(self) -> None:
        self.readable = self.writable = False
        self.memory = self.pin = self.shown = None

    def _can_lend(self, memory: np.ndarray) -> bool:
        is_worth_it = self.pin is not None or memory.nbytes >= _SHARED_BYTES
        return is_worth_it and memory.size > 0 and self.array_type.tiling.mesh.size == 1

    def _alias(self, memory: np.ndarray) -> ShardedStorage:
        [device] = self.array_type.tiling.mesh.flat_devices
        return transfers.alias(device.scheduler, device.id, memory, True, None)

    def _scattered(self, memory: np.ndarray) -> ShardedStorage:
        tiling = self.array_type.tiling
        boxes = tiling.boxes(self.block_lengths())
        return transfers.scatter(tiling.mesh.client.scheduler, tiling.mesh.flat_ids, memory, boxes)


def _memory_in(pin: ShardedStorage, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Memory that NumPy lent is taken back as it was, or each loan would keep the last alive."""
    storage, nbytes = pin[0], math.prod(shape) * dtype.itemsize
    if (owner := storage.owner) and Allocation(owner).origin == PINNED_MUTABLE:
        lent: Any = getattr(python_object_at(Allocation(owner).host_array), "source", None)
        if type(lent) is np.ndarray and lent.flags.writeable and lent.nbytes == nbytes:
            is_same = (lent.shape, lent.dtype) == (shape, dtype)
            return lent if is_same else np.ndarray(shape, dtype, lent)
    return pin.view(0, dtype, writable=True, shape=shape)


def _count_unshared() -> int:
    base = object.__new__(Base)
    base.shown = (np.empty(0),)
    return sys.getrefcount(base.shown)


_UNSHARED = _count_unshared()
