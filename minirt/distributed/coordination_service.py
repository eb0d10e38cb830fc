"""A process's control thread: it passes failures on, and notices who has left the job."""

import dataclasses
import threading
from collections.abc import Iterator

from mpi4py import MPI

from minirt.core.config import logger
from minirt.core.error_pickling import pack_error, unpack_error
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.launch_native import Launch, release_launch
from minirt.devices.execution.loaded_program import program_of
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.failures import HostFailure
from minirt.devices.memory.storage_native import release_failure
from minirt.distributed.communicator import SpanningCommunicators
from minirt.distributed.coordination import deadlock
from minirt.distributed.coordination.deadlock import Status
from minirt.distributed.coordination.messages import ControlChannel
from minirt.distributed.mpi.launch_order_native import FailedLaunch
from minirt.distributed.mpi.numbering_native import launches_with
from minirt.distributed.mpi.state_native import Job
from minirt.errors import FailedPreconditionError
from minirt.native.language.functions import exported
from minirt.native.language.intrinsics import store_release
from minirt.native.language.structs import Atomic
from minirt.native.threads.wait_native import MILLISECOND

# MPI cannot wake a thread, so this one looks: often after traffic, and then less and less.
_SHORTEST_PAUSE, _LONGEST_PAUSE = MILLISECOND // 4, 20 * MILLISECOND


@exported
def _publish(word: Atomic, value: int) -> None:
    store_release(word, value)


@dataclasses.dataclass(frozen=True)
class _Abort:
    """For the launch that is number `number` among those shared with process `peer`."""

    peer: int
    number: int
    error: bytes
    told: frozenset[int]
    is_reported_elsewhere: bool


