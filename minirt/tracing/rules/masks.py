"""Reading and assigning a `Masked`."""

from collections.abc import Sequence

from minirt.tracing.masked import Masked
from minirt.tracing.rules.alignment import check_broadcasts, fit
from minirt.tracing.rules.elementwise import convert, where
from minirt.tracing.rules.indexing import Part, _select
from minirt.tracing.rules.shapes import reshape
from minirt.tracing.rules.slicing import unmoved
from minirt.tracing.trace import Tracer


def get_masked(x: Tracer, parts: Sequence[Part], mask: Tracer) -> Masked:
    """`x[key]`, where `mask` is the key's only array."""
    selection = _select(x.shape, parts)
    view = unmoved(selection.view(x))
    return Masked(view, reshape(mask, (mask.size, *[1] * (view.ndim - selection.first - 1))))


def set_masked(x: Tracer, parts: Sequence[Part], mask: Tracer, value: Masked) -> Tracer:
    """`x` after `x[key] = value`."""
    old = get_masked(x, parts, mask)
    view, mask, new = old.elements, old.selected, convert(old.lined_up(value), x.dtype)
    check_broadcasts(new.shape, view.shape)
    if view.partition.used_axes:
        mask, new = fit(mask, view.partition), fit(new, view.partition)
    return _select(x.shape, parts).with_view(x, where(mask, new, view))
