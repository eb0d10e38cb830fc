"""Sorting and selecting in a row of plain numbers. A few rounds of our own quicksort split a long
row into pieces for idle cores, or find the pieces that matter, and NumPy sorts those."""

from minirt.compile.ir.target import target
from minirt.devices.execution.parallel_native import Chunk, Workspace, parallel_for, usable_cores
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import I32, WORD, Function, Struct, Words

_UNIT = CompilationUnit()
_SAMPLES = 63
_LEAST_SPLIT = 256
_LEAST_SHARED_PIECE = target().sharing_cycles // 8
# Where vectors cannot be compressed our rounds are slower than NumPy's, and repay a few cores.
_MOST_PIECES = 2 * target().most_cores if target().can_compress else 4
_MOST_PENDING = 64
_MOST_RANKS = 64
_MOVES_IN_INSERTION = 8
_SIGN = -(2**63)


class _Sort(Function):
    def __call__(self, row: int, n: int, unused: int) -> I32: ...


class _Partition(Function):
    def __call__(self, row: int, n: int, pivot: int) -> int: ...


class Sorter(Struct):
    """The code for one dtype."""

    itemsize: int
    sort: _Sort
    partition: _Partition
    """Null if there is none. It moves the elements below the pivot to the front."""
    partition_ties: _Partition
    """Those equal to it as well."""
    is_uint64: int
    """As keys with their positions are. Those are often nearly in order, and worth a try."""


class _Pieces(Struct):
    sorter: Sorter
    row: int
    edges: Words
    step: int
    """A piece reaches from one edge to the one that is so many places later."""


@native
def _sort(s: Sorter, row: int, start: int, stop: int) -> bool:
    return stop - start < 2 or s.sort(row + start * s.itemsize, stop - start, 0) >= 0


@native
def _split(s: Sorter, row: int, start: int, stop: int, sample: int, pivot: int) -> int:
    """Partition at the sample with this rank, which is copied to `pivot`. Gives the edge."""
    samples, n, size, seed = stack(_SAMPLES * WORD), stop - start, s.itemsize, start + stop
    row += start * size
    for i in range(_SAMPLES):
        seed = seed * 6364136223846793005 + 1442695040888963407
        copy_bytes(samples + i * size, row + (seed >> 16 & 2**47 - 1) % n * size, size)
    s.sort(samples, _SAMPLES, 0)
    copy_bytes(pivot, samples + sample * size, size)
    return start + s.partition(row, n, pivot)


