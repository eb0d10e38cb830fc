"""Samplers, filters and Gaussian processes, written with numpyro and plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as distributions
from jax import lax
from numpyro.infer import HMC, NUTS, SVI, Trace_ELBO, autoguide

from benchmarks.one_device.workload import Inputs, Workload

Array = jax.Array


def _logistic_model(x: Array, y: Array) -> None:
    weights = numpyro.sample("weights", distributions.Normal().expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", distributions.Bernoulli(logits=x @ weights), obs=y)


def _hierarchical_model(groups: Array, x: Array, y: Array) -> None:
    spread = numpyro.sample("spread", distributions.HalfNormal())
    slope = numpyro.sample("slope", distributions.Normal())
    with numpyro.plate("groups", 50):
        offsets = numpyro.sample("offsets", distributions.Normal(0, spread))
    numpyro.sample("y", distributions.Normal(offsets[groups] + slope * x), obs=y)


def _grouped_data() -> tuple[np.ndarray, ...]:
    draw = Inputs()
    groups, x = draw.integers(50, 2000), draw.normal(2000)
    return groups, x, draw.normal(50)[groups] + x + draw.normal(2000)


def _chain(kernel: Any, data: tuple[np.ndarray, ...]) -> Workload:
    """Few steps of a fixed size, so that rounding does not lead the two backends apart."""

    def sample(key: Array, *data: Array) -> Any:
        def step(state: Any, _: None) -> Any:
            state = kernel.sample(state, data, {})
            return state, state.z

        return lax.scan(step, kernel.init(key, 0, None, data, {}), length=20)[1]

    return Workload(sample, (np.array([0, 1], np.uint32), *data))


def nuts_logistic_regression() -> Workload:
    draw = Inputs()
    x = draw.normal(4000, 20)
    y = (x @ draw.normal(20) / 4 + draw.normal(4000) > 0).astype(np.float32)
    return _chain(NUTS(_logistic_model, step_size=0.005, max_tree_depth=5), (x, y))


def hmc_hierarchical_model() -> Workload:
    return _chain(
        HMC(_hierarchical_model, step_size=0.005, trajectory_length=0.15), _grouped_data()
    )


def variational_inference() -> Workload:
    def fit(key: Array, *data: Array) -> Any:
        guide = autoguide.AutoNormal(_hierarchical_model)
        svi = SVI(_hierarchical_model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(4))
        state, losses = lax.scan(
            lambda s, _: svi.update(s, *data), svi.init(key, *data), length=100
        )
        return svi.get_params(state), losses

    return Workload(fit, (np.array([0, 1], np.uint32), *_grouped_data()))


def kalman_filters() -> Workload:
    """64 series of 200 observations, with six states and three measurements."""

    def run(motion: Array, sensor: Array, series: Array) -> Any:
        def step(carry: tuple[Array, Array], observed: Array) -> Any:
            mean, covariance = motion @ carry[0], motion @ carry[1] @ motion.T + 0.1 * jnp.eye(6)
            innovation = sensor @ covariance @ sensor.T + jnp.eye(3)
            gain = jnp.linalg.solve(innovation, sensor @ covariance).T
            mean += gain @ (observed - sensor @ mean)
            return (mean, covariance - gain @ innovation @ gain.T), mean

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), series)

    def run_all(motions: Array, sensor: Array, series: Array) -> Any:
        return jax.vmap(run, (0, None, 0))(motions, sensor, series)

    draw = Inputs()
    return Workload(
        run_all, (draw.normal(64, 6, 6) / 4, draw.normal(3, 6), draw.normal(64, 200, 3))
    )


def particle_filter() -> Workload:
    """The log-likelihood of a stochastic volatility model, with systematic resampling."""
    count = 20_000

    def run(key: Array, returns: Array) -> Array:
        def step(particles: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            (move, shift), observed = jax.random.split(inputs[0]), inputs[1]
            particles = 0.9 * particles + 0.3 * jax.random.normal(move, (count,))
            scores = jax.scipy.stats.norm.logpdf(observed, 0, jnp.exp(particles / 2))
            places = (jnp.arange(count) + jax.random.uniform(shift)) / count
            chosen = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(scores)), places)
            return particles[chosen], jax.nn.logsumexp(scores) - jnp.log(count)

        keys = jax.random.split(key, len(returns))
        return lax.scan(step, jnp.zeros(count), (keys, returns))[1].sum()

    return Workload(run, (np.array([0, 1], np.uint32), Inputs().normal(30)))


def hidden_markov_gradient() -> Workload:
    def likelihood(transitions: Array, emissions: Array, symbols: Array) -> Array:
        transitions, emissions = map(jax.nn.log_softmax, (transitions, emissions))

        def step(scores: Array, symbol: Array) -> tuple[Array, None]:
            return jax.nn.logsumexp(scores[:, None] + transitions, 0) + emissions[:, symbol], None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(32), symbols)[0])

    draw = Inputs()
    arguments = draw.normal(32, 32), draw.normal(32, 500), draw.integers(500, 500)
    return Workload(jax.grad(likelihood, (0, 1)), arguments)


def gaussian_process_gradient() -> Workload:
    def loss(scales: Array, x: Array, y: Array) -> Array:
        distances = jnp.sum(((x[:, None] - x) / scales) ** 2, -1)
        factor = jnp.linalg.cholesky(jnp.exp(-distances / 2) + 0.3 * jnp.eye(len(x)))
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return whitened @ whitened / 2 + jnp.log(jnp.diag(factor)).sum()

    draw = Inputs()
    arguments = 1 + draw.uniform(4), draw.normal(600, 4), draw.normal(600)
    return Workload(jax.value_and_grad(loss), arguments)
