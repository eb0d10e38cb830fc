"""Programs whose entry is one `parallel_for`, with chunks in Python or in native code."""

import ctypes
import threading

from support import wait_until

from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.launcher import LaunchOptions
from minirt.devices.execution.loaded_program import Needs, ProgramSpec
from minirt.devices.execution.parallel_native import Chunk, Workspace, parallel_for, scratch
from minirt.native.language.functions import CompilationUnit
from minirt.native.language.intrinsics import fetch_add_relaxed
from minirt.native.language.structs import WORD, Arena, Atomic, Struct, Words
from minirt.native.threads import libc
from minirt.native.threads.workers_native import spare_cores

UNIT = CompilationUnit()
PythonChunk = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class Request(Struct):
    function: Chunk
    chunks: int
    repeats: int
    steps: int
    counts: Words
    environment: int
    code: int
    flags: int


@UNIT.function
def entry(task: Task, arguments: Words, exception: Words) -> int:
    request = Request(task.launch.plan.program_data)[task.position]
    if request.environment:
        libc.fesetenv(request.environment)
    for _ in range(request.repeats):
        request.code |= parallel_for(request.function, request.address, request.chunks)
    request.flags = libc.fetestexcept(libc.FE_ALL_EXCEPT)
    return 0


@UNIT.function
def count(arguments: int, chunk: int, workspace: Workspace) -> int:
    """Fails if another thread writes to its scratch memory."""
    request = Request(arguments)
    length = request.steps * (1 + chunk % 3)
    memory = Words(scratch(workspace, WORD * length))
    state = chunk
    for index in range(length):
        memory[index] = state = state * 6364136223846793005 + 1
    state = chunk
    for index in range(length):
        state = state * 6364136223846793005 + 1
        if memory[index] != state:
            return 1
    fetch_add_relaxed(Atomic(request.counts.address + WORD * chunk), 1)
    return memory.address & 63


@UNIT.function
def count_in_inner_loop(arguments: int, chunk: int, workspace: Workspace) -> int:
    memory = Words(scratch(workspace, WORD))
    memory[0] = chunk
    return parallel_for(Chunk.of(count), arguments, Request(arguments).chunks) | memory[0] - chunk


@UNIT.function
def devices_awake() -> int:
    return -spare_cores(0)


def meeting(parties, action=lambda chunk: 0):
    """A chunk that returns only once `parties` threads have each begun one."""
    seen, all_came = set(), threading.Event()

    def chunk(index):
        seen.add(threading.get_native_id())
        if len(seen) >= parties:
            all_came.set()
        return action(index) if all_came.wait(30) else -1

    return chunk


def run(client, function, chunks, *, devices=1, beside=0, needs=Needs.NOTHING, **fields):
    """Returns each device's `Request`. It starts when at most `beside` devices are awake."""
    arena = Arena()
    first = Request(arena.allocate(devices * Request.SIZE))
    requests = [first[index] for index in range(devices)]
    callback = None if hasattr(function, "address") else PythonChunk(lambda _, i, __: function(i))
    address = ctypes.cast(callback, ctypes.c_void_p).value if callback else function.address
    for request in requests:
        request.arena, request.counts = arena, arena.words([0] * max(chunks, 1))
        for name, value in {"function": address, "chunks": chunks, "repeats": 1, **fields}.items():
            setattr(request, name, value)
    spec = ProgramSpec("loop", entry.address, 0, [], data=(first, arena), needs=needs)
    scheduler = client.scheduler
    event = EventHandle(scheduler.in_flight)
    launcher = scheduler.load(spec, range(devices))
    wait_until(lambda: devices_awake() <= beside)
    launcher.launch([], LaunchOptions(event))
    scheduler.in_flight.wait(event.event)
    return requests
