"""NumPy's random numbers, with its values for a seed. NumPy draws them, on one core.

`minirt.random` draws on all the devices, and under `jit`.
"""

import inspect as _inspect
import sys as _sys
from typing import Any as _Any

import numpy as _np

from minirt.arrays.array import Array as _Array
from minirt.arrays.shortcuts import plain_types as _plain_types
from minirt.core.python_code import is_installed as _is_installed
from minirt.numpy.borrowed import lend as _lend
from minirt.numpy.dispatch import in_numpy as _in_numpy
from minirt.numpy.small_work import of_borrowed as _of_borrowed


def _drawing(name: str, method: _Any) -> _Any:
    def in_host(twin: _Any, *arguments: _Any, **options: _Any) -> _Any:
        return _in_numpy(f"numpy.random.{name}", getattr(twin, name), arguments, options)

    def draw(self: _Any, *arguments: _Any, **options: _Any) -> _Any:
        # NumPy's methods call one another, so they must not find these: a twin does the work.
        is_library = _is_installed(_sys._getframe(1).f_code.co_filename)
        return (method if is_library else quick)(self._twin, *arguments, **options)

    quick = _of_borrowed(in_host, method)
    draw.__name__, draw.__doc__, draw.__wrapped__ = name, method.__doc__, method  # type: ignore[attr-defined]
    return draw


def _with_draws(kind: _Any) -> _Any:
    _plain_types.add(kind.__base__)
    for name, method in vars(kind.__base__).items():
        if _inspect.isroutine(method) and not name.startswith("_") and name not in vars(kind):
            setattr(kind, name, _drawing(name, method))
    return kind


@_with_draws
class Generator(_np.random.Generator):
    """NumPy's generator, whose arrays are minirt's. An installed library that is given it still
    draws NumPy's arrays."""

    def __init__(self, bit_generator: _np.random.BitGenerator) -> None:
        super().__init__(bit_generator)
        self._twin = _np.random.Generator(bit_generator)

    def __reduce__(self) -> _Any:
        return type(self), (self.bit_generator,)

    def spawn(self, n_children: int) -> list[_np.random.Generator]:
        """New generators, whose numbers are independent of each other's and of this one's."""
        return [type(self)(bits) for bits in self.bit_generator.spawn(n_children)]


@_with_draws
class RandomState(_np.random.RandomState):
    """NumPy's older generator, whose arrays are minirt's. An installed library that is given it
    still draws NumPy's arrays."""

    def __init__(self, seed: _Any = None) -> None:
        is_bits = isinstance(seed, _np.random.BitGenerator)
        self._bits = seed if is_bits else _np.random.MT19937()
        super().__init__(self._bits)
        self._twin = _np.random.RandomState(self._bits)
        if not (is_bits or seed is None):
            self.seed(seed)

    def __reduce__(self) -> _Any:
        return type(self), (self._bits,), self._twin.get_state(legacy=False)

    def __setstate__(self, state: _Any) -> None:
        self._twin.set_state(state)


def default_rng(seed: _Any = None) -> Generator:
    """A `Generator` for a seed, a bit generator or NumPy's generator. With None, a fresh seed."""
    if isinstance(seed, Generator):
        return seed
    seed = seed.tolist() if isinstance(seed, _Array) else seed
    return Generator(_np.random.default_rng(seed).bit_generator)


_lend(globals(), _np.random)
