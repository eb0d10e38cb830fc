"""numba kernels inside JAX programs, and JAX functions inside numba kernels."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from minirt.collectives import calls
from minirt.compile import ir, stablehlo
from minirt.compile.kernels.kernel import Kernel
from minirt.compile.lowering.compiler import compile_helper
from minirt.compile.lowering.kernel_calls import KernelCall
from minirt.core import tree_util
from minirt.core.dtypes import AbstractValue, check_kernel_dtype
from minirt.devices.layout import ShapeSpec
from minirt.errors import ArgumentTypeError, CompileError, InvalidArgumentError, UnimplementedError

if TYPE_CHECKING:
    from minirt.compile.kernels.program import NumbaProgram

TARGET = "minirt_kernel"

# By a digest of the code and the axes. JAX's traces keep the entries alive. A lowered program has
# only the text, so the latest small kernels stay until they can have been compiled.
_calls: weakref.WeakValueDictionary[str, KernelCall] = weakref.WeakValueDictionary()
_latest: collections.deque[KernelCall] = collections.deque(maxlen=256)


class _Digest(str):
    """Names a kernel in a trace, and holds it for as long as the trace lives."""

    call: KernelCall


def _registered(program: "NumbaProgram") -> _Digest:
    mesh = jax.sharding.get_abstract_mesh()
    call = KernelCall(program, dict(mesh.shape) if mesh.manual_axes else None)
    digest = _Digest(call.digest)
    digest.call = _calls.setdefault(call.digest, call)
    if digest.call is call and program.code.pinned is None:
        _latest.append(call)
    return digest


def _abstract(x: jax.Array, follows_numpy: bool) -> AbstractValue:
    """What JAX made of a Python number is one again in the kernel."""
    if follows_numpy and not x.ndim and jax.typeof(x).weak_type:
        return AbstractValue(np.result_type(x.dtype.type(0).item()), 0, is_weak=True)
    return AbstractValue(x.dtype, x.ndim)


def kernel(f: Callable[..., Any], out_shapes: Any, **numba_options: Any) -> Callable[..., Any]:
    """A numba kernel as a function that JAX code can call, with arrays, numbers and their trees.

    `out_shapes` has a `ShapeSpec` or a `jax.ShapeDtypeStruct` for each result on one device, or is
    a function that gives them from the arguments'. Under `jax.shard_map` the kernel's collectives
    may use the mesh's axis names. `vmap` runs it once for each element; it has no derivative.
    """
    source = Kernel(f, numba_options)
    from minirt.compile.kernels.program import NumbaProgram

    @functools.wraps(f, updated=())
    def call(*arguments: Any) -> Any:
        given = tree_util.tree_map(jnp.asarray, tree_util.normalize(arguments))
        arrays = tree_util.leaves(given)
        for x, path in zip(arrays, tree_util.paths(given, "arguments"), strict=True):
            check_kernel_dtype(x.dtype, path)
        signature = [_abstract(x, source.source.follows_numpy) for x in arrays]
        program = source.program(tree_util.unflatten(given, signature))
        if not isinstance(program, NumbaProgram):
            raise UnimplementedError(
                f"Kernel {program.name} is interpreted, but JAX can only call compiled code. Use "
                "jax.pure_callback to debug it."
            )
        specs = out_shapes
        if callable(out_shapes):
            shapes = [ShapeSpec(x.shape, x.dtype) for x in arrays]
            specs = out_shapes(*tree_util.restore(given, shapes))
        structs, results = tree_util.tree_map(_result_struct, specs), program.result_tree
        flat = list(
            tree_util.broadcast_prefix(
                tree_util.normalize(structs), results, "out_shapes", "the kernel's result"
            )
        )
        declared = [(x.dtype.name, x.ndim) for x in flat]
        returned = [(x.dtype.name, x.ndim) for x in program.results]
        if declared != returned:
            raise InvalidArgumentError(
                f"Kernel {program.name} returns the dtypes and ranks {returned}, but out_shapes "
                f"says {declared}. Convert the results in the kernel, or change out_shapes."
            )
        varying = frozenset().union(*map(_varying_axes, arrays))
        run = jax.ffi.ffi_call(TARGET, flat, vmap_method="sequential")
        values = run(*(_vary(x, varying) for x in arrays), digest=_registered(program))
        if not _may_replicate(program):
            values = [_vary(x, varying) for x in values]
        return tree_util.restore(results, values)

    return call


def emit(b: ir.Builder, call: stablehlo.CustomCall) -> tuple[ir.Value, ...]:
    found = _calls.get(call.attributes["digest"])
    if found is None:
        raise CompileError(
            "The program calls a numba kernel that this process has not traced. Compile it from "
            "its function."
        )
    program = cast("NumbaProgram", found.program)
    pairs = zip(call.operands, tree_util.leaves(program.arguments), strict=True)
    return b.call_kernel(found, [b.convert(x, kind.dtype) for x, kind in pairs], call.result_types)


def native(f: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """A JAX function, compiled for arguments like `specs`, as a helper that numba kernels call.

    Specs may be in trees, and a kernel passes tuples of their leaves. The results' trees become
    tuples, a dict's in the order of its sorted keys, and results with no dimensions are numbers.
    """
    from minirt.compile.kernels.array_helpers import array_helper  # imports numba

    structs = jax.tree.map(_struct, specs)
    name = getattr(f, "__name__", "the function")
    parameters = jax.tree.leaves(structs)
    is_wide = any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in parameters)
    with jax.enable_x64(is_wide or jax.config.values["jax_enable_x64"]):
        traced = jax.jit(f, keep_unused=True).trace(*structs)
        module = traced.lower(lowering_platforms=("cpu",)).compiler_ir()
    for x in jax.tree.leaves((structs, traced.out_info)):
        check_kernel_dtype(x.dtype, f"An argument or result of {name}")
    symbol = compile_helper(stablehlo.read_module(module))
    return array_helper(name, symbol, _as_tuples(parameters), _as_tuples(traced.out_info))


def _as_tuples(tree: Any) -> Any:
    if isinstance(tree, jax.ShapeDtypeStruct):
        return ShapeSpec(tree.shape, tree.dtype)
    return tuple(map(_as_tuples, jax.tree.leaves(tree, is_leaf=lambda node: node is not tree)))


def _struct(spec: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(spec, "dtype") or None in getattr(spec, "shape", [None]):
        raise ArgumentTypeError(f"Expected a ShapeSpec with fixed lengths, but got {spec!r}.")
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype)


def _result_struct(spec: Any) -> jax.ShapeDtypeStruct:
    struct = spec if isinstance(spec, jax.ShapeDtypeStruct) else _struct(spec)
    if jax.dtypes.canonicalize_dtype(struct.dtype) != struct.dtype:
        raise InvalidArgumentError(
            f"out_shapes has the dtype {struct.dtype}, but JAX's 64-bit types are off. Return 32 "
            "bits from the kernel, or set jax_enable_x64."
        )
    return struct


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - _varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def _may_replicate(program: "NumbaProgram") -> bool:
    """Whether it has a collective that gives a group one value, which JAX cannot see."""
    replicating = (calls.all_reduce, calls.all_gather, calls.pbroadcast)
    return any(collective.symbol in program.code.code.imports for collective in replicating)
