"""The boxes in which a store is read and written. They end where its chunks do, so that no chunk
is decoded twice in a process, or written by two."""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from minirt.client import default_client
from minirt.sharding.partition import edges

Box = tuple[slice, ...]
_Work = Callable[[], object]

_SLAB_BYTES = 32 * 2**20


def chunks_of(store: Any) -> list[int]:
    """The shape of what is written at once. Zarr's shards are files of several chunks."""
    if hasattr(store, "chunking"):  # netCDF's
        found = store.chunking()
    elif isinstance(encoding := getattr(store, "encoding", None), dict):  # xarray's
        found = encoding.get("chunks") or encoding.get("chunksizes")
    else:
        found = getattr(store, "shards", None) or getattr(store, "chunks", None)
    is_shape = isinstance(found, tuple | list) and len(found) == len(store.shape)
    if is_shape and all(isinstance(n, int | np.integer) and n > 0 for n in found):
        return [*map(int, found)]
    return [1] * len(store.shape)


def aligned(lengths: Sequence[int], chunk: int) -> list[int]:
    """The edges of these blocks, each moved to the nearest edge of a chunk."""
    *starts, end = edges(lengths)
    return [*(min((start + chunk // 2) // chunk * chunk, end) for start in starts), end]


def runs(lengths: Sequence[int], blocks: Collection[int], chunk: int) -> list[slice]:
    """Pieces of an axis that cover just these blocks. Each is about one, of whole chunks."""
    bounds, inner, found = edges(lengths), aligned(lengths, chunk), list[slice]()
    for is_covered, group in itertools.groupby(range(len(lengths)), blocks.__contains__):
        numbers = list(group)
        start, stop = bounds[numbers[0]], bounds[numbers[-1] + 1]
        if is_covered:
            ends = {start, stop, *(inner[n] for n in numbers[1:] if start < inner[n] < stop)}
            found += itertools.starmap(slice, itertools.pairwise(sorted(ends)))
    return found


def split(box: Box, chunks: Sequence[int], itemsize: int, threads: int = 0) -> Iterator[Box]:
    """Slabs of a bounded size, unless a chunk is larger. The first axes are split first.

    For `threads` they are smaller, or `malloc` would return the codecs' buffers after each, and
    the next would fault their pages in again.
    """
    most = _SLAB_BYTES // 4 if threads else _SLAB_BYTES
    steps, parts = list(shape_of(box)), [[part] for part in box]
    if not all(steps):
        return
    for dim, (part, chunk) in enumerate(zip(box, chunks, strict=True)):
        fitting = most * steps[dim] // (math.prod(steps) * itemsize)
        if fitting >= steps[dim]:
            break
        step = max(fitting // chunk, 1) * chunk
        ends = part.start, *range(part.start // chunk * chunk + step, part.stop, step), part.stop
        parts[dim] = [*itertools.starmap(slice, itertools.pairwise(ends))]
        steps[dim] = min(step, steps[dim])
    yield from itertools.product(*parts)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def box_of(block: Sequence[int], bounds: Sequence[Sequence[int]]) -> Box:
    return tuple(slice(along[at], along[at + 1]) for at, along in zip(block, bounds, strict=True))


def overlap(a: Box, b: Box) -> Box | None:
    found = [slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True)]
    return tuple(found) if all(part.start < part.stop for part in found) else None


def within(inner: Box, outer: Box) -> Box:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(p.start - q.start, p.stop - q.start) for p, q in pairs)


def _ahead(works: Iterator[_Work], count: int) -> Iterator[_Work]:
    """The same, each taken `count` turns early."""
    taken = collections.deque(itertools.islice(works, count))
    while taken:
        yield taken.popleft()
        taken.extend(itertools.islice(works, 1))


def for_each(
    slabs: Iterable[Box], start: Callable[[Box], _Work], itemsize: int, verb: str, threads: int = 0
) -> None:
    """`start` runs on this thread, and returns the rest of a slab's work. That is done in order,
    unless there are `threads`. On a terminal, a bar appears after a second."""
    from tqdm import tqdm  # slow to import

    slabs = list(slabs)
    sizes = [math.prod(shape_of(slab)) * itemsize for slab in slabs]
    is_quiet = default_client().process_index != 0 or None
    options = {"unit": "B", "unit_scale": True, "delay": 1, "leave": False, "disable": is_quiet}
    pool = ThreadPoolExecutor(max(threads, 1))
    works: Iterator[_Work] = map(start, slabs)
    if threads:
        works = _ahead((pool.submit(work).result for work in works), 2 * threads)
    try:
        with tqdm(desc=verb, total=sum(sizes), **options) as bar:
            for size, work in zip(sizes, works, strict=True):
                work()
                bar.update(size)
    finally:
        pool.shutdown(cancel_futures=True)
