"""A kernel as a function of global arrays: what `shard_map`, `pmap` and `kernel` share."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays import array
from minirt.arrays.array import Array
from minirt.arrays.device_put import place
from minirt.arrays.host_exchange import gather_bytes
from minirt.compile.executables.execution import (
    Execution,
    RecvCallbacks,
    SendCallbacks,
    checked_options,
)
from minirt.compile.kernels.interpreter.interpretation import Interpretation
from minirt.compile.kernels.interpreter.python_program import PythonProgram
from minirt.compile.kernels.kernel import Kernel
from minirt.compile.program import Program
from minirt.core import tree_util
from minirt.core.caching import BoundedCache
from minirt.core.dtypes import KERNEL_DTYPES, AbstractValue, check_kernel_dtype, host_array
from minirt.core.python_code import Wrapper
from minirt.core.tree_util import Tree
from minirt.core.validation import as_int64
from minirt.devices.buffer import Buffer
from minirt.devices.execution.handles import DeviceValue, EventHandle, ShardedStorage
from minirt.devices.execution.launcher import (
    PACK_NUMBER,
    LaunchArgument,
    Launcher,
    LaunchOptions,
    PythonTask,
    pack_scalar,
)
from minirt.errors import InvalidArgumentError, UnimplementedError
from minirt.sharding.current_mesh import current
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType
from minirt.transforms import process_parts
from minirt.transforms.binding import Binder, can_be_static
from minirt.transforms.loading import Parameter, Placement, result_types, spec_on_mesh
from minirt.transforms.transformed import Transformed

Leaf = Array | Buffer | np.ndarray

_MOST_ENTRIES = 256


@dataclasses.dataclass(frozen=True, slots=True)
class _Entry:
    """All that calls with one nesting and the same types of arguments share."""

    mesh: Mesh
    program: Program
    launcher: Launcher
    parameters: Sequence[Parameter]
    donated: Sequence[bool]
    """For each parameter, or empty if none is."""
    is_direct: bool
    """Whether the arguments can go into the launch as they are, with no option but donation."""
    result_types: Sequence[ArrayType]
    is_flat: bool
    """Whether the kernel returns a plain tuple of arrays and numbers."""
    only_result: ArrayType | None
    """If it returns just one."""
    own_mesh: Mesh | None = None
    """If the arguments and results lie on this process's part of `mesh` only: that part."""

    def results(self, storages: list[ShardedStorage]) -> Tree:
        arrays = map(array.from_storage, storages, self.result_types)
        return (
            tuple(arrays) if self.is_flat else tree_util.restore(self.program.result_tree, arrays)
        )


_Cache = BoundedCache[Hashable, _Entry]


