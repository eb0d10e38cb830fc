"""Differential equations, particles and sparse systems, written with diffrax and plain JAX."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jax.experimental import sparse

from benchmarks.one_device.workload import Inputs, Workload

Array = jax.Array


def ode_ensemble() -> Workload:
    """Predators and prey from 256 starts, with adaptive steps."""

    def field(_: Any, y: Array, rates: Array) -> Array:
        meetings = y[0] * y[1]
        return jnp.stack([rates[0] * y[0] - meetings, meetings - rates[1] * y[1]])

    def solve(start: Array, rates: Array) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            0.0,
            10.0,
            0.1,
            start,
            rates,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 20)),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
            throw=False,
        ).ys

    draw = Inputs()
    return Workload(jax.vmap(solve), (0.5 + draw.uniform(256, 2), 0.5 + draw.uniform(256, 2)))


def neural_ode_gradient() -> Workload:
    def loss(weights: tuple[Array, Array], starts: Array) -> Array:
        term = diffrax.ODETerm(lambda _, y, w: jnp.tanh(y @ w[0]) @ w[1])
        solution = diffrax.diffeqsolve(
            term, diffrax.Heun(), 0.0, 1.0, 0.025, starts, weights, max_steps=64, throw=False
        )
        return jnp.mean(solution.ys**2)

    draw = Inputs()
    weights = draw.normal(8, 64) / 3, draw.normal(64, 8) / 8
    return Workload(jax.grad(loss), (weights, draw.normal(128, 8)))


def spectral_flow() -> Workload:
    """The vorticity equation on a periodic square."""
    n = 256

    def advance(vorticity: Array) -> Array:
        kx, ky = jnp.fft.fftfreq(n, 1 / n)[:, None], jnp.fft.rfftfreq(n, 1 / n)
        square = kx**2 + ky**2

        def step(_: Any, spectrum: Array) -> Array:
            stream = spectrum / jnp.maximum(square, 1)
            u, v, wx, wy = (
                jnp.fft.irfft2(1j * x)
                for x in (ky * stream, -kx * stream, kx * spectrum, ky * spectrum)
            )
            advection = jnp.fft.rfft2(u * wx + v * wy) * (square < (n / 3) ** 2)
            return (spectrum - 0.01 * advection) / (1 + 1e-5 * square)

        return jnp.fft.irfft2(lax.fori_loop(0, 10, step, jnp.fft.rfft2(vorticity)))

    return Workload(advance, (Inputs().normal(n, n),))


def sparse_conjugate_gradient() -> Workload:
    line = scipy.sparse.diags_array([-1.0, 2.1, -1.0], offsets=[-1, 0, 1], shape=(200, 200))
    grid = scipy.sparse.kronsum(line, line, "coo").astype(np.float32)

    def solve(data: Array, indices: Array, b: Array) -> Array:
        matrix = sparse.BCOO((data, indices), shape=grid.shape)
        return jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, tol=0, maxiter=30)[0]

    indices = np.stack(grid.coords, 1).astype(np.int32)
    return Workload(solve, (grid.data, indices, Inputs().normal(grid.shape[0])))


def molecular_dynamics() -> Workload:
    """Forces are the gradient of an energy over all pairs."""

    def energy(positions: Array) -> Array:
        gaps = positions[:, None] - positions
        squares = jnp.sum((gaps - 10 * jnp.round(gaps / 10)) ** 2, -1) + 0.8
        return jnp.sum(squares**-6 - squares**-3)

    def advance(positions: Array, velocities: Array) -> Any:
        def step(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            velocities = state[1] - 0.002 * jax.grad(energy)(state[0])
            return state[0] + 0.002 * velocities, velocities

        return lax.fori_loop(0, 5, step, (positions, velocities))

    draw = Inputs()
    return Workload(advance, (10 * draw.uniform(600, 3), draw.normal(600, 3)))


def wave_equation() -> Workload:
    def advance(u: Array) -> Array:
        def step(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            old, u = state
            around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            return u, (2 * u - old).at[1:-1, 1:-1].add(0.2 * around)

        return lax.fori_loop(0, 50, step, (u, u))[1]

    return Workload(advance, (Inputs().normal(600, 600),))


def optimal_transport() -> Workload:
    """Sinkhorn's iteration, in logarithms."""

    def potentials(x: Array, y: Array) -> Any:
        cost = jnp.sum((x[:, None] - y) ** 2, -1)

        def step(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            f = -jax.nn.logsumexp(state[1] - cost, 1)
            return f, -jax.nn.logsumexp(f[:, None] - cost, 0)

        return lax.fori_loop(0, 10, step, (jnp.zeros(len(x)), jnp.zeros(len(y))))

    draw = Inputs()
    return Workload(potentials, (draw.normal(1000, 3), draw.normal(1000, 3)))
