"""The functions that kernels call. `planners.py` gives them their meaning in compiled code.

`axis_name` is a constant: a mesh axis name, a tuple of names, a replica group list whose ids are
positions in the launch, or None for all devices of the launch. `axis_index_groups` cuts each such
group into smaller ones. `x` is a scalar, an array, or a tuple of them that travels in one
rendezvous. With `out`, which has the same nesting, a call allocates no array.
"""

from typing import Any, NoReturn

from minirt.errors import FailedPreconditionError
from minirt.native.sites import outside_kernel_message


def _outside_kernel(name: str) -> NoReturn:
    raise FailedPreconditionError(outside_kernel_message(name))


def axis_index(axis_name: Any = None, *, axis_index_groups: Any = None) -> int:
    """This device's position in its group."""
    _outside_kernel("axis_index")


def axis_size(axis_name: Any = None, *, axis_index_groups: Any = None) -> int:
    """How many members this device's group has."""
    _outside_kernel("axis_size")


def block_range(n: int, axis_name: Any = None, *, axis_index_groups: Any = None) -> tuple[int, int]:
    """This member's `(start, stop)` when `n` items are cut as `P(axis_name)` cuts them."""
    _outside_kernel("block_range")


def barrier(axis_name: Any = None, *, axis_index_groups: Any = None) -> None:
    """Wait until every member of the group is here."""
    _outside_kernel("barrier")


def all_reduce(
    x: Any,
    axis_name: Any = None,
    op: str = "sum",
    *,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """Fold the members' `x` left to right with `op`: sum, prod, min or max. `out` may be `x`."""
    _outside_kernel("all_reduce")


def psum(x: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None) -> Any:
    """The sum over the group. Bools are counted, as int32."""
    _outside_kernel("psum")


def pmin(x: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None) -> Any:
    """The minimum over the group. A NaN is passed on."""
    _outside_kernel("pmin")


def pmax(x: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None) -> Any:
    """The maximum over the group. A NaN is passed on."""
    _outside_kernel("pmax")


def pmean(x: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None) -> Any:
    """The mean over devices, not elements. Bools and integers give float64."""
    _outside_kernel("pmean")


def psum_scatter(
    x: Any,
    axis_name: Any = None,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """This member's part of the sum: one index of `scatter_dimension` or, if tiled, its block."""
    _outside_kernel("psum_scatter")


def exclusive_scan(
    x: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None
) -> Any:
    """The sum over the members before this one. The first gets zeros."""
    _outside_kernel("exclusive_scan")


def all_gather(
    x: Any,
    axis_name: Any = None,
    *,
    axis: int = 0,
    tiled: bool = False,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """All members' `x`, stacked along a new `axis` or, if tiled, joined along it."""
    _outside_kernel("all_gather")


def all_to_all(
    x: Any,
    axis_name: Any = None,
    split_axis: int | None = None,
    concat_axis: int | None = None,
    *,
    tiled: bool = False,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """Send piece `j` of `split_axis` to member `j`, and lay what arrives along `concat_axis`."""
    _outside_kernel("all_to_all")


def ragged_all_to_all(
    x: Any, counts: Any, axis_name: Any = None, *, axis_index_groups: Any = None, out: Any = None
) -> tuple[Any, Any]:
    """Send the next `counts[j]` rows to member `j`. Returns the rows received and their counts.

    `out` is for the rows, or is a pair for the rows and the counts.
    """
    _outside_kernel("ragged_all_to_all")


def pbroadcast(
    x: Any,
    axis_name: Any = None,
    source: int | None = None,
    *,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """The `x` of member `source`."""
    _outside_kernel("pbroadcast")


def ppermute(
    x: Any,
    axis_name: Any = None,
    perm: Any = None,
    *,
    axis_index_groups: Any = None,
    out: Any = None,
) -> Any:
    """Send `x` along the (source, target) pairs of `perm`. Who gets nothing gets zeros."""
    _outside_kernel("ppermute")


def halo_exchange(
    block: Any,
    axis_name: Any = None,
    *,
    axis: int,
    width: int = 1,
    periodic: bool = False,
    axis_index_groups: Any = None,
) -> None:
    """Fill the outer `width` layers of `block` along `axis` from the neighbours' inner layers."""
    _outside_kernel("halo_exchange")


def with_halo(block: Any, width: int = 1, *, axis: int | None = None) -> Any:
    """A copy of `block` with `width` layers of zeros on both sides of `axis`, or of every axis."""
    _outside_kernel("with_halo")