@_UNIT.function
def _split_piece(arguments: int, piece: int, workspace: Workspace) -> int:
    p, pivot = _Pieces(arguments), stack(WORD)
    s, middle = p.sorter, p.edges[piece * p.step]
    start, stop = middle, p.edges[(piece + 1) * p.step]
    if stop - start >= _LEAST_SPLIT:
        middle = _split(s, p.row, start, stop, _SAMPLES // 2, pivot)
        if middle == start:
            middle += s.partition_ties(p.row + start * s.itemsize, stop - start, pivot)
    p.edges[piece * p.step + p.step // 2] = middle
    return 0


@_UNIT.function
def _sort_piece(arguments: int, piece: int, workspace: Workspace) -> int:
    p = _Pieces(arguments)
    return not _sort(p.sorter, p.row, p.edges[piece], p.edges[piece + 1])


@native
def _insert(words: Words, low: int, i: int) -> int:
    """Move an element back, to no lower than `low`, and give the distance."""
    word, j = words[i], i
    while j > low and words[j - 1] ^ _SIGN > word ^ _SIGN:
        words[j] = words[j - 1]
        j -= 1
    words[j] = word
    return i - j


@_UNIT.function
def _insertion_sort_piece(arguments: int, piece: int, workspace: Workspace) -> int:
    """Gives up, with 1, once its elements have moved too far."""
    p = _Pieces(arguments)
    start, stop = p.edges[piece], p.edges[piece + 1]
    budget = (stop - start) >> 3
    for i in range(start + 1, stop):
        budget += _MOVES_IN_INSERTION - _insert(Words(p.row), start, i)
        if budget < 0:
            return 1
    return 0


@native
def _sorts_by_insertion(p: _Pieces, n: int, count: int) -> bool:
    for piece in range(count + 1):
        p.edges[piece] = n * piece // count
    if parallel_for(Chunk.of(_insertion_sort_piece), p.address, count):
        return False
    budget = n
    for piece in range(1, count):
        for i in range(p.edges[piece], p.edges[piece + 1]):
            if (distance := _insert(Words(p.row), 0, i)) == 0:
                break
            budget -= distance
            if budget < 0:
                return False
    return True


@_UNIT.function
def sort_row(s: Sorter, row: int, n: int) -> bool:
    """False if memory ran out, here and below."""
    count = 1
    while s.partition.address and count < _MOST_PIECES and n >= 2 * count * _LEAST_SHARED_PIECE:
        count *= 2
    if count == 1:
        return _sort(s, row, 0, n)
    p = _Pieces(stack(_Pieces.SIZE))
    p.sorter, p.row, p.step, p.edges = s, row, count, Words(stack((_MOST_PIECES + 1) * WORD))
    if s.is_uint64 and _sorts_by_insertion(p, n, count):
        return True
    if usable_cores() == 1:
        return _sort(s, row, 0, n)
    p.edges[0], p.edges[count] = 0, n
    while p.step > 1:
        parallel_for(Chunk.of(_split_piece), p.address, count // p.step)
        p.step >>= 1
    return parallel_for(Chunk.of(_sort_piece), p.address, count) == 0


@_UNIT.function
def select_in_row(s: Sorter, row: int, n: int, ranks: Words, count: int) -> bool:
    """Put the elements of these ranks where a sort would, with the others on their proper sides."""
    if s.partition.address == 0 or count > _MOST_RANKS:
        return _sort(s, row, 0, n)
    pending, pivot = Words(stack(2 * _MOST_PENDING * WORD)), stack(WORD)
    pending[0], pending[1], top = 0, n, 2
    budget = 16 * n  # which only bad luck with the pivots uses up
    while top:
        top -= 2
        start, stop, rank = pending[top], pending[top + 1], -1
        for i in range(count):
            rank = ranks[i] if rank < 0 and start <= ranks[i] < stop else rank
        if rank < 0:
            continue
        middle = after = start
        if stop - start >= _LEAST_SPLIT and budget > 0 and top + 4 <= 2 * _MOST_PENDING:
            budget -= stop - start
            # A pivot a little nearer the middle most likely leaves the rank in the smaller part.
            sample = (rank - start) * _SAMPLES // (stop - start)
            sample += 3 if 2 * sample < _SAMPLES else -3
            middle = after = _split(s, row, start, stop, sample, pivot)
            if middle == start:
                after += s.partition_ties(row + start * s.itemsize, stop - start, pivot)
        if after > start:
            pending[top], pending[top + 1] = start, middle
            pending[top + 2], pending[top + 3] = after, stop
            top += 4
        elif not _sort(s, row, start, stop):
            return False
    return True


@_UNIT.function
def break_ties(
    s: Sorter, order: Words, words: Words, keys: Words, n: int, start: int, stop: int, bits: Words
) -> bool:
    """`words` are sorted, and hold the high bits of `keys - least` above a position. Write the
    positions to `order`, in the order of the whole keys, for the runs of equal high bits that begin
    from `start` to `stop`. `bits` has that least key, the bits dropped, and those of a position."""
    least, dropped, width = bits[0], bits[1], bits[2]
    mask, i = (1 << width) - 1, start
    if dropped == 0:
        for i in range(start, stop):
            order[i] = words[i] & mask
        return True
    while 0 < i < stop and (words[i] ^ words[i - 1]) >> width == 0:
        i += 1
    while i < stop:
        end = i + 1
        while end < n and (words[end] ^ words[i]) >> width == 0:
            end += 1
        if end == i + 1:
            order[i] = words[i] & mask
        else:
            is_sorted = True
            for j in range(i, end):
                position = words[j] & mask
                order[j] = (keys[position] - least & (1 << dropped) - 1) << width | position
                is_sorted = is_sorted and (j == i or 0 <= order[j - 1] < order[j])
            if not (is_sorted or _sort(s, order.address, i, end)):
                return False
            for j in range(i, end):
                order[j] &= mask
        i = end
    return True
