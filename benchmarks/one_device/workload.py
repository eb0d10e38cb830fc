"""What a program of the benchmark is, and inputs that are the same for every contestant."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """Trees of NumPy arrays."""


class Inputs:
    """Seeded random arrays, whose floats have one dtype."""

    def __init__(self, dtype: str = "float32") -> None:
        self.generator, self.dtype = np.random.default_rng(0), np.dtype(dtype)

    def normal(self, *shape: int) -> np.ndarray:
        return self.generator.standard_normal(shape, self.dtype)

    def uniform(self, *shape: int) -> np.ndarray:
        return self.generator.random(shape, self.dtype)

    def complex(self, *shape: int) -> np.ndarray:
        return self.normal(*shape) + 1j * self.normal(*shape)

    def integers(self, stop: int, *shape: int) -> np.ndarray:
        return self.generator.integers(0, stop, shape, f"i{self.dtype.itemsize}")

    def definite(self, *shape: int) -> np.ndarray:
        """Well-conditioned positive definite matrices. The last length is their order."""
        x = self.normal(*shape, shape[-1])
        return x @ x.mT / shape[-1] + np.eye(shape[-1], dtype=self.dtype)