class CoordinationService:
    def __init__(
        self, comm: MPI.Intracomm, data_comm: MPI.Intracomm, job: Job, in_flight: InFlight
    ) -> None:
        self._data_comm, self._job, self._in_flight = data_comm, job, in_flight
        self.channel = ControlChannel(comm, self._wake)
        self.channel.handlers |= {
            "abort": lambda _, abort: self._aborts.append(abort),
            "status": self._on_status,
            "broken": lambda _, error: self.break_job(unpack_error(error)),
            "leaving": self._on_leaving,
        }
        self._aborts: list[_Abort] = []
        self._told: dict[int, frozenset[int]] = {}
        """By launch: the processes that already know why it failed."""
        self._statuses: dict[int, Status] = {}
        self._fresh: set[int] = set()
        self._left: set[int] = set()
        self._is_leaving = self._has_left = self._is_ending = False
        self._thread = threading.Thread(target=self._serve, name="minirt control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_alone(self) -> bool:
        """Whether all other processes have closed their clients."""
        return len(self._left) == self._job.process_count - 1

    def report(self, status: Status) -> None:
        self.channel.send(0, "status", status)

    def leave(self) -> None:
        """Have the others told that this process will submit no more launches."""
        self._is_leaving = True
        self._wake()

    def _wake(self) -> None:
        host_messages.post(self._job.host_queue, host_messages.CALLED, 0)

    def _launches_with(self, process: int) -> int:
        return launches_with(self._in_flight.state, self._job, process)

    def _tell_of_leaving(self) -> None:
        """Not before all launches count: another thread may have submitted one, to queue next."""
        if all(numbers for _, _, numbers in self._spanning()):
            for process in set(range(self._job.process_count)) - {self._job.process}:
                self.channel.send(process, "leaving", self._launches_with(process))
            self._has_left = True

    def break_job(self, error: BaseException) -> None:
        """Fail every spanning launch, now and later, without waiting for any other process."""
        if not self._job.failure.value:
            self._failure = HostFailure(error)
            _publish(self._job.failure, self._failure.failure)
            for launch, _, _ in self._spanning():
                self._in_flight.abort([launch], error)

    def end(self) -> None:
        """Returns when all processes have called it."""
        self._is_ending = True
        self._thread.join()

    def has_spanning_launches(self) -> bool:
        return bool(list(self._spanning()))

    def _spanning(self) -> Iterator[tuple[Launch, SpanningCommunicators, tuple[int, ...]]]:
        """The numbers are empty for a launch that is not queued yet."""
        with self._in_flight.unfinished() as launches:
            for launch in launches:
                communicators = program_of(launch).spec.communicators
                if isinstance(communicators, SpanningCommunicators):
                    yield launch, communicators, communicators.numbers(launch)

    def _serve(self) -> None:
        pause = _SHORTEST_PAUSE
        while not (self._is_ending and self._has_left and self.channel.try_to_end()):
            try:
                is_busy = self._attend(pause) or self._is_ending
            except Exception:
                logger.exception("An exception was raised on minirt's control thread.")
                is_busy = False
            pause = _SHORTEST_PAUSE if is_busy else min(pause + pause // 4, _LONGEST_PAUSE)

    def _attend(self, pause: int) -> bool:
        for kind, subject in host_messages.consume(
            host_messages.receive(self._job.host_queue, pause).address
        ):
            if kind == host_messages.FAILED:
                self._pass_on(FailedLaunch(subject))
        if self._is_leaving and not self._has_left:
            self._tell_of_leaving()
        is_busy = self.channel.poll()
        if self._aborts or self._left:
            self._apply_aborts()
        if self._fresh:
            self._diagnose()
        if self._has_left and not self._job.failure.value and not self.has_spanning_launches():
            self._discard_data()
        return is_busy

    def _pass_on(self, failed: FailedLaunch) -> None:
        launch, failure = failed.launch, failed.failure
        communicators = program_of(launch).spec.communicators
        assert isinstance(communicators, SpanningCommunicators)
        numbers, told = communicators.numbers(launch), self._told.pop(launch.address, frozenset())
        if not numbers:  # it was cancelled on its way into the queues
            host_messages.post(self._job.host_queue, host_messages.FAILED, failed.address)
            return
        error = self._in_flight.error_behind(failure, mark_seen=False)
        if not told and not any("process" in note for note in getattr(error, "__notes__", ())):
            error.add_note(f"This happened in process {self._job.process}.")
        packed, everyone = pack_error(error), told | {*communicators.others, self._job.process}
        for process in set(communicators.others) - told:
            abort = _Abort(self._job.process, numbers[process], packed, everyone, True)
            self.channel.send(process, "abort", abort)
        host_messages.free_record(failed.address)
        release_launch(launch)
        release_failure(failure, self._in_flight.state.host_queue)

    def _apply_aborts(self) -> None:
        """One for a launch that this process has not submitted yet is kept until it has."""
        peers = self._job.peers
        waiting = [
            abort for abort in self._aborts if abort.number > self._launches_with(abort.peer)
        ]
        for launch, communicators, numbers in self._spanning():
            if not numbers:
                continue
            for abort in self._aborts:
                if abort.peer in communicators.others and numbers[abort.peer] == abort.number:
                    error, was_seen = unpack_error(abort.error), abort.is_reported_elsewhere
                    if self._in_flight.abort([launch], error, was_seen=was_seen):
                        self._told[launch.address] = abort.told
            for process in self._left.intersection(communicators.others):
                if peers[process].final.value < numbers[process] and not launch.status.value:
                    name = program_of(launch).spec.name
                    self._in_flight.abort([launch], _never_launched(process, name), was_seen=False)
        self._aborts = waiting

    def _on_leaving(self, source: int, count: int) -> None:
        _publish(self._job.peers[source].final, count)
        self._left.add(source)

    def _on_status(self, source: int, status: Status) -> None:
        self._statuses[source] = status
        self._fresh.add(source)

    def _diagnose(self) -> None:
        while self._fresh:
            launch = deadlock.same_launch(self._statuses[self._fresh.pop()], self._statuses)
            told = frozenset(status.process for status in launch)
            self._fresh -= told
            if error := deadlock.fault_in(launch):
                for status in launch:
                    peer = status.others[0]
                    abort = _Abort(peer, status.numbers[peer], pack_error(error), told, False)
                    self.channel.send(status.process, "abort", abort)
                    del self._statuses[status.process]
        if error := deadlock.cycle_of_processes(self._statuses):
            self._statuses.clear()
            for process in range(self._job.process_count):
                self.channel.send(process, "broken", pack_error(error))

    def _discard_data(self) -> None:
        """What still comes is for launches that this process never made. Its senders wait."""
        status = MPI.Status()
        while message := self._data_comm.Improbe(status=status):
            message.Recv(bytearray(status.count))


def _never_launched(process: int, name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"Process {process} ended, or closed its client, without launching {name}. Every process "
        "of a mesh must make its launches: look for a call that only some processes reach."
    )
