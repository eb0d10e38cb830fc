"""From a Python function to a launch: trace it, compile it, and call it with new operands."""

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays import array
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.device_put import place, snapshot
from minirt.arrays.host import default_mesh
from minirt.arrays.host_exchange import gather_bytes
from minirt.arrays.shortcuts import traces
from minirt.client import default_client
from minirt.compile import ir
from minirt.compile.program import Program
from minirt.core import config
from minirt.core.caching import BoundedCache
from minirt.core.tree_util import TreeDef, flatten
from minirt.devices.execution.launcher import (
    PACK_NUMBER,
    LaunchArgument,
    LaunchOptions,
    pack_scalar,
)
from minirt.errors import InvalidArgumentError
from minirt.sharding.current_mesh import current
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType, NamedSharding
from minirt.sharding.partition import RAGGED, Lengths, Partition, hashed_once
from minirt.tracing.trace import (
    Destination,
    Input,
    Retrace,
    Source,
    Trace,
    Tracer,
    active,
    widest_mesh,
)

Body = Callable[[list[Tracer]], Any]
"""From a tracer for each operand to nested results."""
_PACK_DOUBLE = dict.fromkeys([float, int, np.float64], PACK_NUMBER[float])


@dataclasses.dataclass(frozen=True, slots=True)
class _Computed:
    """Result `index` of the launch."""

    index: int
    array_type: ArrayType
    lengths: Lengths | None


@dataclasses.dataclass(frozen=True)
class Traced:
    """One device's program, and how it connects to a call's operands and results."""

    function: ir.Function
    mesh: Mesh
    inputs: list[Input]
    nesting: TreeDef
    outputs: list[Any]
    """For each leaf: `_Computed`, the `Source` that is returned as it is, or a static value."""
    donated: Collection[int]
    is_interpreted: bool


def trace_function(
    name: str,
    body: Body,
    operands: Sequence[Any],
    *,
    is_eager: bool,
    donated: Collection[int] = (),
    kind: type[Trace] = Trace,
) -> Traced:
    """`body` may add to `donated`. The operands and `body` choose the mesh."""
    target = Destination(home_of(operands), is_interpreted=config.interprets_arrays())
    while True:
        trace = kind(name, target, is_eager=is_eager)
        outer, active.trace = active.trace, trace
        try:
            traces.append(trace)
            results = body([trace.operand(x, index) for index, x in enumerate(operands)])
            return _finish(trace, results, donated)
        except Retrace as again:
            target = again.target
        finally:
            active.trace = outer
            with contextlib.suppress(ValueError):
                traces.remove(trace)


def home_of(operands: Sequence[Any]) -> Mesh:
    meshes = [x.sharding.mesh for x in operands if isinstance(x, Array)]
    return widest_mesh(meshes) if meshes else default_mesh()


def _finish(trace: Trace, results: Any, donated: Collection[int]) -> Traced:
    outputs, nesting = flatten(results)
    values: dict[ir.Value, int] = {}
    has_effect = any(op.has_effect for op in trace.builder.finish([]).ops)
    for position, leaf in enumerate(outputs):
        if not isinstance(leaf, Array):
            continue
        x = leaf if isinstance(leaf, Tracer) else trace.operand(leaf, None)
        origin, lengths = x.origin, x.partition.lengths
        if isinstance(origin, Source) and origin.is_placed and not (has_effect or donated):
            outputs[position] = origin
            continue
        outputs[position] = _Computed(
            values.setdefault(x.value, len(values)),
            x.sharding.array_type(x.dtype, x.ndim, "A result"),
            None if any(RAGGED in along for along in lengths) else hashed_once(lengths),
        )
    function = trace.builder.finish(values)
    inputs = {value: item for item, value in trace.inputs.items()}
    if trace.table is not None:
        mesh, rows = trace.mesh, np.stack(trace.columns, axis=1)
        partition = Partition(mesh, (mesh.axis_names,), ((rows.shape[1],) * mesh.size,))
        inputs[trace.table] = Input(Source(rows.ravel()), ir.INDEX, partition)
    ordered = [inputs[parameter] for parameter in function.parameters]
    return Traced(
        function, trace.mesh, ordered, nesting, outputs, donated, trace.target.is_interpreted
    )


def program_for(
    function: ir.Function, device_count: int, donated: Collection[int] = (), interpret: bool = False
) -> Program:
    # Both are slow to import, and many programs need neither.
    if interpret or config.interprets_arrays():
        from minirt.tracing.interpreted import InterpretedFunction

        return InterpretedFunction(function, device_count)
    from minirt.compile.lowering.compiler import compile_function

    return compile_function(function, donated)


def _argument(item: Input, value: Any) -> LaunchArgument:
    """`value` as the parameter `item` takes it."""
    if type(value) is int and item.dtype.type is np.int64 and value.bit_length() < 64:
        return PACK_NUMBER[int](value)
    if item.source.is_placed:
        return value.live_storage()
    if isinstance(value, Array) and _is_own_to_each_process(value, item.partition.mesh):
        value = snapshot(value)
    if item.partition.ndim or isinstance(value, Array):
        sizes = dict(enumerate(item.partition.lengths))
        return place(value, NamedSharding.of(item.partition), "An operand", sizes).live_storage()
    return pack_scalar(np.array(value, item.dtype))


