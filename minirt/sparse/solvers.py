"""`cg` and `gmres`. Each is a first state and a step, which one launch repeats."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sparse import iterations
from minirt.sparse.csr import as_dense, csr_array
from minirt.sparse.iterations import Method, State, System
from minirt.tracing.call_keys import is_constant
from minirt.transforms.control_flow import while_loop
from minirt.transforms.jit import jit

Operator = csr_array | ArrayLike | Callable[[Array], Array]


def cg(
    A: Operator,
    b: ArrayLike,
    x0: ArrayLike | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Operator | None = None,
    callback: Callable[[Array], object] | None = None,
) -> tuple[Array, int | Array]:
    """Solve `A @ x == b` by conjugate gradients, for a Hermitian positive definite `A`.

    The arguments are those of `scipy.sparse.linalg.cg`. `A` and the preconditioner `M` are sparse
    or dense matrices, or functions of a vector that `jit` can trace. Returns `x` and `info`, which
    is 0 if fewer than `maxiter` iterations bring the residual's norm within
    `max(rtol * norm(b), atol)`, and otherwise `maxiter`.

    It is one launch. With a `callback`, which gets each iterate, each iteration is one.
    """
    report = None if callback is None else lambda state: callback(state.x)
    return _solve(iterations.ConjugateGradients(), A, b, x0, rtol, atol, maxiter, M, report)


def gmres(
    A: Operator,
    b: ArrayLike,
    x0: ArrayLike | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Operator | None = None,
    callback: Callable[[Any], object] | None = None,
    callback_type: str | None = None,
) -> tuple[Array, int | Array]:
    """Solve `A @ x == b` by restarted GMRES, with the arguments of `scipy.sparse.linalg.gmres`.

    `maxiter` counts cycles of `restart` iterations, 20 by default. The rest is as for `cg`. With a
    `callback`, each cycle is a launch. Then it gets the iterate if `callback_type` is "x", and else
    each iteration's relative residual. With "legacy", the default, `maxiter` counts iterations.
    """
    if callback_type not in (None, "x", "pr_norm", "legacy"):
        raise InvalidArgumentError(
            f"callback_type is {callback_type!r}. Use 'x', 'pr_norm' or 'legacy'."
        )
    if (restart := 20 if restart is None else operator.index(restart)) < 1:
        raise InvalidArgumentError(f"restart is {restart}, but must be at least 1.")

    def report(state: State) -> None:
        assert callback is not None
        if callback_type == "x":
            callback(state.x)
            return
        for residual in np.asarray(state.own.history)[: int(state.own.steps)]:
            callback(residual)

    is_legacy = callback is not None and callback_type in (None, "legacy")
    method = iterations.Gmres(restart, counts_steps=is_legacy)
    return _solve(method, A, b, x0, rtol, atol, maxiter, M, None if callback is None else report)


def _vector(x: object, name: str, n: int | None = None) -> Any:
    found = as_dense(x, name)
    if found.shape[1:] not in ((), (1,)) or not found.ndim or n not in (None, found.shape[0]):
        raise InvalidArgumentError(
            f"{name} has shape {found.shape}, but must be a vector with an element for each row."
        )
    return found


def _operator(m: Any, name: str, n: int, beside: list[Any]) -> Any:
    # What aslinearoperator gives. Other operators have an `A` too, which is not what they apply.
    if type(m).__name__ in ("MatrixLinearOperator", "_AdjointMatrixOperator"):
        m = m.A
    if hasattr(m, "tocsr"):
        places = (x.sharding for x in beside if isinstance(x, Array | csr_array))
        m = csr_array(m, device=next(places, None))
    elif not (callable(m) or isinstance(m, csr_array)):
        m = as_dense(m, name)
    if tuple(shape := getattr(m, "shape", (n, n))) != (n, n):
        raise InvalidArgumentError(
            f"{name} has shape {shape}, but must be square, with as many rows as b has: {n}."
        )
    if hasattr(m, "_matvec"):
        # A LinearOperator's own call makes a NumPy array. jit cannot see what it captures either,
        # so it gets a new function, which is traced anew.
        return lambda x: m._matvec(x)  # noqa: SLF001
    if callable(m) and not (is_constant(m) or dataclasses.is_dataclass(m)):
        return lambda x: m(x)
    return m


def _solve(
    method: Method,
    a: Operator,
    b: Any,
    x0: Any,
    rtol: float,
    atol: float,
    maxiter: int | None,
    m: Operator | None,
    report: Callable[[State], object] | None,
) -> tuple[Array, int | Array]:
    b = _vector(b, "b")
    n = b.shape[0]
    if not isinstance(atol, Array) and (atol is None or isinstance(atol, str) or atol < 0):
        raise InvalidArgumentError(f"atol is {atol!r}, but must be a number that is not negative.")
    a = _operator(a, "A", n, [b])
    m = None if m is None else _operator(m, "M", n, [a] * isinstance(a, csr_array) + [b])
    x0 = x0 if x0 is None or (isinstance(x0, str) and x0 == "Mb") else _vector(x0, "x0", n)
    problem = _Problem(a, m, b, x0, rtol, atol, 10 * n if maxiter is None else maxiter)
    if report is None:
        x, info = _whole(method, problem)
    elif tr.is_tracing():
        raise ArgumentTypeError("A callback runs in Python, so call this solver outside jit.")
    else:
        state = _first(method, problem)
        while state.goes_on:
            report(state := _next(method, problem, state))
        x, info = state.x, _info(problem, state)
    return x, info if tr.is_tracing() else int(info)


class _Problem(NamedTuple):
    a: Any
    m: Any
    b: Any
    x0: Any
    rtol: Any
    atol: Any
    maxiter: Any


def _applied(m: Any, x: Any) -> Any:
    try:
        y = tr.lift(m(x) if callable(m) else m @ x)
    except TypeError as error:
        error.add_note(
            "A and M must be traceable, which a routine such as spilu's solve is not. Give such "
            "an M to SciPy's solver, which also takes a csr_array."
        )
        raise
    if y.size != x.size:
        raise InvalidArgumentError(
            f"A function turned a vector of shape {x.shape} into one of {y.shape}. Keep the shape."
        )
    return y.reshape(x.shape)


def _system(problem: _Problem) -> System:
    """The products of `b` only tell the vectors' dtype and partition. Nothing computes them."""
    a, m, b = problem.a, problem.m, tr.lift(problem.b).reshape(-1)
    b = b if b.dtype.kind in "fc" else tr.convert(b, np.float64)
    model = _applied(a, b)
    dtype = np.result_type(np.float32, b.dtype, model.dtype)
    if m is not None and _applied(m, b).dtype.kind == "c":
        dtype = np.result_type(dtype, np.complex64)
    is_own = b.partition.used_axes and (callable(a) or not model.partition.used_axes)
    partition = tr.lift(b if is_own else model).partition

    def vector(x: Any) -> Any:
        return tr.reshard(tr.convert(tr.lift(x).reshape(-1), dtype), partition)

    b = vector(b)
    size = iterations.norm(b)
    return System(
        lambda x: vector(_applied(a, x)),
        lambda x: x if m is None else vector(_applied(m, x)),
        vector,
        b,
        size,
        tr.convert(np.maximum(problem.atol, problem.rtol * size), size.dtype),
        problem.maxiter,
    )


def _start(method: Method, system: System, x0: Any) -> State:
    b = system.b
    if x0 is None:
        return method.start(system, tr.full(b.partition, 0, b.dtype), b)
    x = system.precondition(b) if isinstance(x0, str) else system.vector(x0)
    x = tr.where(system.size == 0, 0, x)
    return method.start(system, x, b - system.multiply(x))


def _info(problem: _Problem, state: State) -> Any:
    return np.logical_not(state.has_converged) * problem.maxiter


@jit(static_argnums=0)
def _whole(method: Method, problem: _Problem) -> tuple[Array, Array]:
    system = _system(problem)
    first = _start(method, system, problem.x0)
    last = while_loop(lambda state: state.goes_on, lambda state: method.step(system, state), first)
    return last.x, _info(problem, last)


@jit(static_argnums=0)
def _first(method: Method, problem: _Problem) -> State:
    return _start(method, _system(problem), problem.x0)


@jit(static_argnums=0)
def _next(method: Method, problem: _Problem, state: State) -> State:
    return method.step(_system(problem), state)
