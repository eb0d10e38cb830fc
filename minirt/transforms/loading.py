"""Load a program for global arrays: where its arguments and results lie, and what is checked."""

import dataclasses
from collections.abc import Sequence

from minirt.compile.program import Program
from minirt.core import tree_util
from minirt.core.dtypes import AbstractValue
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType, NamedSharding
from minirt.sharding.partition import Tiling
from minirt.transforms import replication_checks


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where one argument or result lies. The kernel does not see `unit_dim`, of length 1."""

    sharding: NamedSharding
    unit_dim: int = -1


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One leaf of a call's arguments."""

    name: str
    """How the user would write it, for messages."""
    placement: Placement
    tiling: Tiling | None
    """None for a scalar from the host."""


def _result_names(program: Program) -> list[str]:
    paths = tree_util.paths(program.result_tree, "output")
    return [path.replace("output[", "output [", 1) for path in paths]


def result_types(program: Program, placements: Sequence[Placement]) -> list[ArrayType]:
    return [
        placement.sharding.array_type(
            value.dtype,
            value.ndim + (placement.unit_dim >= 0),
            f"The {name} of {program.name}",
            placement.unit_dim,
        )
        for value, placement, name in zip(
            program.results, placements, _result_names(program), strict=True
        )
    ]


def spec_on_mesh(
    program: Program,
    mesh: Mesh,
    parameters: Sequence[Parameter],
    results: Sequence[ArrayType],
    check_vma: bool,
) -> ProgramSpec:
    names = [each.name for each in parameters]
    tilings = [  # a pmap's arguments lie on this process's part of the mesh
        tiling if tiling is None or tiling.mesh == mesh else Tiling(mesh, tiling.axes)
        for tiling in (each.tiling for each in parameters)
    ]
    return dataclasses.replace(
        program.spec(mesh.shape, mesh.flat_ids),
        results=[AbstractValue(result.dtype, result.tiling.ndim) for result in results],
        unit_dims=[
            *(parameter.placement.unit_dim for parameter in parameters),
            *(result.unit_dim for result in results),
        ],
        argument_checks=list(replication_checks.argument_checks(tilings, names))
        if check_vma
        else (),
        copy_checks=list(replication_checks.copy_checks(mesh, tilings, names)) if check_vma else (),
        result_checks=[
            check
            for index, name in enumerate(_result_names(program))
            for check in replication_checks.result_checks(
                index, results[index].tiling, name, check_vma
            )
        ],
    )
