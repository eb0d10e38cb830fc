"""Parsing a StableHLO module, and what it says about itself."""

import contextlib
import functools
from collections.abc import Collection, Iterator

from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir as mlir
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import stablehlo

from minirt.compile.stablehlo.attributes import flat_types, plain
from minirt.errors import ArgumentTypeError, CompileError

_BYTECODE_MAGIC = b"ML\xefR"
_register_passes = functools.cache(stablehlo.register_stablehlo_passes)

_MOST_BYTES_IN_CONTEXT = 1 << 18
_idle_contexts: list[tuple[mlir.Context, int]] = []
"""Each with the size of the programs that it has parsed, whose constants it keeps for good."""


def parse_module(program: mlir.Module | str | bytes) -> mlir.Module:
    """A module from text, MLIR bytecode or a portable artifact."""
    if isinstance(program, mlir.Module):
        return program
    if isinstance(program, bytearray | memoryview):
        program = bytes(program)
    if not isinstance(program, str | bytes):
        raise ArgumentTypeError(
            f"A StableHLO program is text, bytes or an MLIR module, but got a "
            f"{type(program).__name__}. From JAX, use jax.jit(f).lower(...).as_text()."
        )
    return _parse(program, make_ir_context())


@contextlib.contextmanager
def temporary_module(program: bytes) -> Iterator[mlir.Module]:
    """`parse_module` in a borrowed context, since making one takes ten times as long as parsing a
    small program. JAX's contexts are safe to share between threads."""
    try:
        context, size = _idle_contexts.pop()
    except IndexError:
        context, size = make_ir_context(), 0
    yield _parse(program, context)
    if (size := size + len(program)) < _MOST_BYTES_IN_CONTEXT:
        _idle_contexts.append((context, size))


def _parse(program: str | bytes, context: mlir.Context) -> mlir.Module:
    try:
        if isinstance(program, bytes) and program.startswith(_BYTECODE_MAGIC):
            return deserialize_portable_artifact(program, context)
        return mlir.Module.parse(program, context)
    except (mlir.MLIRError, RuntimeError) as error:
        raise CompileError(f"The program is not valid StableHLO: {error}") from None


def symbols_of(module: mlir.Operation) -> dict[str, mlir.Operation]:
    """The module's functions and meshes by name. One of them is `main`."""
    ops = [each.operation for each in module.regions[0].blocks[0].operations]
    symbols = {plain(op.attributes["sym_name"]): op for op in ops if "sym_name" in op.attributes}
    if "main" not in symbols:
        raise CompileError(f"The module needs a function named main, but has {list(symbols)}.")
    return symbols


def without_chlo(module: mlir.Module, known: Collection[str]) -> mlir.Operation:
    """The module or, if it has other CHLO operations than the `known`, a copy with StableHLO's
    expansions of all of them."""
    names: set[str] = set()

    def note(op: mlir.Operation) -> mlir.WalkResult:
        names.add(op.name)
        return mlir.WalkResult.ADVANCE

    module.operation.walk(note)
    if not any(name.startswith("chlo.") and name not in known for name in names):
        return module.operation
    _register_passes()
    pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
    with module.context:
        copy = module.operation.clone(ip=False).operation
        try:
            passmanager.PassManager.parse(pipeline).run(copy)
        except mlir.MLIRError as error:
            raise CompileError(f"A CHLO operation is not supported: {error}") from None
    return copy


def device_grid(module: mlir.Module) -> tuple[int, int]:
    """The numbers of replicas and of partitions that the module declares."""
    attributes = module.operation.attributes
    replicas, partitions = (
        plain(attributes[name]) if name in attributes else 1
        for name in ("mhlo.num_replicas", "mhlo.num_partitions")
    )
    return replicas, partitions


def donated_parameters(module: mlir.Module) -> tuple[int, ...]:
    """The positions, among main's flat parameters, of those whose buffers it may reuse."""
    main = symbols_of(module.operation)["main"]
    if "arg_attrs" not in main.attributes:
        return ()
    parameters = zip(
        main.regions[0].blocks[0].arguments,
        plain(main.attributes["arg_attrs"]),
        strict=True,
    )
    marks = [
        "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
        for parameter, attributes in parameters
        for _ in flat_types(parameter.type)
    ]
    return tuple(position for position, is_donated in enumerate(marks) if is_donated)
