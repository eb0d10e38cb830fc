"""The steps of the Krylov methods, on traced vectors. They stop where SciPy's do."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.tracing import Partition, Tracer
from minirt.tracing.rules.gather_scatter import take_in_bounds, with_row
from minirt.transforms.control_flow import fori_loop, while_loop


class System(NamedTuple):
    multiply: Callable[[Tracer], Tracer]
    precondition: Callable[[Tracer], Tracer]
    vector: Callable[[Tracer], Tracer]
    """Gives a vector the dtype and the partition of `b`."""
    b: Tracer
    size: Tracer
    """The norm of `b`."""
    tolerance: Tracer
    maxiter: int | Tracer


class State(NamedTuple):
    x: Any
    residual: Any
    count: Any
    has_converged: Any
    goes_on: Any
    own: Any
    """What else the method carries."""


def _dot(x: Any, y: Any) -> Any:
    return (x.conj() * y).sum()


def _squared_norm(x: Any) -> Any:
    return (x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x).sum()


def norm(x: Any) -> Any:
    return np.sqrt(_squared_norm(x))


def _state(
    system: System, x: Any, r: Any, count: Any, own: Any, size: Any, is_stuck: Any = False
) -> State:
    """After a breakdown `size` is NaN, which more steps would not mend."""
    has_converged = (size <= system.tolerance) & np.isfinite(size)
    goes_on = (size > system.tolerance) & (count < system.maxiter) & np.logical_not(is_stuck)
    return State(x, r, count, has_converged, goes_on, own)


@dataclasses.dataclass(frozen=True)
class ConjugateGradients:
    @staticmethod
    def _measures(system: System, r: Any) -> tuple[Any, Any, Any]:
        z, squared = system.precondition(r), _squared_norm(r)
        return z, squared if z is r else _dot(r, z), np.sqrt(squared)

    def start(self, system: System, x: Any, r: Any) -> State:
        z, rho, size = self._measures(system, r)
        return _state(system, x, r, np.int64(0), (z, rho), size)

    def step(self, system: System, state: State) -> State:
        p, rho = state.own
        q = system.multiply(p)
        alpha = rho / _dot(p, q)
        r = state.residual - alpha * q
        z, new_rho, size = self._measures(system, r)
        p, x = z + new_rho / rho * p, state.x + alpha * p  # In this order, one loop reads p.
        state = _state(system, x, r, state.count + 1, (p, new_rho), size)
        # SciPy tests the residual before each iteration, and so never after the last.
        return state._replace(has_converged=state.has_converged & (state.count < system.maxiter))


def _get(x: Any, index: Any) -> Any:
    return take_in_bounds(x, tr.lift(index), 0)


def _rotation(f: Any, g: Any) -> tuple[Any, Any, Any]:
    """The cosine and sine that turn `(f, g)` into `(r, 0)`, and `r`, for a real `g`."""
    length = np.hypot(abs(f), g)
    phase = tr.where(f == 0, 1, f / abs(f))
    cosine = tr.where(length == 0, 1, abs(f) / length)
    return cosine, tr.where(length == 0, 0, phase * g / length), phase * length


class _Cycle(NamedTuple):
    """What GMRES keeps from one cycle to the next."""

    goal: Any
    """For the preconditioned residual. `margin` adapts it to how the true one follows."""
    margin: Any
    steps: Any
    history: Any
    """The relative residual after each step."""


class _Arnoldi(NamedTuple):
    steps: Any
    basis: Any
    triangle: Any
    """By columns: the Hessenberg matrix after its rotations."""
    cosines: Any
    sines: Any
    sides: Any
    """The right side of the least-squares problem, whose last element is the residual."""
    history: Any
    is_exact: Any


@dataclasses.dataclass(frozen=True)
class Gmres:
    """With modified Gram-Schmidt, and the preconditioner on the left."""

    restart: int
    counts_steps: bool
    """Whether `maxiter` limits the steps, and not the cycles."""

    def _zeros(self, system: System, dtype: np.dtype[Any], ndim: int = 1) -> Tracer:
        shape = (min(self.restart, system.b.size) + 1,) * ndim
        return tr.full(tr.partition_for(shape), 0, dtype)

    def start(self, system: System, x: Any, r: Any) -> State:
        goal = norm(system.precondition(system.b)) * np.minimum(1, system.tolerance / system.size)
        history = self._zeros(system, goal.dtype)
        cycle = _Cycle(goal, goal.dtype.type(1), np.int64(0), history)
        return _state(system, x, r, np.int64(0), cycle, norm(r))

    def _extend(self, system: System, s: _Arnoldi) -> _Arnoldi:
        def project(k: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
            (w, column), v = pair, _get(s.basis, k)
            share = _dot(v, w)
            return w - share * v, with_row(column, k, share)

        def rotate(k: Any, column: Any) -> Any:
            cos, sin = _get(s.cosines, k), _get(s.sines, k)
            f, g = _get(column, k), _get(column, k + 1)
            return with_row(with_row(column, k, cos * f + sin * g), k + 1, cos * g - sin.conj() * f)

        j, w = s.steps, system.precondition(system.multiply(_get(s.basis, s.steps)))
        before = norm(w)
        w, column = fori_loop(0, j + 1, project, (w, self._zeros(system, w.dtype)))
        after = norm(w)
        is_exact = after <= np.finfo(w.dtype).eps * before
        column = fori_loop(0, j, rotate, column)
        cos, sin, corner = _rotation(_get(column, j), tr.where(is_exact, 0, after))
        side = _get(s.sides, j)
        rest = -sin.conj() * side
        return _Arnoldi(
            j + 1,
            with_row(s.basis, j + 1, w * tr.where(is_exact, 0, 1 / after)),
            with_row(s.triangle, j, with_row(column, j, corner)),
            with_row(s.cosines, j, cos),
            with_row(s.sines, j, sin),
            with_row(with_row(s.sides, j, cos * side), j + 1, rest),
            with_row(s.history, j, abs(rest) / system.size),
            is_exact,
        )

    def step(self, system: System, state: State) -> State:
        cycle, v = state.own, system.precondition(state.residual)
        zeros, length = self._zeros(system, v.dtype), norm(v)
        most: Any = zeros.size - 1
        most = np.minimum(most, system.maxiter - state.count) if self.counts_steps else most
        stack = Partition.of_dims(v.partition.mesh, [*zeros.partition.dims, *v.partition.dims])
        first = _Arnoldi(
            np.int64(0),
            with_row(tr.full(stack, 0, v.dtype), 0, v * (1 / length)),
            self._zeros(system, v.dtype, 2),
            self._zeros(system, length.dtype),
            zeros,
            with_row(zeros, 0, length),
            cycle.history,
            np.False_,
        )

        def goes_on(s: _Arnoldi) -> Any:
            is_far = abs(_get(s.sides, s.steps)) > cycle.goal
            return (s.steps == 0) | (is_far & (s.steps < most) & ~s.is_exact)

        s = while_loop(goes_on, lambda s: self._extend(system, s), first)

        def substitute(back: Any, pair: tuple[Any, Any]) -> tuple[Any, Any]:
            (x, sides), k = pair, s.steps - 1 - back
            column = _get(s.triangle, k)
            y = tr.where(_get(column, k) == 0, 0, _get(sides, k) / _get(column, k))
            return x + y * _get(s.basis, k), sides - y * column

        x, _ = fori_loop(0, s.steps, substitute, (state.x, s.sides))
        r = system.b - system.multiply(x)
        size, reached = norm(r), abs(_get(s.sides, s.steps))
        tighter = np.maximum(np.finfo(x.dtype).eps, 0.25 * cycle.margin)
        margin = tr.where(reached <= cycle.goal, tighter, np.minimum(1, 1.5 * cycle.margin))
        goal = reached * np.minimum(margin, system.tolerance / size)
        count = state.count + (s.steps if self.counts_steps else 1)
        following = _Cycle(goal, margin, s.steps, s.history)
        return _state(system, x, r, count, following, size, s.is_exact)


Method = ConjugateGradients | Gmres
