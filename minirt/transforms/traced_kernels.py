"""A kernel as one operation of a trace, which its `out_shapes` make possible."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.compile.kernels.interpreter.interpretation import InterpretedProgram
from minirt.compile.kernels.kernel import Kernel
from minirt.core import tree_util
from minirt.core.dtypes import AbstractValue, check_kernel_dtype
from minirt.core.tree_nodes import StaticNode, split_call
from minirt.core.tree_util import Tree
from minirt.devices.layout import ShapeSpec
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import Axes, BlockLengths, Partition, group_size
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing.rules.blocks import reduce_block
from minirt.tracing.rules.elementwise import convert
from minirt.tracing.rules.resharding import reshard
from minirt.tracing.trace import Retrace, Trace, Tracer, current_trace, lift, partition_for
from minirt.tracing.trace import is_tracing as is_tracing
from minirt.transforms.loading import Placement

_Known = dict[tuple[Axes, int], BlockLengths]
"""The arguments' block lengths, by mesh axes and whole length."""


class _Promise:
    """A leaf of `out_shapes`."""

    def __init__(self, spec: Any) -> None:
        if not hasattr(spec, "dtype") or None in getattr(spec, "shape", [None]):
            raise ArgumentTypeError(
                f"out_shapes holds {spec!r}. Give a ShapeSpec with all its lengths for each result."
            )
        self.shape, self.dtype = tuple(spec.shape), np.dtype(spec.dtype)


def _promises(out_shapes: Any, args: tuple[object, ...]) -> Tree:
    if callable(out_shapes):
        arrays = tree_util.tree_map(lambda x: x if hasattr(x, "dtype") else np.asarray(x), args)
        specs = tree_util.tree_map(lambda x: ShapeSpec(x.shape, x.dtype), arrays)
        given = [each.value if isinstance(each, StaticNode) else each for each in specs]
        positional, keywords = split_call(args, given)
        out_shapes = out_shapes(*positional, **keywords)
    return tree_util.normalize(tree_util.tree_map(_Promise, out_shapes))


def _for_each(promises: Tree, results: Tree) -> list[_Promise]:
    return list(tree_util.broadcast_prefix(promises, results, "out_shapes", "the kernel's result"))


def check_results(
    name: str, out_shapes: Any, args: tuple[object, ...], run: Callable[[], Tree]
) -> Tree:
    """For a call outside a trace. This waits for the kernel, as only then are its shapes known."""
    promises, results = _promises(out_shapes, args), run()
    tree = tree_util.normalize(results)
    for x, promise in zip(tree_util.leaves(tree), _for_each(promises, tree), strict=True):
        if (x.shape, x.dtype) != (promise.shape, promise.dtype):
            raise InvalidArgumentError(
                f"Kernel {name} returned {x.dtype}{list(x.shape)}, but out_shapes says "
                f"{promise.dtype}{list(promise.shape)}. Make the two agree."
            )
    return results


def call_in_trace(
    kernel: Kernel,
    args: tuple[object, ...],
    out_shapes: Any,
    place_arguments: Callable[[tuple[object, ...], list[Any], Mesh], tuple[Mesh, list[Placement]]],
    place_results: Callable[[Mesh, Tree], list[Placement]],
    donated_leaves: Callable[[tuple[object, ...]], list[bool]],
    check_vma: bool,
    is_alone: bool,
) -> Tree:
    """A result has the block lengths of an argument of its length and mesh axes, or even ones."""
    trace, tree = current_trace(), tree_util.normalize(args)
    lifted = list(map(lift, tree_util.leaves(tree)))
    xs = [convert(x, x.dtype) for x in lifted]
    for x, name in zip(xs, tree_util.paths(tree, "args"), strict=True):
        check_kernel_dtype(x.dtype, f"{name} of {kernel.source.name}")
    mesh, placements = place_arguments(tree, xs, trace.mesh)
    trace.sharding_for(NamedSharding(mesh, PartitionSpec()))
    known: _Known = {}
    for x, placement in zip(xs, placements, strict=True):
        wanted = placement.sharding.tiling(x.ndim, "An argument").axes
        for (axes, lengths), names in zip(x.partition.dims, wanted, strict=True):
            if axes == names:
                known.setdefault((axes, sum(lengths)), lengths)
    blocks = [
        reshard(x, _partition(x.shape, placement, known)).value
        for x, placement in zip(xs, placements, strict=True)
    ]
    donated = donated_leaves(tree)
    values = map(
        AbstractValue,
        (x.dtype for x in xs),
        (x.ndim for x in xs),
        donated,
        (x.weak for x in lifted),
    )
    promises = _promises(out_shapes, args)
    callee, result_tree = _callee(trace, kernel, tree_util.unflatten(tree, values), promises)
    if is_alone and mesh.size > 1 and callee.program.group_keys:  # type: ignore[attr-defined]
        raise InvalidArgumentError(
            f"{kernel.source.name} is a kernel for one device that calls collectives, but this "
            f"trace runs on {mesh}. Use shard_map, or call it outside jit."
        )
    promised = _for_each(promises, result_tree)
    partitions = [
        _partition(promise.shape, placement, known)
        for promise, placement in zip(promised, place_results(mesh, result_tree), strict=True)
    ]
    types = [
        ir.Type(promise.dtype, trace.block_shape(partition))
        for promise, partition in zip(promised, partitions, strict=True)
    ]
    results = [*map(Tracer, trace.builder.call_kernel(callee, blocks, types), partitions)]
    for x in results if check_vma else ():
        _check_copies(trace, x, kernel.source.name)
    return tree_util.restore(result_tree, iter(results))


