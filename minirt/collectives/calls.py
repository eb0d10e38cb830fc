"""The native functions that compiled code calls, whichever front end made it.

Each is `i64 function(operands, count, *words)`, with every parameter an i64, and is imported by its
`.symbol`. `operands` is an array of `count` `Operand`s. The first word is the index of the group's
key (`groups.resolve.group_key`) among the program's `group_keys`. A result of 0 means that the
launch has failed, and the caller must return at once.

An operand with `has_target` brings its own target, whose shape is checked. Otherwise the callee
allocates one from the task's allocator, and fills in its data, shape, strides and owner. An array
of more than 16 KiB must not lie on the stack: after a failure, MPI may still be reading it.

A reduction's `op` indexes `ops.REDUCTIONS`. Each operand's `reduce_op` and `convert` come from
`reduce_ops_native`; for a joint op, the first operand's `reduce_op` is a `Combine` instead.
"""

from minirt.collectives.algorithms.all_gather_native import (
    all_gather,
    all_to_all,
    ragged_all_to_all,
)
from minirt.collectives.algorithms.all_reduce_native import all_reduce
from minirt.collectives.algorithms.axis_index_native import block_range, rank_and_size
from minirt.collectives.algorithms.broadcast_native import barrier, pbroadcast
from minirt.collectives.algorithms.exchange_native import exchange
from minirt.collectives.algorithms.halo_native import halo_exchange, with_halo
from minirt.collectives.algorithms.permute_native import ppermute, ppermute_by_table
from minirt.collectives.algorithms.point_to_point_native import probe, recv_from, send_to
from minirt.collectives.algorithms.reduce_scatter_native import psum_scatter
from minirt.collectives.algorithms.scan_native import exclusive_scan

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "block_range",
    "exchange",
    "exclusive_scan",
    "halo_exchange",
    "pbroadcast",
    "ppermute",
    "ppermute_by_table",
    "probe",
    "psum_scatter",
    "ragged_all_to_all",
    "rank_and_size",
    "recv_from",
    "send_to",
    "with_halo",
]
