"""From SciPy's compressed rows on the host to each device's block, with the exchange plan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minirt.arrays.array import Array
from minirt.arrays.device_put import Place, place
from minirt.arrays.filling import from_blocks, local_blocks, sharding_of_new
from minirt.arrays.host_exchange import together
from minirt.arrays.multihost import process_allgather
from minirt.core.dtypes import host_array, storage_dtype
from minirt.core.stores import is_store
from minirt.errors import InvalidArgumentError
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import BlockLengths, edges, split_evenly
from minirt.sharding.partition_spec import PartitionSpec
from minirt.sparse import blocks
from minirt.sparse.blocks import Counts, Structure

if TYPE_CHECKING:
    import scipy.sparse

Planned = tuple[Array, Structure, Counts]

_NEARLY_ALL = 0.9
_COPIES_PER_BRANCH = 16
"""So many elements are copied in the time that a mispredicted branch takes."""


class _Block(NamedTuple):
    data: np.ndarray
    columns: np.ndarray
    offsets: np.ndarray

    def has_duplicates(self, width: int) -> bool:
        import scipy.sparse  # slow to import

        entries = np.ones(len(self.columns), bool), self.columns, self.offsets
        pattern = scipy.sparse.csr_array(entries, (len(self.offsets) - 1, width), copy=True)
        pattern.sum_duplicates()
        return bool(pattern.nnz < len(self.columns))

    def summed(self, width: int) -> _Block:
        """Without duplicates. SciPy's own method lacks the narrow floats."""
        starts = np.arange(len(self.offsets)) * width
        places = np.repeat(starts[:-1], np.diff(self.offsets).astype(int)) + self.columns
        places, numbers = np.unique(places, return_inverse=True)
        data = np.zeros(len(places), self.data.dtype)
        np.add.at(data, numbers, self.data)
        return _Block(data, places % width, np.searchsorted(places, starts))


def row_sharding(device: Place, height: int) -> NamedSharding:
    """That of a vector with an element for each row."""
    sharding = sharding_of_new([height], device)
    rows, columns = sharding.tiling(2, "A sparse matrix").axes
    if columns:
        raise InvalidArgumentError(
            f"A sparse matrix is sharded by rows only, but {sharding.spec} names its columns. Use "
            f"P({rows + columns})."
        )
    return NamedSharding(sharding.mesh, PartitionSpec(*list(sharding.spec)[:1]))


def on_host(x: Array) -> np.ndarray:
    is_here = x.is_fully_addressable or x.is_fully_replicated
    return np.array(x) if is_here else process_allgather(x)


def checked(
    m: object, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None
) -> scipy.sparse.csr_array:
    import scipy.sparse  # slow to import

    def plain(item: object) -> object:
        if isinstance(item, tuple):
            return tuple(map(plain, item))
        item = on_host(item) if isinstance(item, Array) else item
        is_array = isinstance(item, np.ndarray) or is_store(item)
        return host_array(item, "The matrix") if is_array else item

    matrix = scipy.sparse.csr_array(plain(m), shape=shape, dtype=dtype)
    if matrix.ndim != 2:
        raise InvalidArgumentError(f"A csr_array has two dimensions, not the shape {matrix.shape}.")
    matrix.check_format(full_check=True)
    storage_dtype(matrix.dtype, "The matrix")
    return matrix


def _split(matrix: scipy.sparse.csr_array, rows: Mapping[int, int]) -> dict[int, _Block]:
    """Views of the consecutive blocks, which have these numbers and lengths."""
    found, bounds = {}, itertools.pairwise(edges([*rows.values()]))
    for number, (start, stop) in zip(rows, bounds, strict=True):
        offsets = matrix.indptr[start : stop + 1]
        entries = slice(offsets[0], offsets[-1])
        found[number] = _Block(matrix.data[entries], matrix.indices[entries], offsets - offsets[0])
    return found


def from_whole(matrix: scipy.sparse.csr_array, sharding: NamedSharding) -> Planned:
    [rows] = sharding.tiling(1, "The rows").block_lengths(matrix.shape[:1])
    own = _split(matrix, dict(enumerate(rows)))
    return _plan(own, rows, matrix.shape[1], matrix.dtype, sharding, is_whole=True)


def from_local_rows(given: object, shape: Sequence[int], sharding: NamedSharding) -> Planned:
    tiling, (height, width) = sharding.tiling(1, "The rows"), shape
    client, numbers = sharding.mesh.client, sorted(number for (number,) in tiling.local_holders)
    with together(client, "from_local_rows") as described:
        is_compressed = isinstance(given, tuple) and len(given) == 3
        matrix = checked(given, (len(given[2]) - 1, width) if is_compressed else None)  # type: ignore[index]
        if matrix.shape[1] != width or (matrix.shape[0] and not numbers):
            raise InvalidArgumentError(
                f"These rows have shape {matrix.shape}, but this process has {len(numbers)} "
                f"block(s) of a matrix of shape {tuple(shape)}. Give its rows, with all columns."
            )
        lengths = dict(zip(numbers, split_evenly(matrix.shape[0], [len(numbers)]), strict=True))
        own = _split(matrix, lengths)
        described.append((matrix.dtype, lengths))
    dtypes, reports = zip(*described, strict=True)
    pairs = sorted({pair for report in reports for pair in report.items()})
    rows = tuple(length for _, length in pairs)
    if sum(rows) != height or len(rows) != tiling.counts[0]:
        raise InvalidArgumentError(
            f"The processes gave {[sum(report.values()) for report in reports]} rows, which do not "
            f"make a matrix of shape {tuple(shape)} under {sharding.spec}. Each must give the rows "
            "of its own devices."
        )
    return _plan(own, rows, width, np.result_type(*dtypes), sharding)


