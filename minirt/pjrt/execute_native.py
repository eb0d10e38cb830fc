"""`LoadedExecutable_Execute`, and the other slots of executables that each launch calls."""

from minirt.devices.execution.launch_native import DeviceState, Launch, LaunchPlan, result_table
from minirt.devices.execution.submit_native import (
    NO_MEMORY,
    SUBMITTED,
    THROTTLED,
    Submission,
    enqueue,
    submit,
)
from minirt.devices.memory.handles_native import Argument
from minirt.devices.memory.host_messages_native import post
from minirt.devices.memory.storage_native import OVER, Event, Storage, local_entry, release_event
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    stack,
    zero_bytes,
)
from minirt.native.language.structs import WORD, Atomic, Struct, Words
from minirt.native.threads import libc
from minirt.native.threads.wait_native import MILLISECOND, value_of, wait_plainly
from minirt.pjrt import abi
from minirt.pjrt.buffers_native import (
    Buffer,
    Device,
    new_buffer,
    release_storage,
    replace_storage,
    retain_storage_of,
)
from minirt.pjrt.events_native import await_launch, share_event
from minirt.pjrt.state_native import (
    Chore,
    Error,
    Refusal,
    Upcall,
    call_python,
    destroy_error,
    field_slot,
    native_slot,
    refuse,
    state,
)


class Output(Struct):
    element_type: int
    dims: Words
    ndim: int
    memory_kind: int


class Executable(Struct):
    """Both a `PJRT_LoadedExecutable` and its `PJRT_Executable`. Python owns the memory."""

    references: Atomic
    is_deleted: int
    plan: LaunchPlan
    spans_processes: int
    has_callbacks: int
    is_synchronous: int
    replica_count: int
    partition_count: int
    local_count: int
    devices: Words
    parameter_count: int
    parameter_bytes: Words
    donated: Words
    output_count: int
    outputs: Output


@native
def _argument(args: abi.ExecuteArgs, row: int, index: int) -> Buffer:
    return Buffer(Words(args.argument_lists[row])[index])


@native
def _check(executable: Executable, args: abi.ExecuteArgs) -> Error:
    if executable.is_deleted:
        return refuse(Refusal.DELETED_EXECUTABLE, 0)
    if (
        args.device_count != executable.local_count
        or args.device_count == 0
        or args.argument_count != executable.parameter_count
        or (args.device != 0 and args.device != executable.devices[0])
    ):
        return refuse(Refusal.WRONG_COUNTS, 0)
    for row in range(args.device_count):
        for index in range(args.argument_count):
            buffer = _argument(args, row, index)
            if (
                buffer.nbytes != executable.parameter_bytes[index]
                or buffer.memory.device != executable.devices[row]
            ):
                return refuse(Refusal.WRONG_ARGUMENT, index)
    return Error(0)


@native
def _hold_arguments(
    executable: Executable, args: abi.ExecuteArgs, arguments: Argument, tables: int
) -> Error:
    """Take a reference to each argument, so that no deletion can come before the launch's own."""
    plan, missing = executable.plan, 0
    positions = plan.local_positions if executable.spans_processes else Words(0)
    for index in range(args.argument_count):
        table = Words(tables + WORD * args.device_count * index)
        for row in range(args.device_count):
            storage = retain_storage_of(_argument(args, row, index))
            missing |= int(storage.address == 0)
            table[row] = storage.address
        arguments[index].table, arguments[index].count = table, args.device_count
        arguments[index].positions = positions
    return refuse(Refusal.DELETED_BUFFER, 0) if missing else Error(0)


@native
def _release_arguments(executable: Executable, arguments: Argument) -> None:
    for index in range(executable.parameter_count):
        for row in range(executable.local_count):
            release_storage(Storage(arguments[index].table[row]))


@native
def _follows_callback(executable: Executable, args: abi.ExecuteArgs, arguments: Argument) -> bool:
    for row in range(args.device_count):
        for index in range(args.argument_count):
            if _argument(args, row, index).follows_callback:
                storage = Storage(arguments[index].table[row])
                if value_of(storage.event.state) < OVER:
                    return True
    return executable.has_callbacks != 0


