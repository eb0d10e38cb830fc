"""From what JAX hands to PJRT to a `Program`: partition, read, generate code."""

import collections
import functools
import io
import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir as mlir

from minirt.compile import ir, stablehlo
from minirt.compile.lowering.analysis import Analysis, analyze
from minirt.compile.lowering.compiler import compile_function
from minirt.compile.stablehlo.hlo_ops import static
from minirt.devices.device import MEMORY_KINDS
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import UnimplementedError
from minirt.jax import callbacks, kernels, partitioner
from minirt.jax.partitioner import CompileOptions
from minirt.pjrt.executables import ArrayType, Compiled, costs_by_name

# A `shard_map` on one device needs the partitioner too. These are its names in the bytecode.
_MANUAL_SHARDING = (b"manual_computation", b"SPMDFullToShardShape")
_PARAMETERS_AND_RESULTS = ("arg_attrs", "res_attrs")


def compile_program(code: bytes, serialized_options: bytes) -> Compiled:
    options = CompileOptions.ParseFromString(serialized_options)
    partitioner.check_option_overrides(options)
    with stablehlo.temporary_module(code) as module:
        return _compile_module(module, options, code, serialized_options)


def _compile_module(
    module: mlir.Module, options: CompileOptions, code: bytes, serialized_options: bytes
) -> Compiled:
    _check_layouts(module)
    assignment = DeviceAssignment([[0]])
    if options.device_assignment is not None:
        assignment = DeviceAssignment.deserialize(options.device_assignment.serialize())
    program_callbacks = callbacks.ProgramCallbacks()

    # The partitioner drops these.
    name = mlir.StringAttr(module.operation.attributes["sym_name"]).value
    donors = stablehlo.donated_parameters(module)
    parameter_kinds, output_kinds = (
        _texts(module, of, "mhlo.memory_kind") for of in _PARAMETERS_AND_RESULTS
    )

    module, parameter_shardings, output_shardings = _for_one_device(code, module, options)
    function = _read(module, program_callbacks, options.num_replicas, options.num_partitions)
    parameters = _types(function.parameters, parameter_kinds)
    outputs = _types(function.results, output_kinds)
    donated = _with_a_use(donors, parameters, outputs)
    return Compiled(
        name,
        compile_function(function, donated),
        assignment,
        parameters,
        outputs,
        functools.cache(functools.partial(_per_device_bytecode, code, serialized_options)),
        functools.cache(functools.partial(_analysis, code, serialized_options, donated)),
        donated,
        parameter_shardings,
        output_shardings,
        program_callbacks.for_launch if program_callbacks.calls else None,
    )


def _read(
    module: mlir.Module,
    program_callbacks: callbacks.ProgramCallbacks,
    replicas: int | None = None,
    partitions: int | None = None,
) -> ir.Function:
    handlers: dict[str, stablehlo.Handler] = {kernels.TARGET: kernels.emit}
    handlers |= dict.fromkeys(callbacks.TARGETS, program_callbacks.emit)
    return stablehlo.read_module(
        module, num_replicas=replicas, num_partitions=partitions, custom_calls=handlers
    )


def _for_one_device(
    code: bytes, module: mlir.Module, options: CompileOptions
) -> tuple[mlir.Module, list[bytes] | None, list[bytes] | None]:
    if options.num_partitions > 1:
        return partitioner.partition(module, options)
    if any(marker in code for marker in _MANUAL_SHARDING):
        module = partitioner.partition(module, options).module
    return module, None, None


# Few callers ask for these, so the work is done again rather than kept.


def costs_of_whole(module: mlir.Module) -> dict[str, float]:
    """Of a program that is not partitioned, which must have no `shard_map`."""
    return costs_by_name(analyze(_read(module, callbacks.ProgramCallbacks())))


def _analysis(code: bytes, serialized_options: bytes, donated: Sequence[int]) -> Analysis:
    options = CompileOptions.ParseFromString(serialized_options)
    module, _, _ = _for_one_device(code, stablehlo.parse_module(code), options)
    grid = options.num_replicas, options.num_partitions
    return analyze(_read(module, callbacks.ProgramCallbacks(), *grid), donated)


def _per_device_bytecode(code: bytes, serialized_options: bytes) -> bytes:
    options, file = CompileOptions.ParseFromString(serialized_options), io.BytesIO()
    module, _, _ = _for_one_device(code, stablehlo.parse_module(code), options)
    module.operation.write_bytecode(file)
    return file.getvalue()


def _texts(module: mlir.Module, of: str, name: str) -> dict[int, str]:
    """An attribute of those of main's parameters or results that have it."""
    main: Any = mlir.SymbolTable(module.operation)["main"].operation
    if of not in main.attributes:
        return {}
    return {
        index: mlir.StringAttr(attributes[name]).value
        for index, attributes in enumerate(main.attributes[of])
        if name in attributes
    }


def _check_layouts(module: mlir.Module) -> None:
    for of in _PARAMETERS_AND_RESULTS:
        for layout in _texts(module, of, "mhlo.layout_mode").values():
            # Such as "auto", or "{1,0:T(8)}" with its tiles.
            minor_to_major = [int(dim) for dim in re.findall(r"\d+", layout.partition(":")[0])]
            if minor_to_major != sorted(minor_to_major, reverse=True):
                raise UnimplementedError(
                    f"The program asks for a layout with major_to_minor={minor_to_major[::-1]}, "
                    "but minirt's arrays are row-major. Leave the layout out, or use Layout.AUTO."
                )


def _types(values: Sequence[ir.Value], memory_kinds: dict[int, str]) -> list[ArrayType]:
    return [
        ArrayType(x.dtype, static(x.shape), memory_kinds.get(index, MEMORY_KINDS[0]))
        for index, x in enumerate(values)
    ]


def _with_a_use(
    donors: Sequence[int], parameters: Sequence[ArrayType], outputs: Sequence[ArrayType]
) -> list[int]:
    """As in XLA, an argument stays alive if no output of its size is left to take its place."""
    sizes = collections.Counter(output.nbytes for output in outputs)
    used = []
    for index in donors:
        if sizes[parameters[index].nbytes]:
            sizes[parameters[index].nbytes] -= 1
            used.append(index)
    return used