def _is_own_to_each_process(x: Array, mesh: Mesh) -> bool:
    """An array made with no mesh lies on a local device, which is another in each process of a job.

    That one device's process cannot tell this from an array that all name alike, so they confer.
    """
    own = x.sharding.mesh
    if own.axis_names or len({device.process_index for device in mesh.flat_devices}) == 1:
        return False
    if not any(device.is_addressable for device in mesh.flat_devices):
        return x.is_fully_addressable
    named = str(own.flat_ids).encode()
    homes = gather_bytes(mesh.client.scheduler, named, "placing an operand", mesh.flat_ids)
    return any(home != named for home in homes)


class Computation:
    """A traced function, compiled and loaded. It serves all operands that have the same key."""

    def __init__(self, traced: Traced) -> None:
        self._nesting, self._outputs = traced.nesting, traced.outputs
        is_one_array = traced.nesting == (None,) and type(traced.outputs[0]) is _Computed
        self._only: _Computed | None = traced.outputs[0] if is_one_array else None
        self._donated_operands = traced.donated
        self._donated = [
            item.source.index in traced.donated and item.partition.ndim > 0
            for item in traced.inputs
        ]
        self._arguments = [
            _argument(item, item.source.value) if item.source.index is None else b""
            for item in traced.inputs
        ]
        given = [
            (slot, item.source.index, item)
            for slot, item in enumerate(traced.inputs)
            if item.source.index is not None
        ]
        self._placed = [(slot, index) for slot, index, item in given if item.source.is_placed]
        self._unplaced = [
            (slot, index, item, _PACK_DOUBLE if item.dtype.type is np.float64 else {})
            for slot, index, item in given
            if not item.source.is_placed
        ]
        self._launcher = None
        if traced.function.results:
            mesh, slots = traced.mesh, tuple(np.flatnonzero(self._donated).tolist())
            self._program = program = program_for(
                traced.function, mesh.size, slots, traced.is_interpreted
            )
            self._has_options = bool(traced.donated) or program.python_task() is not None
            lines = program.operations and tuple(program.operations.labels)
            self._launcher = mesh.client.scheduler.load_built_in(
                (type(program), program.identity, mesh.axis_sizes, lines),
                lambda: program.spec(mesh.shape, mesh.flat_ids),
                mesh.flat_ids,
            )

    def launch(self, operands: Sequence[Any]) -> Any:
        storages = []
        if self._launcher is not None:
            arguments = self._arguments.copy()
            for slot, index in self._placed:
                x = operands[index]
                base = x._base  # If it is no view and awaits no write, that saves a call.
                is_plain = base and x._data is x._root and not base.is_written
                arguments[slot] = (is_plain and base.storage) or x.live_storage()
            for slot, index, item, packers in self._unplaced:
                x = operands[index]
                arguments[slot] = pack(x) if (pack := packers.get(type(x))) else _argument(item, x)
            options = self._options(operands) if self._has_options else None
            storages = self._launcher.launch(arguments, options)
        if (only := self._only) is not None:
            return array.from_storage(storages[0], only.array_type, only.lengths)
        leaves = []
        for output in self._outputs:
            if type(output) is _Computed:
                output = array.from_storage(
                    storages[output.index], output.array_type, output.lengths
                )
            elif type(output) is Source:
                x = output.value if output.index is None else operands[output.index]
                output = array.from_storage(x.live_storage(), x.array_type, x.block_lengths())
            elif isinstance(output, np.ndarray):
                output = copy.copy(output)
            leaves.append(output)
        return self._nesting.unflatten(leaves)

    def _options(self, operands: Sequence[Any]) -> LaunchOptions:
        donors = [operands[i] for i in self._donated_operands if isinstance(operands[i], Array)]
        if len({*map(id, donors)}) < len(donors):
            raise InvalidArgumentError("One array is passed twice, so it cannot be donated.")
        donated = self._donated if any(self._donated) else ()
        return LaunchOptions(
            donated=donated, donors=donors, python_task=self._program.python_task()
        )


class ComputationCache:
    """One function's computations. Each client owns its share, so the function keeps none alive."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._latest: Callable[[], BoundedCache[Hashable, Computation] | None] = type(None)

    def get(self, key: Hashable) -> Computation | None:
        """Looks only where the last call did. If this finds nothing, ask `lookup`."""
        return cache.get(key) if (cache := self._latest()) else None

    def find(self, key: Hashable, operands: Sequence[Any]) -> Computation | None:
        return self.share_of(home_of(operands)).get(key)

    def store(self, key: Hashable, traced: Traced) -> Computation:
        share = self.share_of(traced.mesh)
        share.pop(key, None)
        return share.lookup(key, lambda: Computation(traced))

    def lookup(
        self, key: Hashable, operands: Sequence[Any], trace: Callable[[], Traced]
    ) -> Computation:
        return self.find(key, operands) or self.store(key, trace())

    def share_of(self, mesh: Mesh) -> BoundedCache[Hashable, Any]:
        cache = mesh.client.dispatch_caches.setdefault(self, BoundedCache(self._capacity))
        self._latest = weakref.ref(cache)
        return cache


def context_key(operands: Sequence[Any]) -> Hashable:
    """What decides a trace's mesh besides its operands."""
    mesh = current.mesh
    if auto.mesh is not None:
        return mesh, auto.mesh
    if mesh is None:
        for x in operands:
            if isinstance(x, Array):
                return None
        return default_client()
    return mesh