@native
def _make_outputs(executable: Executable, args: abi.ExecuteArgs, follows_callback: bool) -> Error:
    missing = 0
    for row in range(args.device_count):
        memories = Device(executable.devices[row]).memories
        for index in range(executable.output_count):
            output = executable.outputs[index]
            memory = memories[output.memory_kind]
            buffer = new_buffer(memory, output.element_type, output.dims, output.ndim)
            Words(args.output_lists[row])[index] = buffer.address
            if buffer.address:
                buffer.follows_callback = follows_callback
            else:
                missing = 1
    return refuse(Refusal.NO_MEMORY, Buffer.SIZE) if missing else Error(0)


@native
def _free_outputs(executable: Executable, args: abi.ExecuteArgs) -> None:
    for row in range(args.device_count):
        for index in range(executable.output_count):
            libc.free(Words(args.output_lists[row])[index])


@native
def _submit(plan: LaunchPlan, arguments: Argument, results: Words, submission: Submission) -> Error:
    """Make the launch, waiting while a device has too many in flight."""
    while (outcome := submit(plan, arguments, results, submission)) != SUBMITTED:
        position = submission.throttled_position
        if outcome == NO_MEMORY:
            return refuse(Refusal.NO_MEMORY, Launch.SIZE)
        if outcome == THROTTLED:
            device = DeviceState(plan.results.memory_stats[position])
            needed = device.submitted - plan.client.inflight_limit + 1
            if wait_plainly(device.completed, needed, MILLISECOND):
                continue
        error = call_python(Upcall.AWAIT_ROOM, plan.address, submission.address)
        if error.address:
            return error
    return Error(0)


@native
def _submit_on_side_stream(
    executable: Executable, arguments: Argument, results: Words, submission: Submission
) -> Error:
    loaded = Words(stack(2 * WORD))
    loaded[1] = 0
    error = call_python(Upcall.LOAD_ON_SIDE_STREAM, executable.address, loaded.address)
    if error.address == 0:
        error = _submit(LaunchPlan(loaded[0]), arguments, results, submission)
    if loaded[1]:
        Words(loaded[1])[0] = 0  # the claim's `is_launching`
    return error


@native
def _prepare(executable: Executable, args: abi.ExecuteArgs, submission: Submission) -> Error:
    """Make the output buffers and a pending launch, or neither."""
    count, output_count = args.argument_count, executable.output_count
    nbytes = (count + 1) * Argument.SIZE + WORD * (output_count + count * args.device_count)
    arguments = Argument(libc.malloc(nbytes))
    if arguments.address == 0:
        return refuse(Refusal.NO_MEMORY, nbytes)
    results = Words(arguments[count + 1].address)
    for index in range(output_count):
        results[index] = arguments[count].address  # unread: the event leads to all results
    error = _hold_arguments(executable, args, arguments, results.address + WORD * output_count)
    if error.address == 0:
        follows_callback = _follows_callback(executable, args, arguments)
        error = _make_outputs(executable, args, follows_callback)
        if error.address == 0:
            if follows_callback and not executable.spans_processes:
                error = _submit_on_side_stream(executable, arguments, results, submission)
            else:
                error = _submit(executable.plan, arguments, results, submission)
        if error.address:
            _free_outputs(executable, args)
    _release_arguments(executable, arguments)
    libc.free(arguments.address)
    return error


@native
def _may_donate(options: abi.ExecuteOptions, index: int) -> bool:
    for other in range(options.non_donatable_count):
        if options.non_donatable[other] == index:
            return False
    return True


@native
def _donate(executable: Executable, args: abi.ExecuteArgs) -> None:
    """A device writes to an argument in place if the launch has the only reference to it."""
    for index in range(args.argument_count):
        if executable.donated[index] and _may_donate(args.options, index):
            for row in range(args.device_count):
                replace_storage(_argument(args, row, index), Storage(0))


