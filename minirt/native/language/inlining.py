"""Decides which calls are inlined. LLVM's own inliner comes only with its whole pipeline."""

import collections

from llvmlite import ir

_SMALL = 70
"""In instructions as they are emitted, with those of the calls that are inlined in turn."""


def mark(module: ir.Module, exports: list[str]) -> None:
    """Mark the functions that are small, and the helpers that only one place calls."""
    instructions = {
        function: [each for block in function.blocks for each in block.instructions]
        for function in module.functions
        if function.blocks
    }
    callees = {
        function: [
            each.callee
            for each in body
            if isinstance(each, ir.CallInstr) and each.callee in instructions
        ]
        for function, body in instructions.items()
    }
    calls = collections.Counter(callee for each in callees.values() for callee in each)
    added: dict[ir.Function, int] = {}

    def added_to_caller(function: ir.Function) -> int:
        if function not in added:
            added[function] = 0  # for a recursive call
            size = len(instructions[function]) + sum(map(added_to_caller, callees[function]))
            is_moved = calls[function] == 1 and function.name not in exports
            if "noinline" not in function.attributes and (is_moved or size <= _SMALL):
                function.attributes.add("alwaysinline")
                added[function] = size
        return added[function]

    for function in instructions:
        added_to_caller(function)
