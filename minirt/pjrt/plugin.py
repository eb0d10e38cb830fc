"""`Plugin`: the table of slots and its chain of extensions, for one client."""

import atexit
import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Sequence

from minirt import errors
from minirt.client import Client
from minirt.collectives import calls
from minirt.core.collector import for_ever
from minirt.devices.memory.failures import HostFailure
from minirt.devices.memory.storage_native import OVER, announce
from minirt.native.language.functions import CORE
from minirt.native.language.structs import WORD, Words
from minirt.native.loader import object_code
from minirt.pjrt import abi, element_types, layouts_native, slot_order, state_native, upcalls
from minirt.pjrt.devices import ClientHandle
from minirt.pjrt.executables import COMPILING_SLOTS, Compiler, finish_compilations
from minirt.pjrt.python_calls import c_function, new_error
from minirt.pjrt.slots import PYTHON_SLOTS, Attributes, Handle, slot
from minirt.pjrt.state_native import NATIVE_SLOTS, PJRT, Error, UpcallFunction, state

for _module in ("buffers", "profiler"):  # like those above, they declare their slots
    importlib.import_module(f"minirt.pjrt.{_module}")


class Plugin(Handle):
    """`api` is the address of a `PJRT_Api`. A process has one plugin, which is never freed."""

    def __init__(self, client: Client, compiler: Compiler, attributes: Attributes) -> None:
        if state().last_resort.address:
            raise errors.AlreadyExistsError("This process has a PJRT plugin already.")
        super().__init__()
        for unit in (CORE, PJRT):
            unit.start()
        if CORE.is_compiling() and client.device_count() > 1:
            # This thread would only wait now, and nearly every sharded program needs it.
            object_code.prepare([calls.all_reduce.symbol])
        client.scheduler.start()
        self.client = client
        self._client_handle = ClientHandle(client, compiler)
        self._attributes = attributes
        self._declare_slots()
        self._set_up_state()
        self.api = self._make_api()
        for_ever(self)
        atexit.register(finish_compilations)
        self._start_chores()
        os.register_at_fork(after_in_child=self._in_forked_child)

    def _start_chores(self) -> None:
        arguments = [self.client.scheduler.in_flight]
        threading.Thread(None, upcalls.do_chores, "minirt pjrt", arguments, daemon=True).start()

    def _in_forked_child(self) -> None:
        """The pending results have failed here, which their subscribers must still be told."""
        state_native.initialize()
        if state().chores.value > 1:
            self._start_chores()

    def _declare_slots(self) -> None:
        @slot("Plugin_Attributes")
        def attributes(args: abi.PluginAttributesArgs) -> None:
            args.attributes = self.keep_attributes(self._attributes)
            args.count = len(self._attributes)

        @slot("Client_Create")
        def create_client(args: abi.ClientCreateArgs) -> None:
            options = (args.options[index] for index in range(args.option_count))
            self._check_options(
                {ctypes.string_at(x.name, x.name_size).decode(): x.value for x in options}
            )
            args.client = self._client_handle.address

    def _check_options(self, options: dict[str, int]) -> None:
        """The client exists already, so the caller can only confirm its place in the job."""
        if unknown := options.keys() - {"node_id", "num_nodes", "partition_index"}:
            raise errors.InvalidArgumentError(
                f"The client exists already, so it cannot take the option {min(unknown)!r}. Give "
                "options to minirt.Client."
            )
        index = self.client.process_index
        count = len({device.process_index for device in self.client.devices()})
        given = options.get("node_id", index), options.get("num_nodes", count)
        if given != (index, count):
            raise errors.FailedPreconditionError(
                f"jax.distributed.initialize made this process number {given[0]} of {given[1]}, "
                f"but for MPI and minirt it is number {index} of {count}. Start all processes with "
                "one mpiexec, and call jax.distributed.initialize() with no arguments, before "
                "minirt.jax.install() or any other use of minirt."
            )

    def _set_up_state(self) -> None:
        shared, in_flight = state(), self.client.scheduler.in_flight
        state_native.initialize()
        shared.host_queue = in_flight.state.host_queue.address
        shared.item_sizes = self.arena.words(
            element_types.DTYPES[number].itemsize if number in element_types.DTYPES else 0
            for number in range(element_types.COUNT)
        )
        texts = [(self.keep(text), len(text)) for text in layouts_native.TEXTS]
        shared.layout_texts = self.arena.words(word for pair in texts for word in pair)
        shared.no_deleter = state_native.do_nothing.address
        self._deleted = HostFailure(errors.DeletedError("Buffer has been deleted or donated."))
        shared.deleted.failure = self._deleted.struct
        for event in (shared.ready, shared.deleted):
            event.references.value = 1
            announce(event.state, OVER)
        methods = state_native.destroy_error, state_native.error_message, state_native.error_code
        addresses = [method.address for method in (*methods, state_native.do_nothing)]
        shared.error_vtable = self.keep_words(
            [WORD * (3 + len(addresses)), Error.SIZE, 0, *addresses]
        )
        shared.last_resort = new_error(
            errors.Error("Python is exiting, or out of memory.", code=errors.StatusCode.UNAVAILABLE)
        )
        answer = functools.partial(upcalls.answer, self._client_handle)
        shared.upcall = UpcallFunction(c_function(answer, 3, upcalls.is_wait))

    def _slot_address(self, name: str) -> int:
        if name in NATIVE_SLOTS:
            return NATIVE_SLOTS[name].address
        function = PYTHON_SLOTS.get(name) or functools.partial(_missing, name)
        return c_function(function, 1, lambda _: name in COMPILING_SLOTS)

    def _table(self, header_bytes: int, entries: Sequence[int]) -> int:
        """A struct that starts with its size, and ends with `entries`."""
        nbytes = header_bytes + WORD * len(entries)
        table = Words(self.arena.allocate(nbytes))
        table[0] = nbytes
        for index, entry in enumerate(entries, header_bytes // WORD):
            table[index] = entry
        return table.address

    def _make_api(self) -> int:
        def slots(names: Sequence[str]) -> list[int]:
            return [self._slot_address(name) for name in names]

        contents = {kind: slots(names) for kind, names in slot_order.EXTENSIONS.items()}
        profiler_api = self._table(abi.Extensible.SIZE, slots(slot_order.PROFILER_API))
        contents[slot_order.PROFILER_EXTENSION] = [profiler_api, 0]
        api = abi.Api(self._table(abi.Api.SIZE, slots(slot_order.API)))
        api.version.struct_size = abi.Version.SIZE
        api.version.major, api.version.minor = slot_order.VERSION
        for kind, entries in contents.items():
            extension = abi.Extension(self._table(abi.Extension.SIZE, entries))
            extension.type, extension.next = kind, api.extension_start
            api.extension_start = extension.address
        return api.address


def _missing(name: str, _: int) -> None:
    raise errors.UnimplementedError(f"minirt does not implement PJRT_{name}.")