@native
def _hand_out(executable: Executable, args: abi.ExecuteArgs, launch: Launch) -> None:
    """Pass on the caller's references to the launch's results, and share its event."""
    event, first = launch.event, local_entry(launch.plan.results, 0)
    for index in range(executable.output_count):
        storages = result_table(launch, index)
        for row in range(args.device_count):
            Buffer(Words(args.output_lists[row])[index]).storage = Storage(storages[first + row])
        if first:
            release_storage(Storage(storages[0]))
    wanted = args.device_count if args.events.address else 0
    fetch_add_relaxed(event.references, wanted)
    for row in range(wanted):
        args.events[row] = event.address


@native
def _run_to_the_end(executable: Executable, args: abi.ExecuteArgs, submission: Submission) -> Error:
    """A caller that gets an error takes no outputs or events."""
    event = Event(share_event(submission.pending.event))
    enqueue(submission)
    error, references = await_launch(event, submission.has_donated), 1
    if error.address:
        for row in range(args.device_count):
            for index in range(executable.output_count):
                release_storage(Buffer(Words(args.output_lists[row])[index]).storage)
        _free_outputs(executable, args)
        references += args.device_count if args.events.address else 0
    release_event(event, references, Atomic(state().host_queue))
    return error


@native_slot("LoadedExecutable_Execute")
def _execute(args: abi.ExecuteArgs) -> Error:
    executable, submission = Executable(args.handle), Submission(stack(Submission.SIZE))
    zero_bytes(submission.address, Submission.SIZE)
    submission.launch_id, submission.donated = args.options.launch_id, executable.donated
    error = _check(executable, args)
    if error.address == 0:
        error = _prepare(executable, args, submission)
    if error.address:
        return error
    launch = submission.pending
    _donate(executable, args)
    _hand_out(executable, args, launch)
    if executable.has_callbacks:  # without them, the launch fails at its first call
        context, words = args.options.context, Words(stack(2 * WORD))
        words[0], words[1] = launch.address, context.user_data if context.address else 0
        destroy_error(call_python(Upcall.ATTACH_CALLBACKS, executable.address, words.address))
    if executable.is_synchronous:
        return _run_to_the_end(executable, args, submission)
    enqueue(submission)
    return Error(0)


@native_slot("ExecuteContext_Create")
def _create_context(args: abi.HandleArgs) -> Error:
    args.handle = libc.malloc(abi.ExecuteContext.SIZE)
    if args.handle == 0:
        return refuse(Refusal.NO_MEMORY, abi.ExecuteContext.SIZE)
    abi.ExecuteContext(args.handle).user_data = 0
    return Error(0)


@native_slot("FFI_UserData_Add")
def _add_user_data(args: abi.UserDataArgs) -> Error:
    abi.ExecuteContext(args.handle).user_data = args.data
    return Error(0)


@native_slot("ExecuteContext_Destroy")
def _destroy_context(args: abi.HandleArgs) -> Error:
    libc.free(args.handle)
    return Error(0)


@native_slot("LoadedExecutable_GetExecutable")
def _get_executable(args: abi.WordQuery) -> Error:
    fetch_add_relaxed(Executable(args.handle).references, 1)
    args.answer = args.handle
    return Error(0)


@native_slot("LoadedExecutable_Delete")
def _delete_executable(args: abi.HandleArgs) -> Error:
    Executable(args.handle).is_deleted = 1
    return Error(0)


@native_slot("Executable_Destroy", "LoadedExecutable_Destroy")
def _destroy_executable(args: abi.HandleArgs) -> Error:
    if args.handle != 0 and fetch_add_acq_rel(Executable(args.handle).references, -1) == 1:
        post(state().chores, Chore.FORGET_HANDLE, args.handle)
    return Error(0)


field_slot("Executable_NumReplicas", abi.WordQuery, Executable.FIELDS["replica_count"])
field_slot("Executable_NumPartitions", abi.WordQuery, Executable.FIELDS["partition_count"])
field_slot("Executable_NumOutputs", abi.WordQuery, Executable.FIELDS["output_count"])
field_slot("LoadedExecutable_IsDeleted", abi.BoolQuery, Executable.FIELDS["is_deleted"])
