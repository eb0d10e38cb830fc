"""The shared-memory rendezvous itself, driven by small native programs with no kernel around it."""

import numpy as np
import pytest
from support import wait_until

import minirt as mrt
from minirt.collectives import progress
from minirt.collectives.communicator import CommunicatorSet
from minirt.collectives.communicator_native import EVERYONE, Member, begin, log_word
from minirt.collectives.groups.resolve import group_key
from minirt.collectives.ops import BARRIER
from minirt.collectives.transport import shared_memory_native as memory
from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.launcher import LaunchOptions
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import fetch_add_relaxed, load_acquire
from minirt.native.language.structs import WORD, Arena, Atomic, Struct, Words
from minirt.native.threads import libc

WHOLE_GROUP, ZERO_COPY, NEIGHBOURS = range(3)
ROUNDS = 2000


class Trial(Struct):
    kind: int
    odd_one: int
    """The rank that logs another word in the last round, or -1."""
    words_read: Atomic
    wrong_words: Atomic
    last_arrivals: Atomic
    own_memory: Words


@native
def length_of(call: int) -> int:
    return 1 + call * 7 % 40  # in the mailbox's own line, and staged


@native
def fill(words: Words, call: int, rank: int) -> None:
    for index in range(length_of(call)):
        words[index] = call * 1000 + rank + index


@native
def check(trial: Trial, member: Member, rank: int) -> None:
    words = Words(memory.mailbox_of(member, rank).body)
    words = Words(words[0]) if trial.kind == ZERO_COPY else words
    for index in range(length_of(member.calls)):
        if words[index] != member.calls * 1000 + rank + index:
            fetch_add_relaxed(trial.wrong_words, 1)
    fetch_add_relaxed(trial.words_read, length_of(member.calls))


@native
def with_neighbours(trial: Trial, member: Member) -> bool:
    """The partners change with every call, so a mailbox's last readers are often not heard from."""
    distance = 1 + member.calls * member.calls % 7
    source, target = (member.rank - distance) % member.size, (member.rank + distance) % member.size
    if not memory.next_neighbour_mailbox(member, source, target):
        return False
    fill(Words(memory.reserve(member, WORD * length_of(member.calls))), member.calls, member.rank)
    memory.publish(member)
    succeeded = memory.wait_for_partners(member, source, target)
    if succeeded:
        check(trial, member, source)
    return memory.leave(member, succeeded, target)


@native
def with_everyone(trial: Trial, member: Member) -> bool:
    memory.next_mailbox(member, memory.WHOLE_GROUP)
    words = Words(memory.reserve(member, WORD * length_of(member.calls)))
    if trial.kind == ZERO_COPY:  # the same memory in every call, which only `leave` protects
        words[0], member.is_zero_copy = trial.own_memory.address + 64 * WORD * member.rank, 1
        words = Words(words[0])
    fill(words, member.calls, member.rank)
    outcome = memory.arrive(member)
    if outcome == memory.LAST:
        fetch_add_relaxed(trial.last_arrivals, 1)
        memory.release(member)
    for rank in range(member.size if outcome != memory.FAILED else 0):
        check(trial, member, rank)
    return memory.leave(member, outcome != memory.FAILED, EVERYONE)


@exported
def entry(task: Task, arguments: Words, exception: Words) -> int:
    trial = Trial(task.launch.plan.program_data)
    for _ in range(ROUNDS):
        member = begin(0, BARRIER)
        if member.address == 0:
            break
        if member.calls == ROUNDS and member.rank == trial.odd_one:
            log_word(member, 1)
        if not (
            with_neighbours(trial, member)
            if trial.kind == NEIGHBOURS
            else with_everyone(trial, member)
        ):
            break
    return 0


def launch_and_wait(client, size, program, data):
    ids = tuple(range(size))
    communicators = CommunicatorSet([group_key(None, None, False)], {"x": size}, ids)
    spec = ProgramSpec("trial", program.address, 0, [], communicators, data)
    event = EventHandle(client.scheduler.in_flight)
    client.scheduler.load(spec, ids, 0).launch([], LaunchOptions(event))
    client.scheduler.in_flight.wait(event.event)


def run(client, size, kind, odd_one=-1):
    arena = Arena()
    trial = Trial(arena.allocate(Trial.SIZE))
    trial.kind, trial.odd_one, trial.own_memory = kind, odd_one, arena.words([0] * 64 * size)
    launch_and_wait(client, size, entry, (trial, arena))
    return trial.words_read.value, trial.wrong_words.value, trial.last_arrivals.value


@pytest.mark.parametrize("size", [2, 5, memory.SMALL_GROUP + 3])
@pytest.mark.parametrize("kind", [WHOLE_GROUP, ZERO_COPY, NEIGHBOURS])
def test_every_reader_sees_the_message_of_its_own_call(client, size, kind):
    read, wrong, last_arrivals = run(client, size, kind)
    words = (1 + np.arange(1, ROUNDS + 1) * 7 % 40).sum()
    assert (read, wrong) == (words * size * (1 if kind == NEIGHBOURS else size), 0)
    if kind != NEIGHBOURS and size > memory.SMALL_GROUP:
        assert last_arrivals == ROUNDS


@pytest.mark.parametrize("size", [2, memory.SMALL_GROUP + 3])
@pytest.mark.parametrize("kind", [WHOLE_GROUP, ZERO_COPY, NEIGHBOURS])
def test_another_signature_ends_every_wait(client, size, kind):
    with pytest.raises(mrt.CollectiveMismatchError, match=f"device 1, call {ROUNDS}"):
        run(client, size, kind, odd_one=1)


class Pace(Struct):
    stage: Atomic
    """From 1, rank 1 may make its first call. From 2, both may arrive at their second."""


@exported
def two_paced_barriers(task: Task, arguments: Words, exception: Words) -> int:
    pace = Pace(task.launch.plan.program_data)
    for call in range(2):
        member = begin(0, BARRIER)
        if member.address == 0:
            break
        memory.next_mailbox(member, memory.WHOLE_GROUP)
        while load_acquire(pace.stage) < (2 if call else member.rank):
            libc.sched_yield()
        memory.leave(member, memory.rendezvous(member), EVERYONE)
    return 0


def test_a_member_may_begin_its_next_call_while_the_watchdog_looks(monkeypatch):
    arena, long_wait_of = Arena(), progress.long_wait_of
    pace = Pace(arena.allocate(Pace.SIZE))

    def look_slowly(member):
        call = long_wait_of(member)
        if pace.stage.value:
            pace.stage.value = 2
        elif call:
            mailbox, pace.stage.value = member.mailbox, 1
            wait_until(lambda: member.mailbox != mailbox)
        return call

    monkeypatch.setattr(progress, "long_wait_of", look_slowly)
    with mrt.Client(2) as client:
        try:
            launch_and_wait(client, 2, two_paced_barriers, (pace, arena))
        finally:
            pace.stage.value = 2
