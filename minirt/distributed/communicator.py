"""The communicators of a program whose devices lie in several processes."""

import array
import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from minirt.collectives.communicator import CommunicatorSet
from minirt.collectives.communicator_native import NOBODY
from minirt.collectives.diagnostics import Diagnosis
from minirt.collectives.progress import Communicator, Traffic, look_at_tasks
from minirt.collectives.transport.spanning_native import SpanningAlgorithms
from minirt.core.config import logger, slow_warning_seconds
from minirt.devices.execution.launch_native import (
    Assertion,
    FailureHook,
    Launch,
    LaunchHook,
    LaunchPlan,
    TaskGate,
    TaskHook,
    process_of,
)
from minirt.devices.execution.loaded_program import Needs, ProgramSpec, Stall
from minirt.devices.execution.shape_checks_native import SAME_BITS
from minirt.distributed.algorithms import (
    all_reduce_native,
    binomial_broadcast_native,
    chain_scan_native,
    pairwise_native,
    sendrecv_native,
)
from minirt.distributed.coordination.deadlock import Status
from minirt.distributed.mpi import (
    epilogue_native,
    launch_order_native,
    messages_native,
    numbering_native,
)
from minirt.distributed.mpi.state_native import (
    Job,
    LaunchOrder,
    ProgramTransport,
    Roster,
    SpanningGroup,
)
from minirt.native.language.functions import NativeFunction
from minirt.native.language.structs import CACHE_LINE, WORD, Function, Words, round_up
from minirt.native.threads.wait_native import SECOND, now

_ALGORITHMS: dict[str, NativeFunction[..., Any]] = {
    "all_reduce": all_reduce_native.all_reduce,
    "exclusive_scan": chain_scan_native.exclusive_scan,
    "reduce_scatter": pairwise_native.reduce_scatter,
    "redistribute": pairwise_native.redistribute,
    "broadcast": binomial_broadcast_native.broadcast,
    "permute": sendrecv_native.permute,
    "halo_exchange": sendrecv_native.halo_exchange,
    "send": messages_native.send,
    "free_delivered": messages_native.free_delivered,
    "fetch": messages_native.fetch,
    "await_message": messages_native.await_message,
}


def _digest(facts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:WORD], signed=True)


def _by_process(processes: Iterable[int]) -> dict[int, list[int]]:
    """The indices at which each process occurs. Processes are in the order of their first."""
    found = collections.defaultdict(list)
    for index, process in enumerate(processes):
        found[process].append(index)
    return found