class SpmdFunction(Transformed):
    """Calling it launches the kernel on every device of a mesh, and returns at once."""

    _follows_current_mesh = False

    def __init__(
        self,
        function: Callable[..., object],
        *,
        out_shapes: Tree = None,
        donate_argnums: int | Sequence[int] = (),
        static_argnums: int | Sequence[int] = (),
        static_argnames: str | Sequence[str] = (),
        check_vma: bool = True,
        check_rep: bool = True,
        **compile_options: object,
    ) -> None:
        self.function = function
        self._compile_options = compile_options
        self._kernel = Kernel(function, compile_options)
        self._binder = Binder(self._kernel.source, static_argnums, static_argnames, donate_argnums)
        self._out_shapes = out_shapes
        self._check_vma = check_vma and check_rep  # the second is JAX's older name
        self._has_fast_path = not self._binder.has_statics and out_shapes is None
        functools.update_wrapper(self, self._kernel.source.function, updated=())
        # Each client owns its cache of this function, so that the function keeps no client alive.
        self._latest_cache: Callable[[], _Cache | None] = type(None)

    @property
    def is_interpreted(self) -> bool:
        return self._kernel.source.is_interpreted

    def _place_arguments(
        self, tree: tuple[object, ...], leaves: list[Leaf], trace_mesh: Mesh | None = None
    ) -> tuple[Mesh, list[Placement]]:
        """The mesh for this call, and the placement of each leaf."""
        raise NotImplementedError

    def _place_results(self, mesh: Mesh, tree: Tree) -> list[Placement]:
        raise NotImplementedError

    def _specs_of(self, call: tuple[object, ...]) -> Tree:
        """`in_specs` or `in_axes` for this call. None stands for a value that is left whole."""
        raise NotImplementedError

    def _with_implicit_statics(self, call: tuple[object, ...]) -> tuple[object, ...]:
        if not any(map(can_be_static, call)):
            return call
        # Until it is known which are static, the specs must have an entry for each.
        specs = self._specs_of(call)
        entries = specs if type(specs) is tuple else [specs] * len(call)
        whole = [index for index, entry in enumerate(entries) if entry is None]
        return self._binder.with_statics(call, lambda i: i in whole and can_be_static(call[i]))

    def _launch_mesh(self, mesh: Mesh, program: Program) -> Mesh:
        """The devices that run the program, if the arguments lie on `mesh`."""
        return mesh

    def _context(self, args: tuple[object, ...], leaves: list[Leaf]) -> Hashable:
        """What decides the placements besides the arguments' types."""
        return current.mesh if self._follows_current_mesh else None

    def __call__(self, *args: Tree, **kwargs: object) -> Tree:
        if kwargs or not self._has_fast_path:
            args = self._binder.bind(args, kwargs)
            if not self._has_fast_path or type(args) is not tuple:
                return self._call(args)
        # The fast path, for arrays and numbers: it makes the key that `_entry_for` would.
        key: tuple[object, ...] = (current.mesh if self._follows_current_mesh else None,)
        arguments: list[LaunchArgument] = []
        for arg in args:
            kind = type(arg)
            if kind is Array:
                # If it is no view and awaits no write, its base saves the slower properties.
                holder = arg._base
                if (
                    not (holder and holder.storage)
                    or holder.is_written
                    or arg._data is not arg._root
                ):
                    holder = arg
                if (storage := holder.storage) is None:
                    break
                key += kind, holder.array_type
                arguments.append(storage)
            elif kind in PACK_NUMBER and (kind is not int or arg.bit_length() < 64):
                key += kind, None
                arguments.append(PACK_NUMBER[kind](arg))
            else:
                break
        else:
            cache = self._latest_cache()
            if cache and (entry := cache.get(key)) and entry.is_direct:
                # A reference left here would keep a donated block from being reused.
                options = holder = storage = None
                if entry.donated:
                    options = LaunchOptions(
                        donated=entry.donated, donors=_donors(entry, args, args)
                    )
                results = entry.launcher.launch(arguments, options)
                only = entry.only_result
                return (
                    array.from_storage(results[0], only, None) if only else entry.results(results)
                )
        arguments.clear()
        holder = storage = None
        return self._call(args)

    def _call(self, args: tuple[object, ...]) -> Tree:
        def run() -> Tree:
            return self._launch(*self._entry_for(args, 0), LaunchOptions())()

        if self._out_shapes is None:
            return run()
        from minirt.transforms import traced_kernels  # Other kernels do without the slow import.

        args = self._with_implicit_statics(args)
        if not traced_kernels.is_tracing():
            return traced_kernels.check_results(
                self._kernel.source.name, self._out_shapes, args, run
            )
        return traced_kernels.call_in_trace(
            self._kernel,
            args,
            self._out_shapes,
            self._place_arguments,
            self._place_results,
            self._binder.donated,
            self._check_vma,
            is_alone=isinstance(self, Wrapper),
        )

    def launch(
        self,
        *args: object,
        launch_id: int = 0,
        stream_id: int = 0,
        send_callbacks: SendCallbacks | None = None,
        recv_callbacks: RecvCallbacks | None = None,
    ) -> Execution[Tree]:
        """A call with the options of `Executable.execute`. Its `outputs` are the call's results."""
        entry, given, placed = self._entry_for(
            self._binder.bind(args, {}), as_int64(stream_id, "stream_id")
        )
        devices = entry.mesh.flat_devices
        options = checked_options(devices, launch_id, send_callbacks, recv_callbacks)
        outputs = functools.cache(self._launch(entry, given, placed, options))
        return Execution(options, outputs, devices[0])

    def _entry_for(
        self, args: tuple[object, ...], stream: int
    ) -> tuple[_Entry, list[Leaf], list[Array | np.ndarray]]:
        """Returns the leaves too: as they were given, and put in place."""
        args = self._with_implicit_statics(args)
        given, types = self._flatten(args)
        key = self._context(args, given), *types, *([stream] if stream else [])
        cache = self._latest_cache()
        if cache and (entry := cache.get(key)):
            return entry, given, list(map(_in_place, given, entry.parameters))

        tree = tree_util.normalize(args)
        mesh, placements = self._place_arguments(tree, given)
        parameters = list(map(_parameter, self._binder.paths(tree), placements, given))
        donated = self._binder.donated(tree)
        placed = list(map(_in_place, given, parameters))

        def make() -> _Entry:
            values = [
                AbstractValue(
                    leaf.dtype,
                    leaf.ndim - (placements[index].unit_dim >= 0),
                    donated[index],
                    is_weak=types[2 * index] in (bool, int, float, complex),
                )
                for index, leaf in enumerate(given)
            ]
            program = self._kernel.program(tree_util.unflatten(tree, values))
            whole = self._launch_mesh(mesh, program)
            results = program.result_tree
            outputs = result_types(program, self._place_results(whole, results))
            spec = spec_on_mesh(program, whole, parameters, outputs, self._check_vma)
            launcher = mesh.client.scheduler.load(spec, whole.flat_ids, stream)
            needs_options = isinstance(program, PythonProgram) or whole != mesh
            is_direct = not needs_options and all(map(operator.is_, given, placed))
            return _Entry(
                whole,
                program,
                launcher,
                parameters,
                donated if any(donated) else (),
                is_direct,
                outputs,
                type(results) is tuple and all(type(each) is AbstractValue for each in results),
                outputs[0] if type(results) is AbstractValue else None,
                None if whole == mesh else mesh,
            )

        cache = mesh.client.dispatch_caches.setdefault(self, _Cache(_MOST_ENTRIES))
        self._latest_cache = weakref.ref(cache)
        return cache.lookup(key, make), given, placed

    def _flatten(self, args: tuple[object, ...]) -> tuple[list[Leaf], list[object]]:
        """The leaves as arrays, and a key with two items for each and then any nesting."""
        leaves, nesting = tree_util.flatten(args)
        types: list[object] = []
        for index, leaf in enumerate(leaves):
            kind = type(leaf)
            if kind in PACK_NUMBER and (kind is not int or leaf.bit_length() < 64):
                leaves[index] = np.asarray(leaf)
                types += kind, None
                continue
            if not _is_plain(leaf):
                name = self._binder.paths(tree_util.normalize(args))[index]
                leaf = leaves[index] = _checked(leaf, f"{name} of {self._kernel.source.name}")
            if isinstance(leaf, Array):
                types += kind, leaf.array_type
            else:
                origin = leaf.device if kind is Buffer else kind if kind is complex else np.ndarray
                types += origin, (leaf.dtype, leaf.ndim)
        is_flat = type(args) is tuple and len(nesting) == len(leaves) + 1
        return leaves, types if is_flat else [*types, nesting]

    def _launch(
        self,
        entry: _Entry,
        given: list[Leaf],
        placed: list[Array | np.ndarray],
        options: LaunchOptions,
    ) -> Callable[[], Tree]:
        """Returns what gives the results. For an interpreted kernel, that waits for them."""
        if entry.donated:
            options.donated, options.donors = entry.donated, _donors(entry, given, placed)
        options.python_task = task = entry.program.python_task()
        arguments: list[LaunchArgument] = [
            value.live_storage(parameter.name) if isinstance(value, Array) else pack_scalar(value)
            for value, parameter in zip(placed, entry.parameters, strict=True)
        ]
        own = entry.launcher.loaded.local_positions
        if entry.own_mesh:
            arguments = [process_parts.widened(each, own) for each in arguments]
        if not isinstance(task, Interpretation):
            results = entry.results(entry.launcher.launch(arguments, options))
            results = process_parts.narrowed(results, entry.own_mesh, own)
            return lambda: results
        event = options.event = options.event or EventHandle(entry.launcher.in_flight)
        entry.launcher.launch(arguments, options)
        finish = functools.partial(self._interpreted_results, entry, task, event)
        return lambda: process_parts.narrowed(finish(), entry.own_mesh, own)

    def _interpreted_results(self, entry: _Entry, task: Interpretation, event: EventHandle) -> Tree:
        """What the kernel returned, through a second launch that makes the usual checks."""
        event.in_flight.wait(event.event)
        if not task.returned:
            raise UnimplementedError(
                "An interpreted kernel's results cannot be known in a process that has no device "
                "in its mesh. Call it in the mesh's processes only."
            )
        mesh, name = entry.mesh, entry.program.name
        scheduler = mesh.client.scheduler
        if len(task.returned) == mesh.size:
            tree, blocks = task.results()
        else:
            tree, blocks = task.results(
                lambda own: gather_bytes(scheduler, own, name, mesh.flat_ids)
            )
        program = PythonProgram(name, entry.program.identity, 0, tree)
        outputs = result_types(program, self._place_results(mesh, tree))
        spec = spec_on_mesh(program, mesh, (), outputs, self._check_vma)
        options = LaunchOptions(python_task=PythonTask(lambda position, _: blocks[position]))
        storages = scheduler.load(spec, mesh.flat_ids, entry.launcher.loaded.stream).launch(
            [], options
        )
        return tree_util.restore(tree, map(array.from_storage, storages, outputs))

    def __repr__(self) -> str:
        return f"<minirt kernel {self._kernel.source.name}>"


