"""Give two operands' blocks equal lengths on the devices, along the dimensions that they share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.tracing.rules.blocks import reduce_block, replaced, slice_block


class Shared(NamedTuple):
    """A dimension that both operands have."""

    dims: tuple[int, int]
    stretched: int | None
    """The operand whose length the host knows to be 1 here, and to be broadcast."""
    is_sure: bool
    """Whether the host knows that the blocks fit together."""
    may_stretch: bool
    groups: ir.Groups | None
    """The devices over which both are cut, if they are."""


class _Comparison:
    """What the devices find out about a dimension of which the host is not sure."""

    def __init__(self, b: ir.Builder, blocks: Sequence[ir.Value], shared: Shared) -> None:
        self._b, self._shared = b, shared
        own = [b.size_value(x.shape[dim]) for x, dim in zip(blocks, shared.dims, strict=True)]
        self._totals, self._start, self.is_alike = own, b.size_value(0), b.compare("EQ", *own)
        if shared.groups:
            row = b.concatenate([b.reshape(n, [1, 1]) for n in own], 1)
            table = b.all_gather(row, 0, shared.groups)
            cuts = [b.reshape(slice_block(b, table, 1, i, 1), table.shape[:1]) for i in (0, 1)]
            self._totals = [reduce_block(b, cut, [0], "sum") for cut in cuts]
            self.is_alike = reduce_block(b, b.compare("EQ", *cuts), [0], "and")
            ranks = {device: rank for group in shared.groups for rank, device in enumerate(group)}
            rank = b.element(b.constant([ranks[i] for i in sorted(ranks)]), b.partition_id())
            self._start = reduce_block(b, slice_block(b, cuts[0], 0, 0, rank), [0], "sum")
        fits, one = b.compare("EQ", *self._totals), b.size_value(1)
        may_stretch = b.select(fits, b.constant(False), b.constant(shared.may_stretch))
        self._stretches = [
            b.elementwise("and", may_stretch, b.compare("EQ", total, one)) for total in self._totals
        ]
        ok = b.elementwise("or", fits, b.elementwise("or", *self._stretches))
        message = "The operands' shapes do not fit together: they have lengths {} and {}."
        b.check(ok, InvalidArgumentError, message, *self._totals)
        self.length = b.select(self._stretches[0], own[1], own[0])

    def _either(self, condition: ir.Value, n: ir.Length, otherwise: ir.Length = 0) -> ir.Value:
        return self._b.select(condition, self._b.size_value(n), self._b.size_value(otherwise))

    def fitted(self, x: ir.Value, which: int) -> ir.Value:
        """A length of 1 goes to every device. The second operand is cut again as the first is."""
        b, dim, stretches = self._b, self._shared.dims[which], self._stretches[which]
        start: ir.Length = 0
        if groups := self._shared.groups:
            moves = stretches
            if which:
                moves = b.elementwise("not", b.elementwise("or", self.is_alike, self._stretches[0]))
                start = self._either(stretches, 0, self._either(moves, self._start))
            sent = self._either(moves, x.shape[dim])
            total = self._either(moves, self._totals[which])
            whole = b.all_gather(slice_block(b, x, dim, 0, sent), dim, groups, total)
            kept = slice_block(b, x, dim, 0, b.size_sub(x.shape[dim], sent))
            x = b.concatenate([whole, kept], dim)
        return slice_block(b, x, dim, start, self.length, self._either(stretches, 0, 1))


def matched(
    b: ir.Builder,
    blocks: Sequence[ir.Value],
    shared: Sequence[Shared],
    compute: Callable[[ir.Value, ir.Value], ir.Value],
) -> ir.Value:
    """`compute` of the blocks, once each shared dimension has one length in both."""
    blocks = list(blocks)
    for dimension in shared:
        if (which := dimension.stretched) is not None:
            x, dim = blocks[which], dimension.dims[which]
            n = blocks[1 - which].shape[dimension.dims[1 - which]]
            x = slice_block(b, x, dim, 0, 1)
            blocks[which] = b.broadcast_in_dim(x, replaced(x.shape, dim, n), range(x.ndim))
    unsure = [(item, _Comparison(b, blocks, item)) for item in shared if not item.is_sure]
    if not unsure:
        return compute(*blocks)

    def branch(are_alike: bool) -> ir.Value:
        fitted = list(blocks)
        for item, comparison in unsure:
            fitted = [
                slice_block(b, x, dim, 0, comparison.length)
                if are_alike
                else comparison.fitted(x, which)
                for which, (x, dim) in enumerate(zip(fitted, item.dims, strict=True))
            ]
        return compute(*fitted)

    are_alike = unsure[0][1].is_alike
    for _, comparison in unsure[1:]:
        are_alike = b.elementwise("and", are_alike, comparison.is_alike)
    return b.case(are_alike, [lambda: branch(False), lambda: branch(True)])[0]
