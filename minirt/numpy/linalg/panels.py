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
        self._order = np.argsort(owners, kind="stable")
        """The columns, by their owners."""
        self._by_rows = Partition.even(mesh, (self.axes, ()), model.shape)
        self._by_owners = Partition(mesh, (self.axes, ()), (tuple(counts.tolist()), (n,)))

    def deal(self, x: Tracer) -> ir.Value:
        """This device's columns."""
        columns = tr.take(tr.reshard(x, self._by_rows).T, self._order, 0, "clip")
        return tr.reshard(columns, self._by_owners).value

    def collect(self, columns: ir.Value) -> Tracer:
        """The inverse of `deal`, sharded by rows."""
        rows = tr.reshard(Tracer(columns, self._by_owners).T, self._by_rows)
        return tr.take(rows, np.argsort(self._order), 1, "clip")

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