def _is_plain(leaf: object) -> bool:
    """Whether `_checked` would return it as it is."""
    if isinstance(leaf, Array):
        return not leaf.is_deleted() and leaf.dtype in KERNEL_DTYPES
    return type(leaf) is np.ndarray and leaf.dtype in KERNEL_DTYPES


def _checked(leaf: object, what: str) -> Leaf:
    if isinstance(leaf, Array | Buffer):
        leaf.live_storage(what)
    else:
        leaf = host_array(leaf, what)
    check_kernel_dtype(leaf.dtype, what)
    return leaf


def _parameter(name: str, placement: Placement, leaf: Leaf) -> Parameter:
    tiling = placement.sharding.tiling(leaf.ndim, name)
    is_scalar = isinstance(leaf, np.ndarray) and leaf.ndim == 0
    return Parameter(name, placement, None if is_scalar else tiling)


def _in_place(leaf: Any, parameter: Parameter) -> Array | np.ndarray:
    """The leaf as an `Array` laid out as the kernel needs it, or as a scalar."""
    if parameter.tiling is None:
        return leaf
    if isinstance(leaf, Array) and leaf.array_type.tiling.places_alike(parameter.tiling):
        unit_dim = parameter.placement.unit_dim
        if unit_dim in (-1, leaf.array_type.unit_dim) or set(leaf.block_sizes(unit_dim)) == {1}:
            return leaf
    return place(leaf, parameter.placement.sharding, parameter.name)


def _donors(entry: _Entry, given: Sequence[Leaf], placed: Sequence[Leaf]) -> list[DeviceValue]:
    """The donated arrays, and the copies that were made to put them in place."""
    first_names: dict[int, str] = {}
    donors: list[DeviceValue] = []
    for index, parameter in enumerate(entry.parameters):
        if not entry.donated[index]:
            continue
        leaf, name = given[index], parameter.name
        if isinstance(leaf, DeviceValue) and first_names.setdefault(id(leaf), name) != name:
            raise InvalidArgumentError(
                f"{first_names[id(leaf)]} and {name} are one array, which cannot be donated twice."
            )
        donors += [each for each in (leaf, placed[index]) if isinstance(each, DeviceValue)]
    return donors
