"""Reads a store into the blocks of an array, and writes an array into one, slab by slab."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array
from minirt.arrays.device_put import Place, as_sharding, place
from minirt.arrays.filling import Blocks, filled, own_blocks, sharding_of_new
from minirt.arrays.host_exchange import together
from minirt.client import default_client
from minirt.core.cores import usable_cores
from minirt.core.dtypes import host_array, storage_dtype
from minirt.core.python_code import package_of
from minirt.core.stores import MissingValues, Store, is_store, read_whole, sliced
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.io import hdf5, slabs
from minirt.io.slabs import Box
from minirt.sharding.partition import Lengths, edges

_HDF5 = ("h5py", "h5netcdf")
"""Their arrays have `chunks`, but only one process may write to a file."""
_MOST_BYTES_IN_THREADS = 2**30


def _threads_for(store: Any, *, is_deflated: bool = False) -> int:
    """Two more than the cores, as each also waits for its file, and for the one thread on which
    Zarr copies. The libraries of HDF5 and netCDF take one thread at a time."""
    if package_of(type(store)) != "zarr" and not is_deflated:
        return 0
    chunk_bytes = math.prod(slabs.chunks_of(store)) * store.dtype.itemsize
    return min(usable_cores() + 2, max(_MOST_BYTES_IN_THREADS // chunk_bytes, 2))


def _read_slab(source: Any, slab: Box, target: np.ndarray) -> np.ndarray:
    """The values as the store gives them. Those that can will write straight into `target`."""
    if slab and source.dtype == target.dtype:
        if package_of(type(source)) == "zarr" and hasattr(source, "shards"):
            from zarr.buffer.cpu import NDBuffer

            source.get_basic_selection(slab, out=NDBuffer.from_numpy_array(target))
            return target
        if hasattr(source, "read_direct") and target.flags.c_contiguous:
            source.read_direct(target, slab)
            return target
    values = sliced(source, slab)
    if values.shape != target.shape:
        raise InvalidArgumentError(f"The source gave shape {values.shape} for the index {slab}.")
    target[...] = np.ma.getdata(values)
    return values


def _fill(source: Store, lengths: Lengths, blocks: Blocks, missing: MissingValues) -> None:
    if not blocks:
        return
    bounds, chunks = [*map(edges, lengths)], slabs.chunks_of(source)
    dtype = next(iter(blocks.values())).dtype
    boxes = [(slabs.box_of(block, bounds), view) for block, view in blocks.items()]
    runs = [
        slabs.runs(along, {block[dim] for block in blocks}, chunks[dim])
        for dim, along in enumerate(lengths)
    ]
    deflated = hdf5.Deflated(source) if hdf5.is_deflated(source) else None
    threads, size = _threads_for(source, is_deflated=bool(deflated)), dtype.itemsize
    parts = (x for box in itertools.product(*runs) for x in slabs.split(box, chunks, size, threads))

    def start(slab: Box) -> Callable[[], None]:
        if deflated:
            return partial(finish, slab, partial(deflated.inflate, deflated.fetch(slab)))
        return partial(finish, slab, partial(_read_slab, source))

    def finish(slab: Box, read_into: Callable[[Box, np.ndarray], np.ndarray]) -> None:
        shares = [
            (slabs.within(common, slab), view[slabs.within(common, box) or ...])
            for box, view in boxes
            if (common := slabs.overlap(slab, box)) is not None
        ]
        if not shares:
            return
        is_in_one = shares[0][1].shape == slabs.shape_of(slab)
        target = shares[0][1] if is_in_one else np.empty(slabs.shape_of(slab), dtype)
        missing.mark(read_into(slab, target), target)
        for part, view in () if is_in_one else shares:
            view[...] = target[part]

    slabs.for_each(parts, start, size, "Reading", threads)


def read(source: Store, dtype: DTypeLike | None, device: Place) -> Array:
    """Each process reads the parts that its devices hold. If one fails, all raise."""
    shape = tuple(map(int, source.shape))
    sharding = sharding_of_new(shape, device)
    lengths = sharding.tiling(len(shape), "The source").block_lengths(shape)
    with together(sharding.mesh.client, "reading a store", sharding.mesh):
        own = np.dtype(source.dtype)
        # netCDF unpacks values into another dtype.
        if hasattr(source, "chunking") and (shape or _is_packed(source)):
            own = sliced(source, (slice(0, 0),) * len(shape)).dtype
        wanted = storage_dtype(own if dtype is None else dtype, "The source")
        missing = MissingValues(source, own)
        return filled(sharding, lengths, wanted, lambda x: _fill(source, lengths, x, missing))


def store(x: ArrayLike, target: Store | None) -> None:
    """Write `x` into `target`: an h5py dataset, a Zarr array, a netCDF variable or a memory map.

    `target` must have the shape of `x`. It is written in parts, so the whole is never on the host.

    In a job, all processes call this. Each writes whole chunks of a Zarr array, at the same time.
    Any other target is written by the first process that gives one, to which the others send their
    parts. They may give None, and must for HDF5 and netCDF, whose files allow only one writer.
    """
    client = x.sharding.mesh.client if isinstance(x, Array) else default_client()
    with together(client, "store") as reports:
        values: Any = x.block_until_ready() if isinstance(x, Array) else _on_host(x, target)
        reports.append(None if target is None else _described(values, target))
    if not any(reports):
        raise ArgumentTypeError("store needs a target in at least one process, but got None.")
    writer, (chunks, takes_many) = next((at, found) for at, found in enumerate(reports) if found)
    is_spread = (
        isinstance(values, Array) and values.ndim and len(values.sharding.mesh.processes) > 1
    )
    if is_spread and takes_many and all(report == reports[0] for report in reports):
        sizes = {
            dim: np.diff(slabs.aligned(values.block_sizes(dim), chunk)).tolist()
            for dim, chunk in enumerate(chunks)
        }
        values = place(values, values.sharding, "x", sizes)
        bounds = [*map(edges, values.block_lengths())]
        with together(client, "store"):
            for block, own in own_blocks(values).items():
                _write_block(target, slabs.box_of(block, bounds), own, chunks)
        return
    failure: Exception | None = None
    whole = tuple(slice(0, n) for n in values.shape)
    home = next(device for device in client.devices() if device.process_index == writer)
    must_send = is_spread and not values.is_fully_replicated

    def write_slab(slab: Box) -> None:
        nonlocal failure
        part = place(values[slab], as_sharding(home), "x") if must_send else None
        if client.process_index == writer and not failure:
            try:
                _write(target, slab, np.asarray(values[slab] if part is None else part))
            except Exception as error:  # The others go on sending, so this one must go on too.
                failure = error

    parts = slabs.split(whole, chunks, values.itemsize)
    slabs.for_each(parts, lambda slab: partial(write_slab, slab), values.itemsize, "Writing")
    with together(client, "store"):
        if failure:
            raise failure
        if client.process_index == writer and isinstance(target, np.memmap):
            target.flush()


def _on_host(x: Any, target: object) -> np.ndarray:
    """With NaN for what a store lacks, and safe from the writes to `target`."""
    values = host_array(read_whole(x) if is_store(x) and not isinstance(x, np.ndarray) else x, "x")
    overlaps = isinstance(target, np.ndarray) and np.may_share_memory(values, target)
    return values.copy() if overlaps else values


def _described(x: Array | np.ndarray, target: Any) -> tuple[list[int], bool]:
    """Check the target. Returns its chunks, and whether several processes may write to it."""
    if not all(hasattr(target, name) for name in ("shape", "dtype", "__setitem__")):
        raise ArgumentTypeError(
            f"store(x, target) writes into an open array, such as an h5py dataset or a Zarr array, "
            f"but got a {type(target).__name__}. For a .npy file, use save(path, x)."
        )
    shape = list(target.shape)
    for dim, axis in enumerate(getattr(target, "get_dims", tuple)()[: x.ndim]):
        shape[dim] = max(shape[dim], x.shape[dim]) if axis.isunlimited() else shape[dim]
    if tuple(shape) != x.shape:
        raise InvalidArgumentError(
            f"x has shape {x.shape}, but the target {tuple(target.shape)}. Make them equal."
        )
    own, theirs = x.dtype, np.dtype(target.dtype)
    are_integers = own.kind in "iu" and theirs.kind in "iu"
    if not (are_integers or np.can_cast(own, theirs, "same_kind") or _is_packed(target)):
        raise ArgumentTypeError(
            f"The target's {theirs} cannot hold the {own} of x. Convert x first, with astype."
        )
    takes_many = hasattr(target, "chunks") and package_of(type(target)) not in _HDF5
    return slabs.chunks_of(target), takes_many and not hasattr(target, "chunking")


def _is_packed(target: Any) -> bool:
    """Whether it is a netCDF variable that turns floats into integers by itself."""
    has_packing = hasattr(target, "scale_factor") or hasattr(target, "add_offset")
    return has_packing and getattr(target, "scale", False) is True


def _for_packing(target: Any, values: np.ndarray) -> np.ndarray:
    """With NaN masked. netCDF4 would wrap what is out of range around, so that is refused."""
    scale, offset = getattr(target, "scale_factor", 1), getattr(target, "add_offset", 0)
    dtype, is_missing = np.dtype(target.dtype), np.isnan(values)
    values = np.where(is_missing, offset, values)
    if dtype.kind in "iu":
        is_unsigned = getattr(target, "_Unsigned", None) in ("true", "True")
        limits = np.iinfo(f"u{dtype.itemsize}" if is_unsigned else dtype)
        packed = np.around((values - offset) / scale)
        if packed.min() < limits.min or packed.max() > limits.max:
            raise InvalidArgumentError(
                f"x has values that the target's {dtype} cannot hold with scale_factor {scale} and "
                f"add_offset {offset}. Change those, or use a wider dtype."
            )
    return np.ma.masked_array(values, is_missing)


def _write(target: Any, slab: Box, values: np.ndarray) -> None:
    dtype = np.dtype(target.dtype)
    if _is_packed(target):
        target[slab] = _for_packing(target, values)
        return
    converted = values.astype(dtype, copy=False)
    if dtype.kind in "iu" and converted is not values and (converted != values).any():
        raise InvalidArgumentError(
            f"x has values that the target's {dtype} cannot hold. Use a wider one."
        )
    target[slab] = converted


def _write_block(target: Any, box: Box, values: np.ndarray, chunks: list[int]) -> None:
    def start(slab: Box) -> Callable[[], None]:
        return partial(_write, target, slab, values[slabs.within(slab, box)])

    threads = _threads_for(target)
    parts = slabs.split(box, chunks, values.itemsize, threads)
    slabs.for_each(parts, start, values.itemsize, "Writing", threads)
