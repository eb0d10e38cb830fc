"""Fourier transforms along one axis, split over idle cores.

Signals whose length has only small prime factors are transformed side by side, one in each lane. A
long one is folded into a matrix, and transformed along both its axes (Bailey, "FFTs in external or
hierarchical memory", 1990). The rest go to NumPy's pocketfft.
"""

from minirt.compile.ir.target import target
from minirt.compile.llvm.ufunc_loops_native import InnerLoop, run_loop
from minirt.devices.execution.parallel_native import (
    Chunk,
    Workspace,
    empty_workspace,
    open_workspace,
    parallel_for,
    scratch,
)
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import WORD, Function, Struct, Words

_UNIT = CompilationUnit()
_CHUNK_CYCLES, _SHARING_CYCLES = target().chunk_cycles, target().sharing_cycles
_ELEMENT_BYTES = 2 * target().vector_bytes
_MOST_CHUNKS = target().most_chunks
_LONGEST_IN_CACHE = max(target().l2_bytes // (2 * _ELEMENT_BYTES), 2048)
_LONGEST_IN_LANES = 2**16
_SHORTEST_FOLDED = 512
_UNTANGLED_TOGETHER = max(_CHUNK_CYCLES // 6, _ELEMENT_BYTES)


class _Move(Function):
    def __call__(self, buffer: int, first: int, stride: int, count: int, length: int) -> None: ...


class _TabulateRoots(Function):
    def __call__(self, table: int, n: int) -> None: ...


class _RunPass(Function):
    def __call__(
        self,
        result: int,
        source: int,
        radix: int,
        m: int,
        s: int,
        roots: int,
        root_step: int,
        swaps: int,
        scale: float,
    ) -> None: ...


class _Twist(Function):
    def __call__(self, buffer: int, count: int, first_column: int, n: int, swaps: int) -> None: ...


class _UntangleLanes(Function):
    def __call__(self, result: int, source: int, half: int, roots: int) -> None: ...


class _UntangleRow(Function):
    def __call__(self, result: int, source: int, half: int, start: int, stop: int) -> None: ...


class Transform(Struct):
    """Of an array (outer, length, inner) that is not empty. For a real one, `inner` is 1."""

    source: int
    result: int
    outer: int
    inner: int
    n: int
    """The length of the whole signal."""
    source_length: int
    result_length: int
    source_itemsize: int
    result_itemsize: int
    is_inverse: int
    borrowed: InnerLoop
    borrowed_scale: int
    """The address of the factor, in the precision of the arrays."""
    rows_in: _Move
    rows_out: _Move
    columns_in: _Move
    columns_out: _Move
    tabulate_roots: _TabulateRoots
    run_pass: _RunPass
    run_rare_pass: _RunPass
    largest_radix: int
    """If this is above 8, `run_rare_pass` has the prime factors of `n` that are."""
    twist: _Twist
    untangle_lanes: _UntangleLanes
    untangle_row: _UntangleRow


class _Sweep(Struct):
    """The transforms of `planes` times `lines` signals, in groups that fill the lanes."""

    transform: Transform
    source: int
    result: int
    planes: int
    lines: int
    length: int
    """In complex elements."""
    is_by_rows: int
    whole: int
    """In the first half of a folded transform: the length of that. Otherwise 0."""
    scale: float
    roots: int
    groups_in_chunk: int


@native
def _itemsize(t: Transform) -> int:
    return max(t.source_itemsize, t.result_itemsize)


@native
def _lanes(t: Transform) -> int:
    return _ELEMENT_BYTES // _itemsize(t)


@native
def _is_real(t: Transform) -> bool:
    return t.source_itemsize != t.result_itemsize


@native
def _radix(t: Transform, n: int) -> int:
    """That of the next pass, or 0. Sixteen is two fours, as a pass of two gains little."""
    if n & 7 == 0 and n & 31 != 16:
        return 8
    if n & 1 == 0:
        return 2 if n & 2 else 4
    for radix in range(3, t.largest_radix + 1, 2):
        if n % radix == 0:
            return radix
    return 0


@native
def _transform_group(w: _Sweep, plane: int, line: int, x: int, y: int) -> None:
    """`x` and `y` are the two buffers."""
    t, n = w.transform, w.length
    count, itemsize, untangles = w.lines - line, _itemsize(t), w.is_by_rows != 0 and _is_real(t)
    corner, stride = (plane * n * w.lines + line) * itemsize, w.lines * itemsize
    if w.is_by_rows:
        stride = t.source_length * t.source_itemsize
        t.rows_in(x, w.source + line * stride, stride, count, 2 * stride // itemsize)
    else:
        t.columns_in(x, w.source + corner, stride, count, n)
    if untangles and t.is_inverse:
        t.untangle_lanes(y, x, n, w.roots)
        x, y = y, x
    m, s = n, 1
    while m > 1:
        radix = _radix(t, m)
        m //= radix
        scale = w.scale if m == 1 else 1.0
        run_pass = t.run_pass if radix <= 8 else t.run_rare_pass
        run_pass(y, x, radix, m, s, w.roots, 1 + untangles, t.is_inverse, scale)
        x, y, s = y, x, s * radix
    if untangles and not t.is_inverse:
        copy_bytes(x + n * _ELEMENT_BYTES, x, _ELEMENT_BYTES)
        t.untangle_lanes(y, x, n, w.roots)
        x = y
    if w.whole:
        t.twist(x, n, line, w.whole, t.is_inverse)
        t.rows_out(x, w.result + line * n * itemsize, n * itemsize, count, 2 * n)
    elif w.is_by_rows:
        stride = t.result_length * t.result_itemsize
        t.rows_out(x, w.result + line * stride, stride, count, 2 * stride // itemsize)
    else:
        t.columns_out(x, w.result + corner, stride, count, n)


@native
def _borrow_group(w: _Sweep, plane: int, line: int) -> bool:
    t, words = w.transform, Words(stack(11 * WORD))
    source_line, result_line = t.source_itemsize, t.result_itemsize
    words[9], words[10] = t.inner * source_line, t.inner * result_line
    if w.is_by_rows:
        source_line, result_line = source_line * t.source_length, result_line * t.result_length
    words[0] = w.source + plane * t.source_length * words[9] + line * source_line
    words[2] = w.result + plane * t.result_length * words[10] + line * result_line
    words[1], words[3] = t.borrowed_scale, min(w.lines - line, _lanes(t) * w.groups_in_chunk)
    words[4], words[5] = t.source_length, t.result_length
    words[6], words[7], words[8] = source_line, 0, result_line
    return run_loop(t.borrowed, words.address, words.address + 3 * WORD, words.address + 6 * WORD)


@native
def _groups_in_plane(w: _Sweep) -> int:
    return (w.lines - 1) // _lanes(w.transform) + 1


@_UNIT.function
def _own_chunk(arguments: int, chunk: int, workspace: Workspace) -> int:
    w = _Sweep(arguments)
    # The extra lines also keep the two buffers in different sets of the cache.
    nbytes, groups = (w.length + 11) * _ELEMENT_BYTES, _groups_in_plane(w)
    memory, first = scratch(workspace, 2 * nbytes), chunk * w.groups_in_chunk
    if memory == 0:
        return 1
    for group in range(first, min(first + w.groups_in_chunk, w.planes * groups)):
        line = group % groups * _lanes(w.transform)
        _transform_group(w, group // groups, line, memory, memory + nbytes)
    return 0


@_UNIT.function
def _borrowed_chunk(arguments: int, chunk: int, workspace: Workspace) -> int:
    """It stays within one plane, as each call makes a plan of its own."""
    w = _Sweep(arguments)
    chunks = (_groups_in_plane(w) - 1) // w.groups_in_chunk + 1
    line = chunk % chunks * w.groups_in_chunk * _lanes(w.transform)
    return not _borrow_group(w, chunk // chunks, line)


@native
def _share(w: _Sweep, cycles: int) -> int:
    """The number of chunks, for groups that take so many cycles."""
    groups = w.planes * _groups_in_plane(w)
    w.groups_in_chunk = max(_CHUNK_CYCLES // cycles, groups // _MOST_CHUNKS) + 1
    if groups * cycles <= _SHARING_CYCLES:
        w.groups_in_chunk = groups
    return (groups - 1) // w.groups_in_chunk + 1


@native
def _sweep(w: _Sweep) -> bool:
    t = w.transform
    roots = t.n if w.is_by_rows else w.length
    workspace, code = open_workspace(stack(Workspace.SIZE)), 1
    w.roots = scratch(workspace, roots * _itemsize(t) + _ELEMENT_BYTES)
    if w.roots:
        t.tabulate_roots(w.roots, roots)
        code = parallel_for(Chunk.of(_own_chunk), w.address, _share(w, 50 * w.length))
    empty_workspace(workspace)
    return code == 0


@_UNIT.function
def _untangle_chunk(arguments: int, chunk: int, workspace: Workspace) -> int:
    """The last chunk takes what is left over."""
    w, start = _Sweep(arguments), chunk * _UNTANGLED_TOGETHER
    count = w.length + 1 - w.transform.is_inverse
    stop = count if count - start < 2 * _UNTANGLED_TOGETHER else start + _UNTANGLED_TOGETHER
    w.transform.untangle_row(w.result, w.source, w.length, start, stop)
    return 0


@native
def _untangle(w: _Sweep, source: int, result: int, n: int) -> None:
    w.source, w.result, w.length = source, result, n
    count = n + 1 - w.transform.is_inverse
    parallel_for(Chunk.of(_untangle_chunk), w.address, max(count // _UNTANGLED_TOGETHER, 1))


@native
def _fold(w: _Sweep, n: int) -> bool:
    t, scale, height, divisor = w.transform, w.scale, 1, 1
    while divisor * divisor <= n:
        height = divisor if n % divisor == 0 else height
        divisor += 1
    itemsize, is_real, workspace = _itemsize(t), _is_real(t), open_workspace(stack(Workspace.SIZE))
    spare = scratch(workspace, (n + 1) * itemsize) if is_real else 0
    ok = spare != 0 or not is_real
    w.planes, w.is_by_rows = 1, 0
    for row in range(t.outer if ok else 0):
        source = t.source + row * t.source_length * t.source_itemsize
        result = t.result + row * t.result_length * t.result_itemsize
        if is_real and t.is_inverse:
            _untangle(w, source, spare, n)
        w.source = spare if is_real and t.is_inverse else source
        w.result = spare if is_real and not t.is_inverse else result
        w.length, w.lines, w.whole, w.scale = height, n // height, n, 1.0
        ok = ok and _sweep(w)
        w.source, w.length, w.lines, w.whole, w.scale = w.result, n // height, height, 0, scale
        ok = ok and _sweep(w)
        if is_real and not t.is_inverse:
            copy_bytes(spare + n * itemsize, spare, itemsize)
            _untangle(w, spare, result, n)
    empty_workspace(workspace)
    return ok


@_UNIT.function
def transform(t: Transform) -> bool:
    """False if memory ran out."""
    w, n = _Sweep(stack(_Sweep.SIZE)), t.n >> 1 if _is_real(t) else t.n
    w.transform, w.source, w.result, w.length, w.whole = t, t.source, t.result, n, 0
    w.is_by_rows, w.scale = t.inner == 1, 1.0 / t.n if t.is_inverse else 1.0
    w.planes, w.lines = 1 if w.is_by_rows else t.outer, t.outer if w.is_by_rows else t.inner
    rest = n
    while rest > 1 and _radix(t, rest):
        rest //= _radix(t, rest)
    spectrum = t.source_length if t.is_inverse else t.result_length
    fits = t.source_length == n if not _is_real(t) else t.n == 2 * n and spectrum == n + 1
    if fits and rest == 1 and n > 1 and t.run_pass.address:
        fills_lanes = 4 * w.lines > _lanes(t)
        if w.is_by_rows and (n > _LONGEST_IN_CACHE or (n >= _SHORTEST_FOLDED and not fills_lanes)):
            return _fold(w, n)
        if fills_lanes and n <= _LONGEST_IN_LANES:
            return _sweep(w)
    _share(w, 50 * t.n)
    chunks = w.planes * ((_groups_in_plane(w) - 1) // w.groups_in_chunk + 1)
    return parallel_for(Chunk.of(_borrowed_chunk), w.address, chunks) == 0
