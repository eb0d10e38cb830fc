"""Global arrays traced into one device's program: the primitives that `minirt.numpy` is made of."""

from minirt.sharding.partition import Partition
from minirt.tracing.compaction import compress, flatnonzero
from minirt.tracing.deferred import apply_ufunc
from minirt.tracing.eager import host_fallback, operation
from minirt.tracing.promotion import result_type
from minirt.tracing.rules.alignment import align
from minirt.tracing.rules.blocks import exchange_rows
from minirt.tracing.rules.elementwise import (
    check,
    convert,
    elementwise,
    full,
    imag,
    iota,
    make_complex,
    real,
    where,
)
from minirt.tracing.rules.gather_scatter import scatter, take, take_along_axis
from minirt.tracing.rules.reductions import arg_reduce, cumulative, dot_general, reduce
from minirt.tracing.rules.resharding import replicate, reshard, unshard_axis
from minirt.tracing.rules.shapes import broadcast_to, reshape, transpose
from minirt.tracing.rules.slicing import concatenate, flip, pad, roll, slice_axis
from minirt.tracing.trace import Trace, Tracer, is_tracing, lift, partition_for