def from_unplanned(
    data: Array, columns: Array, lengths: Array, width: int, *, sums_duplicates: bool = False
) -> Planned:
    """The inverse of `blocks.unplanned`, on the mesh where these now lie. All processes call it."""
    sharding = lengths.sharding

    def local(x: Array) -> dict[int, np.ndarray]:
        return {n: values for (n,), values in local_blocks(x).items()}

    offsets = {n: np.cumulative_sum(x, include_initial=True) for n, x in local(lengths).items()}
    totals = _of_each_block(sharding, offsets, lambda n: int(offsets[n][-1]))
    data, columns = (place(x, sharding, "The entries", {0: totals}) for x in (data, columns))
    values, places = local(data), local(columns)
    own = {n: _Block(values[n], places[n], offsets[n]) for n in offsets}
    own = {n: block.summed(width) for n, block in own.items()} if sums_duplicates else own
    return _plan(own, lengths.block_sizes(0), width, data.dtype, sharding)


def _of_each_block(
    sharding: NamedSharding, own: Iterable[int], fact: Callable[[int], Any]
) -> list[Any]:
    """All processes find `fact` for their `own` blocks, and learn it for the others."""
    with together(sharding.mesh.client, "planning a sparse matrix") as facts:
        facts += ((number, fact(number)) for number in own)
    by_number = dict(facts)
    return [by_number[number] for number in range(len(by_number))]


def _plan(
    own: Mapping[int, _Block],
    rows: BlockLengths,
    width: int,
    dtype: np.dtype,
    sharding: NamedSharding,
    is_whole: bool = False,
) -> Planned:
    """`own` has this process's blocks. If it `is_whole` it has all, and nothing is exchanged."""
    tiling, members = sharding.tiling(1, "The rows"), len(rows)
    columns = rows if width == sum(rows) else tiling.block_lengths([width])[0]
    starts = np.array(edges(columns))
    outside, ghosts, owners = {}, {}, {}
    for n, block in own.items():
        outside[n] = np.flatnonzero((block.columns < starts[n]) | (block.columns >= starts[n + 1]))
        ghosts[n] = np.unique(block.columns[outside[n]])
        owners[n] = np.searchsorted(starts, ghosts[n], "right") - 1

    def summary(n: int) -> tuple[int, int, bool, np.ndarray]:
        needed = np.bincount(owners[n], minlength=members)
        return len(own[n].data), len(outside[n]), own[n].has_duplicates(width), needed

    reports = map(summary, own) if is_whole else _of_each_block(sharding, own, summary)
    entries, at_ghosts, repeats, table = zip(*reports, strict=True)
    needs = np.array(table)  # how many elements the row's block needs from the column's
    gathers = bool(needs.sum() > _NEARLY_ALL * width * (members - 1))
    needs *= not gathers
    totals = (tuple(needs.sum(axis).tolist()) for axis in (1, 0))
    flags = gathers, sum(at_ghosts) * _COPIES_PER_BRANCH <= width, any(repeats)
    counts = blocks.shared_counts(tiling.axes[0], rows, columns, entries, *totals, *flags)
    index = np.dtype(np.uint32 if max(width, *entries, *rows) < 2**32 else np.int64)
    numbered = width if gathers else max(columns) + max(counts.ghosts)

    def renumbered(n: int) -> np.ndarray:
        if gathers:
            return own[n].columns
        local = np.subtract(own[n].columns, starts[n], dtype=index, casting="unsafe")
        local[outside[n]] = columns[n] + np.searchsorted(ghosts[n], own[n].columns[outside[n]])
        return local

    def array(lengths: Sequence[int], dtype: DTypeLike, block: Callable[[int], Any]) -> Array:
        return from_blocks(sharding, (tuple(lengths),), dtype, lambda at: block(*at))

    ghost_counts = array([members] * members, np.int64, needs.__getitem__)
    sent = array(counts.ghosts, index, lambda n: [] if gathers else ghosts[n] - starts[owners[n]])
    structure = Structure(
        array([n + 1 for n in rows], index, lambda n: own[n].offsets),
        array(entries, np.uint16 if numbered <= 2**16 else index, renumbered),
        blocks.requested(counts, sent, ghost_counts) if needs.any() else sent,
        array([members] * members, np.int64, needs.T.__getitem__),
        ghost_counts,
    )
    return array(entries, dtype, lambda n: own[n].data), structure, counts
