"""A square matrix whose columns are dealt to all devices in turn, a panel of them at a time.

Each device keeps its columns as the rows of one array, which is how LAPACK wants them. As a
factorisation moves to the right, all devices then keep about the same share of what is left.
"""

from typing import NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.compile.ir.blas_windows import Window
from minirt.sharding.partition import member_index
from minirt.tracing import Partition, Tracer
from minirt.tracing.rules.blocks import flatten_block
from minirt.tracing.trace import current_trace

_WIDEST = 128
"""Wider panels make products faster, but one device factors each while the others wait."""
_NARROWEST = 16
_LEAST_ROUNDS = 4


class Panel(NamedTuple):
    start: ir.Length
    """Its first column, and the row where it meets the diagonal."""
    width: ir.Length
    height: ir.Length
    """From the diagonal down."""
    owner: ir.Length
    is_mine: ir.Length
    """1 on its owner, and elsewhere 0."""
    local_start: ir.Length
    """Among its owner's columns. Elsewhere 0."""
    done: ir.Length
    """How many of this device's panels lie in it or before it."""


class Panels:
    """The geometry for matrices with the shape and the mesh of `model`."""

    def __init__(self, model: Tracer) -> None:
        self.trace = trace = current_trace()
        self.b, mesh, n = trace.builder, trace.mesh, model.shape[0]
        used = sum(model.partition.axes, ())
        self.axes = (*used, *(name for name in mesh.axis_names if name not in used))
        self.members, self.groups = mesh.size, trace.group(self.axes)
        width = min(max(n // (_LEAST_ROUNDS * mesh.size), _NARROWEST), _WIDEST, n // mesh.size)
        owners, me = np.arange(n) // width % mesh.size, member_index(mesh, self.axes)
        counts = np.bincount(owners)
        self.n, self.width, self.me = trace.integer(n), trace.integer(width), trace.integer(me)
        self.count, self.own_columns = trace.integer(-(-n // width)), trace.integer(counts[me])
        self._most_columns = trace.integer(counts[0])
        self._by_rows = Partition.even(mesh, (self.axes, ()), model.shape)

    def _scaled(self, x: ir.Value, name: str, n: ir.Length) -> ir.Value:
        return self.b.elementwise(name, x, self.b.size_value(n))

    def _column(self, local: ir.Value, member: ir.Value) -> ir.Value:
        """Which column of the matrix a member's column is."""
        b, rounds = self.b, self._scaled(local, "divide", self.width)
        panels = b.elementwise("add", self._scaled(rounds, "multiply", self.members - 1), member)
        return b.elementwise("add", local, self._scaled(panels, "multiply", self.width))

    def deal(self, x: Tracer) -> ir.Value:
        """This device's columns. Each has as many as the first, so some end with unused ones."""
        b, block = self.b, tr.reshard(x, self._by_rows).value
        shape, height = (self.members, self._most_columns), block.shape[0]
        columns = self._column(b.iota(ir.INDEX, shape, 1), b.iota(ir.INDEX, shape, 0))
        pieces = b.transpose(b.take(block, columns, 1), (1, 0, 2))
        rows = b.reshape(pieces, (b.size_mul(self.members, height), self._most_columns))
        counts = b.broadcast_in_dim(b.size_value(height), [self.members], ())
        return b.transpose(b.ragged_all_to_all(rows, counts, self.groups, self.n), (1, 0))

    def collect(self, columns: ir.Value) -> Tracer:
        """The inverse of `deal`, sharded by rows."""
        b, height = self.b, self.trace.block_length(self._by_rows, 0)
        counts, total = (
            self.trace.vector(self._by_rows.lengths[0]),
            b.size_mul(self.members, height),
        )
        rows = b.ragged_all_to_all(b.transpose(columns, (1, 0)), counts, self.groups, total)
        column = b.iota(ir.INDEX, [self.n])
        panel = self._scaled(column, "divide", self.width)
        owner = self._scaled(panel, "remainder", self.members)
        earlier = self._scaled(self._scaled(panel, "divide", self.members), "multiply", self.width)
        local = b.elementwise("add", earlier, self._scaled(column, "remainder", self.width))
        piece = self._scaled(owner, "multiply", b.size_mul(height, self._most_columns))
        shape = height, self.n
        places = b.elementwise(
            "add",
            b.broadcast_in_dim(b.elementwise("add", piece, local), shape, [1]),
            self._scaled(b.iota(ir.INDEX, shape, 0), "multiply", self._most_columns),
        )
        return Tracer(b.take(flatten_block(b, rows), places, 0), self._by_rows)

    def panel(self, k: ir.Length) -> Panel:
        b, members = self.b, self.members
        start, rounds = b.size_mul(k, self.width), b.size_div(k, members)
        height, owner = b.size_sub(self.n, start), b.size_sub(k, b.size_mul(rounds, members))
        is_mine = b.convert(b.compare("EQ", b.size_value(owner), b.size_value(self.me)), ir.INDEX)
        done = b.size_div(b.size_sub(b.size_add(k, members), self.me), members)
        local_start = b.size_mul(rounds, self.width, is_mine)
        return Panel(
            start, b.size_min(self.width, height), height, owner, is_mine, local_start, done
        )

    def at(self, columns: ir.Value, row: ir.Length, local_column: ir.Length) -> Window:
        return Window(columns, self.b.size_add(self.b.size_mul(local_column, self.n), row))

    def from_owner(self, p: Panel, x: ir.Value) -> ir.Value:
        return self.b.collective_broadcast(x, self.groups, p.owner)

    def share(self, p: Panel, columns: ir.Value, top: ir.Length, height: ir.Length) -> ir.Value:
        """These rows of the panel, on every device."""
        return self.from_owner(p, self.b.slice(columns, (p.local_start, top), (p.width, height)))
