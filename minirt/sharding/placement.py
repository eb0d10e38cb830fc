"""Getting arrays onto devices, from the host or from other devices, and back."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minirt.client import default_client
from minirt.collectives.tree_map import tree_map
from minirt.devices import redistribute, transfers
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.devices.dtypes import host_array, storage_dtype
from minirt.devices.handles import Cells
from minirt.devices.handover import pass_through
from minirt.devices.integers import as_int64s, as_tuple
from minirt.devices.plan import Blueprint, pack_cells
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.native.value_types import ValueType, rebuild
from minirt.sharding.array import Array
from minirt.sharding.current_mesh import required_mesh
from minirt.sharding.errands import reshard_across_processes
from minirt.sharding.grid import Grid, edges
from minirt.sharding.named_sharding import ArrayKind, NamedSharding, on_device
from minirt.sharding.spec import PartitionSpec


def as_sharding(place: Any) -> NamedSharding:
    if isinstance(place, NamedSharding):
        return place
    if isinstance(place, PartitionSpec):
        return NamedSharding(required_mesh(f"{place}", "use NamedSharding(mesh, spec)"), place)
    if place is None:
        place = default_client().local_devices()[0]
    if not isinstance(place, Device):
        raise ArgumentTypeError(
            f"Expected a NamedSharding or a Device, but got {place!r}. Use NamedSharding(mesh, "
            "P(...))."
        )
    return on_device(place)


def device_put(x: Any, sharding_or_device: Any = None, *, sizes: Any = None) -> Any:
    """A snapshot of a host array, or a reshard of an `Array`, which returns at once.

    The cut is even, except in the dimensions for which `sizes={dim: block_lengths}` gives one.
    Tuples, dicts and lists of arrays are placed leaf by leaf, and the sharding may be nested too.
    """
    if _is_container(x):
        places = _entries_for(sharding_or_device, x)
        if isinstance(x, dict):
            return {
                key: device_put(x[key], place, sizes=sizes)
                for key, place in zip(x, places, strict=True)
            }
        items = [
            device_put(item, place, sizes=sizes) for item, place in zip(x, places, strict=True)
        ]
        return items if isinstance(x, list) else rebuild(x, items)
    if x is None:
        return None
    if sharding_or_device is None and isinstance(x, Array):
        return x
    return place(x, as_sharding(sharding_or_device), "x", sizes)


def _is_container(x: Any) -> bool:
    return isinstance(x, dict | tuple) or (isinstance(x, list) and not _holds_only_numbers(x))


def _holds_only_numbers(items: list[Any]) -> bool:
    return all(
        isinstance(item, numbers.Number) or (isinstance(item, list) and _holds_only_numbers(item))
        for item in items
    )


def _entries_for(places: Any, container: Any) -> Sequence[Any]:
    if (
        isinstance(places, dict)
        and isinstance(container, dict)
        and places.keys() == container.keys()
    ):
        return [places[key] for key in container]
    if not isinstance(places, dict | tuple | list):
        return [places] * len(container)
    if isinstance(places, dict) or len(places) != len(container):
        raise InvalidArgumentError(
            "The shardings are not nested as x is. Give one for each entry, or one for all."
        )
    return places


def place(x: Any, sharding: NamedSharding, what: str, sizes: Any = None) -> Array:
    mesh = sharding.mesh
    if isinstance(x, Buffer):
        x = Array(x._live_cells(what), on_device(x.device)._kind(x.dtype, x.ndim, what))
    if isinstance(x, Array) and x.sharding.mesh._client is mesh._client:
        return _reshard(x, sharding._kind(x.dtype, x.ndim, what), what, sizes)
    source = host_array(x, what)
    kind = sharding._kind(source.dtype, source.ndim, what)
    lengths = kind.grid.lengths(source.shape, sizes)
    cells = transfers.scatter(mesh._client._scheduler, mesh._ids, source, kind.grid.boxes(lengths))
    return Array(cells, kind, lengths)


def _reshard(x: Array, kind: ArrayKind, what: str, sizes: Any) -> Array:
    source, target = x._kind.grid, kind.grid
    cells, given = x._live_cells(what), target.checked_sizes(sizes)
    # Given sizes are checked against the shape, so they wait for it. Even cuts never do.
    lengths = target.lengths(x.shape, given) if given or x._lengths is not None else None
    scheduler, value = cells.scheduler, ValueType(x.dtype, x.ndim)
    if not _can_copy_locally(source, target):
        cut = functools.partial(target.lengths, sizes=given)
        return Array(reshard_across_processes(cells, value, source, target, cut), kind, lengths)
    draft = functools.partial(_reshard_blueprint, value, source, target, sorted(given))
    plan = scheduler.plan(
        (*_plan_key(source), *_plan_key(target), value, *sorted(given)),
        target.mesh._ids,
        0,
        draft,
    )
    request = pack_cells(cells.table, cells.count, 0)
    if given:
        table = np.array([edge for dim in sorted(given) for edge in edges(given[dim])], np.int64)
        holder = target.mesh._ids[(target.local_positions or [0])[0]]
        table_cells = transfers.copy_blocks(scheduler, (holder,), [table])
        request += pack_cells(table_cells.table, 1, 0)
    else:
        request += pack_cells(0, 0, 0)
    [result] = scheduler.run(plan, request)
    return Array(result, kind, lengths)


def _can_copy_locally(source: Grid, target: Grid) -> bool:
    """Whether each process of the target holds every block. All processes find the same."""
    if (
        len(source.local_positions) + len(target.local_positions)
        == source.mesh.size + target.mesh.size
    ):
        return True
    held = {
        (device.process_index, block)
        for device, block in zip(source.mesh._flat, source.blocks, strict=True)
    }
    processes = {device.process_index for device in target.mesh._flat}
    return held.issuperset(itertools.product(processes, source.holders))


def _plan_key(grid: Grid) -> tuple[Any, ...]:
    """The grid without its devices: a scheduler that held those would keep its client alive."""
    return grid.axes, tuple(grid.mesh.shape.items()), grid.mesh._ids


def _reshard_blueprint(
    value: ValueType, source: Grid, target: Grid, given_dims: list[int]
) -> Blueprint:
    first_edges = dict(
        zip(given_dims, edges([target.counts[dim] + 1 for dim in given_dims]), strict=False)
    )
    cuts = []
    for at, block in zip(target.coordinates, target.blocks, strict=True):
        for dim, names in enumerate(target.axes):
            if dim in first_edges:
                cuts.append([redistribute.GIVEN, first_edges[dim] + block[dim]])
            else:
                cuts.append(
                    [
                        len(names),
                        *(word for name in names for word in (target.mesh.shape[name], at[name])),
                    ]
                )
    holders = [source.local_holders.get(block, 0) for block in np.ndindex(source.counts)]
    return redistribute.blueprint(value, source.counts, holders, cuts)


def make_array_from_callback(
    shape: Sequence[int],
    sharding: NamedSharding,
    data_callback: Callable[[tuple[slice, ...]], Any],
    dtype: Any = None,
    *,
    sizes: Any = None,
) -> Array:
    """An array whose block at `index` is `data_callback(index)`. The whole is never on the host."""
    shape, sharding = as_int64s(shape, "shape", 0), as_sharding(sharding)
    grid = sharding._grid(len(shape), "The shape")
    lengths = grid.lengths(shape, sizes)
    found = None if dtype is None else storage_dtype(dtype, "The array")

    indices = grid.slices(lengths)
    shapes = [tuple(map(tuple.__getitem__, lengths, block)) for block in grid.blocks]

    def fetch(position: int) -> np.ndarray:
        index = indices[position]
        data = host_array(data_callback(index), f"The callback's block for {index}")
        data = data if dtype is None else data.astype(found, copy=False)
        if (data.shape, data.dtype) != (shapes[position], found or data.dtype):
            raise InvalidArgumentError(
                f"For index {index} the callback gave {data.dtype} of shape {data.shape}, but "
                f"that block is {found or data.dtype} of shape {shapes[position]}."
            )
        return data

    first = {position: fetch(position) for position in grid.local_positions[:1]}
    found = found or next((data.dtype for data in first.values()), None)
    if found is None:
        raise InvalidArgumentError("This process holds no block of the array. Pass its dtype.")

    def blocks() -> Iterator[np.ndarray | int]:
        for position, block in enumerate(grid.blocks):
            if not grid.mesh._flat[position].is_addressable:
                yield np.broadcast_to(
                    np.zeros((), found), shapes[position]
                )  # only its shape is kept
            elif grid.local_holders[block] != position:
                yield grid.local_holders[block]
            else:
                yield first.pop(position) if position in first else fetch(position)

    cells = transfers.copy_blocks(sharding.mesh._client._scheduler, sharding.mesh._ids, blocks())
    return Array(cells, sharding._kind(found, len(shape), "The shape"), lengths)


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: NamedSharding, arrays: Sequence[Any]
) -> Array:
    """An array of the given blocks, without a copy. They may be unequal, if they tile `shape`.

    `arrays` has a `Buffer` or a one-device `Array` for each of the sharding's devices in this
    process, in any order.
    """
    shape, sharding = as_int64s(shape, "shape", 0), as_sharding(sharding)
    grid, mesh = sharding._grid(len(shape), "The shape"), sharding.mesh
    given = as_tuple(arrays, "arrays", of="arrays")
    by_device = {_sole_device(block, index): block for index, block in enumerate(given)}
    local = [mesh._flat[position] for position in grid.local_positions]
    if not given or len(given) != len(local) or by_device.keys() != set(local):
        raise InvalidArgumentError(
            f"The arrays lie on devices {[device.id for device in by_device]}, but the sharding "
            f"has {[device.id for device in local]} in this process. Give one array on each."
        )
    # Nothing reads the cell at a position in another process, so any one will do there.
    blocks = [by_device.get(device, given[0]) for device in mesh._flat]
    dtypes = {block.dtype for block in blocks}
    if len(dtypes) > 1 or any(block.ndim != len(shape) for block in blocks):
        raise InvalidArgumentError(
            f"All arrays must have one dtype and {len(shape)} dimension(s), but they are {blocks}."
        )
    value, scheduler = ValueType(dtypes.pop(), len(shape)), mesh._client._scheduler
    plan = scheduler.plan(
        ("assemble", value),
        mesh._ids,
        0,
        lambda: Blueprint("assemble", pass_through.address, 1, [value]),
    )
    held: list[Cells] = [block._live_cells("One of the arrays") for block in blocks]
    table = transfers.words(cells[0].address for cells in held)
    [cells] = scheduler.run(plan, pack_cells(transfers.pointer_to(table).address, mesh.size, 0))
    is_local = len(local) == mesh.size
    if not is_local:
        scheduler.wait(cells.event)  # for the other processes' shapes
    shapes = [block.shape if is_local else cells.shape(at) for at, block in enumerate(blocks)]
    lengths = tuple(tuple(shapes[at][dim] for at in grid.line(dim)) for dim in range(grid.ndim))
    tiles = [tuple(map(tuple.__getitem__, lengths, block)) for block in grid.blocks]
    if tuple(map(sum, lengths)) != shape or tiles != shapes:
        raise InvalidArgumentError(
            f"Blocks of shapes {shapes} do not tile an array of shape {shape} under "
            f"{sharding.spec}."
        )
    return Array(cells, sharding._kind(value.dtype, value.ndim, "The shape"), lengths)


def _sole_device(block: Any, index: int) -> Device:
    if isinstance(block, Buffer):
        return block.device
    if isinstance(block, Array) and block.sharding.mesh.size == 1:
        return block.sharding.mesh._flat[0]
    raise ArgumentTypeError(
        f"arrays[{index}] does not lie on one device. Use device_put(block, device)."
    )


def _map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda x: function(x) if isinstance(x, Array | Buffer) else x, tree)


def device_get(x: Any) -> Any:
    """`x`, with each `Array` in it, at any depth, as a NumPy array."""
    return _map_arrays(np.asarray, x)


def block_until_ready(x: Any) -> Any:
    """Wait for each `Array` in `x`, at any depth, and return `x`."""
    _map_arrays(lambda array: array.block_until_ready(), x)
    return x
