"""Rules for the collectives. Their groups become lists of positions in the launch."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import sdy, stablehlo

from minirt.collectives.groups import AbstractMesh, AxisRef, MeshAxesReplicaGroups
from minirt.compile import ir
from minirt.compile.stablehlo.attributes import plain
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule
from minirt.errors import CompileError


def _mesh(hlo: HloOp, attribute: mlir.Attribute) -> AbstractMesh:
    if isinstance(attribute, mlir.FlatSymbolRefAttr):
        attribute = hlo.context.symbols[attribute.value].attributes["mesh"]
    if str(attribute).startswith("#sdy."):
        shardy = sdy.MeshAttr(attribute)
        axes = [(axis.name, axis.size) for axis in map(sdy.MeshAxisAttr, shardy.axes)]
        ids = list(shardy.device_ids)
    else:
        own = stablehlo.MeshAttr(attribute)
        axes = [(axis.name, axis.size) for axis in map(stablehlo.MeshAxisAttr, plain(own.axes))]
        ids = [] if own.device_ids is None else np.asarray(own.device_ids).ravel().tolist()
    names, sizes = zip(*axes, strict=True)
    return AbstractMesh(sizes, names, None if ids == sorted(ids) else ids)


def _axis(attribute: mlir.Attribute) -> AxisRef:
    axis = stablehlo.AxisRefAttr(attribute)
    if axis.sub_axis_info is None:
        return AxisRef(axis.name)
    part = stablehlo.SubAxisInfoAttr(cast(mlir.Attribute, axis.sub_axis_info))
    return AxisRef(axis.name, part.pre_size, part.size)


def _id_lists(hlo: HloOp, name: str) -> list[list[int]]:
    table = hlo[name]
    if isinstance(table, np.ndarray):
        return [row[row >= 0].tolist() for row in table if row.size]  # -1 pads a short group
    groups = stablehlo.ReplicaGroupMeshAxesAttr(table)
    axes = [_axis(axis) for axis in plain(groups.axes)]
    return MeshAxesReplicaGroups(_mesh(hlo, groups.mesh), axes).groups()


def _positions(hlo: HloOp, name: str = "replica_groups", *, spans: bool = False) -> list[list[int]]:
    """Without a channel, the ids are those of replicas. With one they are those of partitions,
    or, for an operation that `spans` the partitions, of replicas or of all devices."""
    shape = hlo.context.num_replicas, hlo.context.num_partitions
    grid = np.arange(shape[0] * shape[1]).reshape(shape)
    channel = hlo.get("channel_handle")
    # The positions that an id stands for, in each separate copy of the groups.
    if channel is None or stablehlo.ChannelHandle(channel).handle <= 0:
        copies = grid.T[:, :, None]
    elif hlo.get("use_global_device_ids"):
        copies = grid.reshape(1, -1, 1)
    else:
        copies = grid[None] if spans else grid[:, :, None]
    lists, count = _id_lists(hlo, name), copies.shape[1]
    if not lists and name == "replica_groups":
        lists = [list(range(count))]
    if any(id >= count for ids in lists for id in ids):
        raise CompileError(
            f"The operation {hlo.op.name} has the {name} {lists}, but the program runs on "
            f"{shape[0]} replica(s) of {shape[1]} partition(s)."
        )
    return [copy[ids].T.ravel().tolist() for copy in copies for ids in lists]


def _all_reduce(hlo: HloOp) -> Sequence[ir.Value]:
    groups = _positions(hlo, spans=True)
    return [hlo.b.all_reduce([x], groups, hlo.body())[0] for x in hlo.promoted(hlo.operands)]


def _all_gather(hlo: HloOp) -> Sequence[ir.Value]:
    groups = _positions(hlo, spans=True)
    return [hlo.b.all_gather(x, hlo["all_gather_dim"], groups) for x in hlo.operands]


def _reduce_scatter(hlo: HloOp) -> ir.Value:
    (x,), groups = hlo.promoted(hlo.operands), _positions(hlo, spans=True)
    return hlo.b.reduce_scatter(x, hlo["scatter_dimension"], groups, hlo.body())


def _all_to_all(hlo: HloOp) -> Sequence[ir.Value]:
    split, concat = hlo["split_dimension"], hlo["concat_dimension"]
    return [hlo.b.all_to_all(x, split, concat, _positions(hlo)) for x in hlo.operands]


def ragged_all_to_all(hlo: HloOp) -> ir.Value:
    """Each member sends an equal number of runs of rows to each, and says where they go. All rows
    are gathered, and each device copies its own runs, cut short if they do not fit."""
    b, (x, output, *tables, _), config = hlo.b, hlo.operands, hlo["backend_config"]
    groups = config["replica_groups"].tolist()
    table = b.concatenate([b.reshape(b.convert(t, ir.INDEX), (*t.shape, 1)) for t in tables], 1)
    table, rows = b.all_to_all(table, 0, 0, groups), b.all_gather(x, 0, groups)
    runs, zeros = table.shape[0], (0,) * (x.ndim - 1)

    def copy_run(i: ir.Value, output: ir.Value) -> Sequence[ir.Value]:
        source, count, target = (b.size_max(b.element(table, i, column), 0) for column in range(3))
        source, target = b.size_min(source, x.shape[0]), b.size_min(target, output.shape[0])
        room = b.size_min(b.size_sub(x.shape[0], source), b.size_sub(output.shape[0], target))
        sender = b.size_div(i, b.size_div(runs, len(groups[0])))
        first = b.size_add(b.size_mul(sender, x.shape[0]), source)
        run = b.slice(rows, (first, *zeros), (b.size_min(count, room), *x.shape[1:]))
        return b.size_value(b.size_add(i, 1)), b.update_slice(output, run, (target, *zeros))

    return b.while_loop(
        lambda i, _: b.compare("LT", i, b.size_value(runs)), copy_run, [b.size_value(0), output]
    )[1]


def _permute(hlo: HloOp) -> ir.Value:
    return hlo.b.collective_permute(hlo.operands[0], _positions(hlo, "source_target_pairs"))


def _broadcast(hlo: HloOp) -> ir.Value:
    """A device that is in no group gets zeros."""
    b, (x,), groups = hlo.b, hlo.operands, _positions(hlo)
    count = hlo.context.num_replicas * hlo.context.num_partitions
    is_member = np.isin(np.arange(count), np.concatenate(groups))
    alone = [[position] for position in np.flatnonzero(~is_member).tolist()]
    result = b.collective_broadcast(x, groups + alone)
    if not alone:
        return result
    takes_part = b.element(b.constant(is_member), b.partition_id())
    return b.select(takes_part, result, b.constant(0, x.dtype))


def _coordinate(operation: str) -> Callable[[HloOp], ir.Value]:
    def rule(hlo: HloOp) -> ir.Value:
        b, partitions = hlo.b, hlo.b.size_value(hlo.context.num_partitions)
        return b.convert(b.elementwise(operation, b.partition_id(), partitions), hlo.dtype)

    return rule


RULES: dict[str, Rule] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "collective_permute": _permute,
    "collective_broadcast": _broadcast,
    "replica_id": _coordinate("divide"),
    "partition_id": _coordinate("remainder"),
}
