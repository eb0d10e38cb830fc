"""A stack of matrix products, split into blocks that idle cores may take.

It has the shape of Goto and van de Geijn's ("Anatomy of high-performance matrix multiplication",
2008), but A is read where it lies, and so is B if it is not used often. Rows and columns may be
given as tables of offsets, so a convolution needs no matrix of patches.

The split follows from the lengths alone, and so does the order of every sum.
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
from minirt.devices.memory.allocator_native import align_to_line
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import copy_bytes, divide, stack
from minirt.native.language.structs import CACHE_LINE, WORD, Function, Struct, Words

_UNIT = CompilationUnit()
_DEPTH = 256
_PANEL_BYTES = _DEPTH * 256 + CACHE_LINE
_TABLE_BYTES = _DEPTH * WORD
_ROW_MULTIPLE = 24  # of every height of a tile
_FEW_ROWS = 16
_MOST_BLOCKS, _MOST_CHUNKS = target().most_cores, target().most_chunks
_MOST_UNSTREAMED_BYTES = 2**20
_MOST_PARTIAL_BYTES = 2**22
_CHUNK_CYCLES, _SHARING_CYCLES = target().chunk_cycles, target().sharing_cycles
_VECTOR_BYTES = target().vector_bytes
_MOST_ROWS = 384
"""In a block. Each block packs its own panels of B."""


class _MultiplyPanel(Function):
    def __call__(
        self,
        m: int,
        columns: int,
        depth: int,
        a: int,
        a_row: int,
        a_rows: int,
        a_columns: int,
        b: int,
        b_rows: int,
        c: int,
        c_row: int,
        adds: int,
    ) -> None: ...


class _PackPanel(Function):
    def __call__(
        self, b: int, b_rows: int, b_column: int, depth: int, columns: int, panel: int, strip: int
    ) -> None: ...


class _AddRow(Function):
    def __call__(self, total: int, part: int, count: int) -> None: ...


class Axis(Struct):
    """One of the stack's."""

    length: int
    a: int
    b: int
    c: int


class Product(Struct):
    """C[i, j] = sum over t of A[i, t] * B[t, j], for m, n > 0. Strides and offsets count bytes."""

    m: int
    n: int
    k: int
    a: int
    a_row: int
    a_column: int
    b: int
    b_row: int
    b_column: int
    c: int
    c_row: int
    a_rows: int
    """If not null, the offset of each row, in place of the stride. The next two are alike."""
    a_columns: int
    b_rows: int
    rank: int
    axes: Axis
    itemsize: int
    is_b_ready: int
    """Whether the rows of B are contiguous and in the dtype of C, so that it needs no packing."""
    strip: int
    multiply_panel: _MultiplyPanel
    pack_panel: _PackPanel
    add_row: _AddRow
    borrowed: InnerLoop
    """If not null, the loop of `numpy.matmul`, which does a block in place of those three."""


class _Plan(Struct):
    product: Product
    matrices: int
    rows: int
    columns: int
    terms: int
    """With the two before it, the lengths of a block."""
    depth: int
    blocks_in_chunk: int
    is_symmetric: int
    partial: int
    """A dense C for each block of terms but the first."""


@native
def _pieces(length: int, size: int) -> int:
    return 1 if length <= size else divide(length + size - 1, size)


@native
def _even_size(length: int, most: int, multiple: int) -> int:
    """Of the fewest pieces that are about `most` long at most."""
    return _pieces(_pieces(length, _pieces(length, most)), multiple) * multiple


@native
def _block_count(plan: _Plan) -> int:
    p = plan.product
    in_plane = _pieces(p.m, plan.rows) * _pieces(p.n, plan.columns)
    return plan.matrices * _pieces(p.k, plan.terms) * in_plane


@native
def _is_b_dense(p: Product) -> bool:
    """Whether a strip of B is as good as a packed one."""
    is_aligned = (p.b | p.b_row) & (_VECTOR_BYTES - 1) == 0
    return p.is_b_ready != 0 and is_aligned and p.b_row <= 2 * p.strip * p.itemsize


