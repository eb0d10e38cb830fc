"""A runtime call: the native function that a collective or a host call becomes, and its inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from minirt.compile.kernels.arguments import Argument, IntegerTable
from minirt.compile.kernels.runtime_calls.joint_ops import JointOp
from minirt.native.language.functions import NativeFunction


@dataclasses.dataclass(frozen=True)
class GroupKey:
    """The key of a replica group. The callee gets its index among the kernel's keys."""

    text: str


@dataclasses.dataclass(frozen=True)
class AllocatedResult:
    """A result for which the caller gave no `out=`, so that the call allocates it."""

    dtype: np.dtype
    ndim: int
    is_array: bool


@dataclasses.dataclass(frozen=True, eq=False)
class OperandSpec:
    """How to fill one native `Operand`: what the call reads, and where it writes."""

    source: Argument | None
    target: Argument | AllocatedResult | None = None
    reduce_op: NativeFunction[..., Any] | JointOp | None = None
    convert: NativeFunction[..., Any] | None = None


Word: TypeAlias = int | Argument | GroupKey | IntegerTable
"""What reaches the callee as one 64-bit argument."""


@dataclasses.dataclass(frozen=True)
class RuntimeCall:
    """A call of `function(operands, count, *words)`, which returns whether it succeeded."""

    function: NativeFunction[..., bool]
    operands: Sequence[OperandSpec]
    words: Sequence[Word]
    result: object = None
    """Nested tuples of members of `operands`, each standing for its target."""