class SpanningCommunicators(CommunicatorSet):
    """Long waits in its launches go to `report`."""

    def __init__(
        self,
        spec: ProgramSpec,
        device_ids: Sequence[int],
        job: Job,
        report: Callable[[Status], None],
    ) -> None:
        given = spec.communicators
        if isinstance(given, CommunicatorSet):
            super().__init__(given.group_keys, given.axes, device_ids, given.spare_keys)
        else:
            super().__init__((), {}, device_ids)
        self._name, self._job, self._report = spec.name, job, report
        self._reported: Status | None = None
        self._warned_ticket = 0
        self._sends_copies = Needs.PYTHON in spec.needs
        self._owners = list(map(process_of, device_ids))
        positions = _by_process(self._owners)
        self.others = sorted(set(positions) - {job.process})
        self.local_positions = positions[job.process]
        self.local_indices = indices = [0] * len(device_ids)
        for own in positions.values():
            for index, position in enumerate(own):
                indices[position] = index
        self._algorithms = SpanningAlgorithms(self.arena.allocate(SpanningAlgorithms.SIZE))
        for name, field in SpanningAlgorithms.FIELDS.items():
            assert isinstance(field.kind, type) and issubclass(field.kind, Function)
            setattr(self._algorithms, name, field.kind.of(_ALGORITHMS[name]))
        self._transport = self._new_transport(spec, positions)

    def _fill_roster(self, roster: Roster, items: dict[int, list[int]]) -> None:
        roster.count, roster.own = len(items), list(items).index(self._job.process)
        roster.starts = self.arena.words(itertools.accumulate(map(len, items.values()), initial=0))
        roster.items = self.arena.words(itertools.chain.from_iterable(items.values()))

    def _new_transport(
        self, spec: ProgramSpec, positions: dict[int, list[int]]
    ) -> ProgramTransport:
        arena, job = self.arena, self._job
        transport = ProgramTransport(arena.allocate(ProgramTransport.SIZE))
        transport.number = LaunchHook.of(numbering_native.number)
        transport.release = LaunchHook.of(numbering_native.release_number)
        transport.enter = TaskGate.of(launch_order_native.enter)
        transport.start = TaskHook.of(launch_order_native.sum_arguments)
        transport.fail = FailureHook.of(launch_order_native.fail)
        transport.close = TaskHook.of(epilogue_native.close)
        checks = [(c.kind, c.value, c.position, c.other) for c in spec.result_checks]
        copies = [(c.value, c.position, c.other) for c in spec.copy_checks]
        groups = self.group_keys, dict(self.axes)
        facts = (
            spec.name,
            spec.identity,
            self.device_ids,
            list(spec.results),
            checks,
            copies,
            groups,
        )
        transport.job, transport.digest = job, _digest(facts)
        self._fill_roster(transport.roster, positions)
        transport.processes = arena.words(positions)
        transport.is_in_launch = arena.words(at in positions for at in range(job.process_count))
        transport.process_set = _digest(sorted(positions))
        transport.owners = arena.words(self._owners)
        compared = {check.value for check in spec.result_checks if check.kind == SAME_BITS}
        transport.is_compared = arena.words(i in compared for i in range(len(spec.results)))
        columns = sorted({argument for argument, _, _ in copies})
        transport.checksum_columns, transport.copy_assertion_count = len(columns), len(copies)
        transport.copy_assertions = Assertion(arena.allocate(Assertion.SIZE * len(copies)))
        for index, (argument, position, other) in enumerate(copies):
            assertion = transport.copy_assertions[index]
            assertion.value, assertion.position, assertion.other = argument, position, other
            assertion.dim = columns.index(argument)
        named = {(argument, at) for argument, *both in copies for at in both}
        transport.summed = arena.words(
            argument if (argument, at) in named else -1
            for at in self.local_positions
            for argument in columns
        )
        return transport

    def install(self, plan: LaunchPlan) -> None:
        super().install(plan)
        transport = plan.transport = self._transport
        words = transport.checksum_columns * len(self.local_positions)
        transport.order_offset = plan.shared_bytes
        plan.shared_bytes += round_up(LaunchOrder.SIZE + WORD * words, CACHE_LINE)

    def fields_of(self, communicator: Communicator) -> dict[str, Any]:
        fields = super().fields_of(communicator)
        positions, arena = communicator.positions, self.arena
        if len(communicator.local_ranks) == len(positions):
            return fields
        ranks = _by_process(self._owners[position] for position in positions)
        indices = {process: index for index, process in enumerate(ranks)}
        processes = [indices[self._owners[position]] for position in positions]
        local_ranks = {rank: index for index, rank in enumerate(communicator.local_ranks)}
        group = SpanningGroup(arena.allocate(SpanningGroup.SIZE))
        group.algorithms, group.sends_copies = self._algorithms.address, self._sends_copies
        group.local_ranks = arena.words(local_ranks.get(at, NOBODY) for at in range(len(positions)))
        group.ranks = arena.words(communicator.local_ranks)
        group.process_of = arena.words(processes)
        group.is_in_rank_order = processes == sorted(processes)
        self._fill_roster(group.roster, ranks)
        # An interpreted kernel's processes may come upon their groups in different orders, so this
        # cannot be a count. It is odd, which the id of a group within one process never is.
        return fields | {"group_id": _digest(positions) | 1, "span": group.address}

    def _order(self, launch: Launch) -> LaunchOrder:
        return LaunchOrder(launch.shared + self._transport.order_offset)

    def numbers(self, launch: Launch) -> tuple[int, ...]:
        """How many launches each process shares with this one, up to `launch`. Empty if that is
        not queued yet."""
        numbers = array.array("q", [0]) * self._job.process_count
        is_queued = numbering_native.read_numbers(launch, Words(numbers.buffer_info()[0]))
        return tuple(numbers) if is_queued else ()

    def _traffic_of(self, position: int) -> dict[int, Traffic]:
        endpoint = self._job.endpoints[self.local_indices[position]]
        count = endpoint.neighbour_count  # first: a table is replaced before it is outgrown
        table = map(endpoint.neighbours.__getitem__, range(count))
        return {each.position: Traffic(each.sent, each.fetched, each.phases) for each in table}

    def stalls(self, launch: Launch) -> Iterator[Stall]:
        tasks = look_at_tasks(self.communicators(), launch, self.local_positions, self._traffic_of)
        status = Status(
            self._job.process,
            tuple(self.others),
            self.numbers(launch),
            self._transport.digest,
            self._name,
            self.device_ids,
            {at: state for at, state in tasks.items() if not state.is_running},
        )
        # A launch that has ended has emptied the endpoints, or passed them on to the next.
        if status != self._reported and not self._order(launch).has_ended:
            self._report(status)
            self._reported = status
        self._warn_of_a_late_process(self._order(launch))
        return Diagnosis(tasks, self.device_ids, spans=False).stalls()

    def _warn_of_a_late_process(self, order: LaunchOrder) -> None:
        """This is no collective, so no timeout applies: the process may have more work."""
        awaited, waited = order.awaited, (now() - order.epilogue_since) / SECOND
        ticket = order.ticket.value
        if awaited and waited >= slow_warning_seconds() and self._warned_ticket != ticket:
            self._warned_ticket = ticket
            logger.warning(
                "Kernel %s has waited %.1f s for process %d, or for one that it waits for, to make "
                "or finish the same launch, and goes on waiting.",
                self._name,
                waited,
                awaited - 1,
            )
