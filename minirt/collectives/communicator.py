"""The communicators of a loaded program: where each group's state lies in a launch."""

import ctypes
import reprlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.collectives.communicator_native import (
    GroupState,
    Member,
    RankEntry,
    RankTable,
    SharedHeader,
)
from minirt.collectives.completion_native import (
    finish_communicators,
    mark_returned,
    mark_returned_again,
)
from minirt.collectives.diagnostics import Diagnosis, bad_argument
from minirt.collectives.groups.resolve import Group, describe_group_key, groups_of, outer_factors
from minirt.collectives.ops import BAD_ARGUMENT
from minirt.collectives.progress import Communicator, long_wait_of, look_at_tasks
from minirt.collectives.transport.inbox_native import Inbox
from minirt.devices.execution.launch_native import Launch, LaunchHook, LaunchPlan, TaskHook
from minirt.devices.execution.loaded_program import Stall
from minirt.devices.memory.storage_native import Failure
from minirt.errors import Error, ResourceExhaustedError
from minirt.native.language.structs import WORD, Arena

_SHORT = reprlib.Repr()
_SHORT.maxlist = 8

_GROUP_BYTES = GroupState.SIZE - Member.SIZE
_ENTRY = np.dtype(
    {
        "names": list(RankEntry.FIELDS),
        "formats": [np.int64] * len(RankEntry.FIELDS),
        "offsets": [field.offset for field in RankEntry.FIELDS.values()],
    }
)


class CommunicatorSet:
    """Keys that mean the same group share its communicator, however each spells it.

    A launch's shared memory holds a `SharedHeader`, an `Inbox` for each local device, and then the
    state of each group that has a local member.
    """

    def __init__(
        self,
        group_keys: Sequence[str],
        axes: Mapping[str, int],
        device_ids: Sequence[int],
        spare_keys: int = 0,
    ) -> None:
        """`spare_keys` is room for the keys that an interpreted kernel adds as it runs."""
        self.group_keys, self.axes, self.device_ids = tuple(group_keys), axes, tuple(device_ids)
        self.spare_keys = spare_keys
        self.local_positions: Sequence[int] = range(len(device_ids))
        self.local_indices: Sequence[int] = self.local_positions
        """As in `RankTable`."""
        self.arena = Arena()
        self._groups = [groups_of(key, axes) for key in group_keys]  # this checks the keys
        self._communicators: dict[Group, Communicator] = {}
        self._group_fields: dict[Group, dict[str, Any]] = {}
        """Those of the members' `RankEntry`s that are the same for every key."""
        self._by_offset: dict[int, Communicator] = {}
        self._key_indices: dict[str, int] = {}
        self._table = RankTable(0)
        self._used_bytes = self._shared_bytes = 0
        self._lock = threading.Lock()

    def install(self, plan: LaunchPlan) -> None:
        if not self.group_keys and not self.spare_keys:
            return
        with self._lock:
            if not self._table.address:
                self._lay_out()
        plan.rank_table, plan.shared_bytes = self._table.address, self._shared_bytes
        plan.on_return = TaskHook.of(mark_returned)
        plan.on_finish = LaunchHook.of(finish_communicators)

    def _lay_out(self) -> None:
        local_count, capacity = len(self.local_positions), len(self.group_keys) + self.spare_keys
        self._table = table = RankTable(self.arena.allocate(RankTable.SIZE))
        nbytes = capacity * local_count * RankEntry.SIZE
        table.entries = RankEntry(self.arena.allocate(nbytes))
        table.local_indices = self.arena.words(self.local_indices)
        memory = (ctypes.c_int64 * (nbytes // WORD)).from_address(table.entries.address)
        self._entries = np.frombuffer(memoryview(memory), _ENTRY).reshape(capacity, local_count)
        self._used_bytes = SharedHeader.SIZE + local_count * Inbox.SIZE
        for key, groups in zip(self.group_keys, self._groups, strict=True):
            self._add_key(key, groups)
        self._shared_bytes = self._used_bytes + self.spare_keys * local_count * GroupState.SIZE

    def _add_key(self, key: str, groups: Sequence[Group]) -> None:
        index, outer = self._table.key_count.value, outer_factors(key, self.axes)
        factors, local = self.arena.words([len(outer), *outer]).address, set(self.local_positions)
        for group in groups:
            if local.isdisjoint(group):
                continue
            if group not in self._communicators:
                ranks = tuple(rank for rank, position in enumerate(group) if position in local)
                self._add_group(key, group, ranks)
            ranks = self._communicators[group].local_ranks
            rows = np.array([self.local_indices[group[rank]] for rank in ranks])
            for name, value in (self._group_fields[group] | {"factors": factors}).items():
                self._entries[name][index, rows] = value
        self._key_indices[key] = index
        self._table.key_count.value = index + 1

    def _add_group(self, key: str, group: Group, local_ranks: tuple[int, ...]) -> None:
        devices = _SHORT.repr([self.device_ids[position] for position in group[:9]])
        name = f"{describe_group_key(key)} (devices {devices})"
        communicator = Communicator(self._used_bytes, group, local_ranks, name)
        self._used_bytes += _GROUP_BYTES + len(local_ranks) * Member.SIZE
        self._group_fields[group] = self.fields_of(communicator)
        self._communicators[group] = self._by_offset[communicator.offset] = communicator

    def fields_of(self, communicator: Communicator) -> dict[str, Any]:
        return {
            "group_offset": communicator.offset,
            "group_id": communicator.offset,
            "size": len(communicator.positions),
            "positions": self.arena.words(communicator.positions).address,
            "rank": communicator.local_ranks,
            "local_rank": np.arange(len(communicator.local_ranks)),
            "local_count": len(communicator.local_ranks),
        }

    def index_of(self, key: str, launch: Launch) -> int:
        """The key's index in a running launch, whose program gets the key if it lacks it."""
        with self._lock:
            if key not in self._key_indices:
                if self._table.key_count.value == len(self._entries):
                    raise ResourceExhaustedError(
                        f"An interpreted kernel can use {len(self._entries)} different axis names "
                        "or group lists. Use fewer, or compile it."
                    )
                self._add_key(key, groups_of(key, self.axes))
        mark_returned_again(launch)
        return self._key_indices[key]

    def communicators(self) -> list[Communicator]:
        return list(self._communicators.values())

    def communicator_at(self, offset: int) -> Communicator:
        return self._by_offset[offset]

    def explain(self, failure: Failure) -> Error:
        """The error for a fault that a collective found."""
        if failure.kind >= BAD_ARGUMENT:
            return bad_argument(failure, self.device_ids)
        launch, (own, peer) = Launch(failure.launch), failure.details.read(2)
        before = (found for found in self.communicators() if launch.shared + found.offset <= own)
        group = max(before, key=lambda found: found.offset)
        positions = {member.address: at for at, member in group.members(launch).items()}
        return self._diagnosis(launch).mismatch(group, positions[own], positions.get(peer))

    def stalls(self, launch: Launch) -> Iterator[Stall]:
        """The tasks that have been waiting for a while, and still have to.

        Raises the launch's error if one of them can be seen to wait in vain.
        """
        members = (
            each for group in self.communicators() for each in group.members(launch).values()
        )
        if any(map(long_wait_of, members)):  # Mostly none does, which is far quicker to see.
            yield from self._diagnosis(launch).stalls()

    def _diagnosis(self, launch: Launch) -> Diagnosis:
        tasks = look_at_tasks(self.communicators(), launch, self.local_positions)
        return Diagnosis(tasks, self.device_ids, spans=False)
