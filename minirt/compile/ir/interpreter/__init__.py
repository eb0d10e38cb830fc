"""A plain NumPy interpreter for the array IR. It serves the tests and interpret mode."""

from minirt.compile.ir.interpreter.evaluator import Call, Exchange, interpret, interpret_all

__all__ = ["Call", "Exchange", "interpret", "interpret_all"]