def _partition(shape: Sequence[int], placement: Placement, known: _Known) -> Partition:
    placement.sharding.tiling(len(shape), "A kernel's argument or result")
    even = partition_for(shape, placement.sharding)
    return Partition.of_dims(
        even.mesh, [(axes, known.get((axes, sum(lengths)), lengths)) for axes, lengths in even.dims]
    )


def _callee(
    trace: Trace, kernel: Kernel, signature: tuple[object, ...], promises: Tree
) -> tuple[ir.Callee, Tree]:
    if kernel.source.is_interpreted and not trace.target.is_interpreted:
        raise Retrace(dataclasses.replace(trace.target, is_interpreted=True))
    if trace.target.is_interpreted:
        return _InterpretedKernel(InterpretedProgram(kernel.source, signature), promises), promises
    from minirt.compile.lowering.kernel_calls import KernelCall  # it is slow to import

    program = kernel.program(signature)
    return KernelCall(program), program.result_tree


@dataclasses.dataclass(frozen=True, eq=False)
class _InterpretedKernel:
    program: InterpretedProgram
    promises: Tree

    @property
    def digest(self) -> str:
        return self.program.identity

    def __call__(self, operands: Sequence[Any], types: Sequence[ir.Type], position: int) -> Any:
        task = self.program.python_task()
        task.run(position, [*map(np.asarray, operands)])
        returned = task.returned[position]
        found = dict(
            zip(_for_each(self.promises, returned), tree_util.leaves(returned), strict=False)
        )
        results = [found.get(promise) for promise in tree_util.leaves(self.promises)]
        for x, (dtype, shape) in zip(results, types, strict=True):
            if x is None or x.shape != shape or not np.can_cast(x.dtype, dtype, "same_kind"):
                raise InvalidArgumentError(
                    f"Kernel {self.program.name} returned {x!r} on a device, but out_shapes gives "
                    f"that block {dtype}{list(shape)}. Make the two agree."
                )
        return [np.asarray(x, dtype) for x, (dtype, _) in zip(results, types, strict=True)]


def _check_copies(trace: Trace, x: Tracer, name: str) -> None:
    """Each device compares its bits with those of the next one that should hold the same block."""
    b, used = trace.builder, x.partition.used_axes
    axes = tuple(axis for axis in trace.mesh.axis_names if axis not in used)
    if group_size(trace.mesh, axes) == 1:
        return
    pairs = [(g[i - 1], g[i]) for g in trace.group(axes) for i in range(len(g))]
    twins = x.value, b.collective_permute(x.value, pairs)
    for part in ("real", "imag") if x.dtype.kind == "c" else (None,):
        parts = [b.elementwise(part, v) if part else v for v in twins]
        bits = [
            v if v.dtype == ir.BOOL else b.bitcast_convert(v, f"u{v.dtype.itemsize}") for v in parts
        ]
        message = (
            f"A result of kernel {name} differs along the mesh axes {axes}, but out_specs leaves "
            "them out, which says that its blocks are copies. Reduce it with psum or the like, or "
            "name the axes in out_specs."
        )
        is_same = reduce_block(b, b.compare("EQ", *bits), range(x.ndim), "and")
        b.check(is_same, InvalidArgumentError, message)