@native
def _refine(plan: _Plan, count: int) -> bool:
    """Halve the blocks in the way that costs least. False if every way costs too much."""
    p, is_streamed = plan.product, plan.depth < _DEPTH
    parts = _pieces(p.k, plan.terms)
    can_halve_terms = (
        plan.matrices == 1 and p.borrowed.address == 0 and plan.terms >= 4 * plan.depth
    )
    can_halve_terms = can_halve_terms and 2 * parts * p.m * p.n * p.itemsize <= _MOST_PARTIAL_BYTES
    can_halve_columns = min(plan.columns, p.n) > p.strip * (8 if is_streamed else 1)
    if can_halve_terms and (plan.terms >= 8 * plan.depth or not can_halve_columns):
        plan.terms = _even_size(p.k, plan.terms >> 1, plan.depth)
    elif can_halve_columns:
        plan.columns = _even_size(p.n, min(plan.columns, p.n) + 1 >> 1, p.strip)
    elif min(plan.rows, p.m) > (24 if _is_b_dense(p) else 48 if count < 4 else 144):
        plan.rows = _even_size(p.m, min(plan.rows, p.m) + 1 >> 1, _ROW_MULTIPLE)
    else:
        return False
    return _block_count(plan) > count


@native
def _split(plan: _Plan) -> int:
    """The number of chunks."""
    p = plan.product
    # A few rows use each element of B at once, so it is read from end to end, not in panels.
    is_streamed = p.m <= _FEW_ROWS and p.is_b_ready != 0 and p.b_rows == 0
    is_streamed = is_streamed and p.k * p.b_row > _MOST_UNSTREAMED_BYTES and p.n > 2 * p.strip
    plan.depth = 32 if is_streamed else _DEPTH
    plan.rows = _even_size(p.m, _MOST_ROWS, _ROW_MULTIPLE)
    plan.columns = _even_size(p.n, p.strip * (32 if p.m <= _FEW_ROWS else 4), p.strip)
    plan.terms = max(p.k, 1)
    row_vectors = _pieces(p.n, p.strip) * p.strip * p.itemsize // _VECTOR_BYTES
    cycles = plan.matrices * ((p.m + 6) * row_vectors * (p.k + 8) >> 1)
    wanted = min(cycles // _CHUNK_CYCLES, _MOST_CHUNKS) if cycles > _SHARING_CYCLES else 1
    while (count := _block_count(plan)) < min(wanted, _MOST_BLOCKS) and _refine(plan, count):
        pass
    plan.blocks_in_chunk = _pieces(_block_count(plan), wanted)
    return _pieces(_block_count(plan), plan.blocks_in_chunk)


@native
def _offsets(table: int, stride: int, first: int, count: int, memory: Words) -> int:
    if table:
        return table + first * WORD
    for t in range(count):
        memory[t] = (first + t) * stride
    return memory.address


@native
def _borrow(p: Product, m: int, n: int, a: int, b: int, c: int) -> bool:
    words = Words(stack(16 * WORD))
    words[0], words[1], words[2] = a, b, c
    words[3], words[4], words[5], words[6] = 1, m, p.k, n
    words[7] = words[8] = words[9] = 0
    words[10], words[11], words[12], words[13] = p.a_row, p.a_column, p.b_row, p.b_column
    words[14], words[15] = p.c_row, p.itemsize
    return run_loop(p.borrowed, words.address, words.address + 3 * WORD, words.address + 7 * WORD)


@native
def _multiply_block(plan: _Plan, block: int) -> bool:
    p = plan.product
    across, down = _pieces(p.n, plan.columns), _pieces(p.m, plan.rows)
    parts, left, top, part = _pieces(p.k, plan.terms), 0, 0, 0
    if across * down * parts > 1:
        left, block = block % across * plan.columns, divide(block, across)
        top, block = block % down * plan.rows, divide(block, down)
        part, block = block % parts, divide(block, parts)
    a, b, c, c_row = p.a + top * p.a_row, p.b, p.c, p.c_row
    for axis in range(p.rank - 1, -1, -1):
        own = p.axes[axis]
        index = block % own.length if axis else block
        block = divide(block, own.length) if axis else 0
        a, b, c = a + index * own.a, b + index * own.b, c + index * own.c
    if part:
        c_row = p.n * p.itemsize
        c = plan.partial + (part - 1) * p.m * c_row
    c += top * c_row
    m, right = min(plan.rows, p.m - top), min(left + plan.columns, p.n)
    if p.borrowed.address:
        return _borrow(p, m, right - left, a, b + left * p.b_column, c + left * p.itemsize)

    panel, panel_rows = align_to_line(stack(_PANEL_BYTES)), Words(stack(_TABLE_BYTES))
    a_memory, b_memory = Words(stack(_TABLE_BYTES)), Words(stack(_TABLE_BYTES))
    _offsets(0, p.strip * p.itemsize, 0, min(p.k, plan.depth), panel_rows)
    a_rows = p.a_rows + top * WORD if p.a_rows else 0
    is_in_place = p.is_b_ready != 0 and (m <= _FEW_ROWS or _is_b_dense(p))
    start = part * plan.terms
    stop = min(start + plan.terms, p.k)
    step, t = _even_size(stop - start, plan.depth, 16), start
    while t == start or t < stop:  # With no terms, C still gets zeros.
        depth = min(step, stop - t)
        a_columns = _offsets(p.a_columns, p.a_column, t, depth, a_memory)
        b_rows = _offsets(p.b_rows, p.b_row, t, depth, b_memory)
        j = left
        while j < right:
            columns, source, rows = min(p.strip, right - j), b + j * p.b_column, b_rows
            height = min(m, j + columns - top) if plan.is_symmetric else m
            if height > 0 and (columns < p.strip or not is_in_place):
                p.pack_panel(source, b_rows, p.b_column, depth, columns, panel, p.strip)
                source, rows = panel, panel_rows.address
            corner, adds = c + j * p.itemsize, t - start
            p.multiply_panel(
                height, columns, depth,
                a, p.a_row, a_rows, a_columns,
                source, rows,
                corner, c_row, adds,
            )  # fmt: skip
            j += p.strip
        t += step
    return True


@_UNIT.function
def _multiply_chunk(arguments: int, chunk: int, workspace: Workspace) -> int:
    plan = _Plan(arguments)
    first = chunk * plan.blocks_in_chunk
    for block in range(first, min(first + plan.blocks_in_chunk, _block_count(plan))):
        if not _multiply_block(plan, block):
            return 1
    return 0


@_UNIT.function
def _mirror_chunk(arguments: int, chunk: int, workspace: Workspace) -> int:
    """Fill `_FEW_ROWS` rows below the diagonal of a symmetric C."""
    p = Product(arguments)
    top = chunk * _FEW_ROWS
    bottom = min(top + _FEW_ROWS, p.m)
    for j in range(bottom):
        for i in range(max(top, j + 1), bottom):
            if p.itemsize == 4:
                copy_bytes(p.c + i * p.c_row + j * 4, p.c + j * p.c_row + i * 4, 4)
            else:
                copy_bytes(p.c + i * p.c_row + j * 8, p.c + j * p.c_row + i * 8, 8)
    return 0


@native
def _is_gram_matrix(p: Product) -> bool:
    """Whether B is the transpose of A, and half of C is worth saving."""
    is_mirrored = p.a == p.b and p.a_row == p.b_column and p.a_column == p.b_row and p.m == p.n
    is_plain = p.rank | p.a_rows | p.b_rows | p.borrowed.address == 0
    return is_mirrored and is_plain and p.n > p.strip and p.k >= 128


@_UNIT.function
def multiply(p: Product) -> bool:
    """False if memory ran out."""
    plan = _Plan(stack(_Plan.SIZE))
    plan.product, plan.matrices, plan.is_symmetric, plan.partial = p, 1, _is_gram_matrix(p), 0
    for axis in range(p.rank):
        plan.matrices *= p.axes[axis].length
    chunks = _split(plan)
    others, row_bytes = _pieces(p.k, plan.terms) - 1, p.n * p.itemsize
    workspace = Workspace(stack(Workspace.SIZE))
    if others:
        plan.partial = scratch(open_workspace(workspace.address), others * p.m * row_bytes)
        if plan.partial == 0:
            empty_workspace(workspace)
            return False
    if chunks == 1 and p.borrowed.address == 0:
        code = _multiply_chunk(plan.address, 0, Workspace(0))
    else:
        code = parallel_for(Chunk.of(_multiply_chunk), plan.address, chunks)
    for part in range(others):
        for i in range(p.m):
            first = i if plan.is_symmetric else 0
            source = plan.partial + (part * p.m + i) * row_bytes + first * p.itemsize
            p.add_row(p.c + i * p.c_row + first * p.itemsize, source, p.n - first)
    if others:
        empty_workspace(workspace)
    if plan.is_symmetric:
        parallel_for(Chunk.of(_mirror_chunk), p.address, _pieces(p.m, _FEW_ROWS))
    return code == 0
