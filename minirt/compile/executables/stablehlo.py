"""From a StableHLO program to an `Executable`."""

from collections.abc import Callable

from jaxlib.mlir import ir as mlir

from minirt.compile.executables.executable import ClientLike, Executable
from minirt.compile.lowering.compiler import compile_function
from minirt.compile.stablehlo.hlo_ops import static
from minirt.compile.stablehlo.modules import device_grid, donated_parameters, parse_module
from minirt.compile.stablehlo.reader import read_module
from minirt.devices.layout import ShapeSpec
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import InvalidArgumentError


def compile_executable(
    client: ClientLike,
    program: mlir.Module | str | bytes,
    assignment: DeviceAssignment | None,
    default_assignment: Callable[[int, int], DeviceAssignment],
) -> Executable:
    """A program for one device, as those that declare no counts are, runs on any assignment."""
    module = parse_module(program)
    grid = declared = device_grid(module)
    if assignment is not None:
        grid = assignment.replica_count, assignment.computation_count
        if declared not in (grid, (1, 1)):
            raise InvalidArgumentError(
                f"The program is for {declared[0]} replica(s) of {declared[1]} partition(s), but "
                f"device_assignment has the shape {grid}. Give one of the shape {declared}."
            )
    elif declared != (1, 1):
        assignment = default_assignment(*declared)
    function = read_module(module, num_replicas=grid[0], num_partitions=grid[1])
    specs = tuple(ShapeSpec(static(x.shape), x.dtype) for x in function.parameters)
    donors = donated_parameters(module)
    donated = [position in donors for position in range(len(specs))]
    return Executable(client, compile_function(function, donors), specs, donated, assignment)
