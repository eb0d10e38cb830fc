"""`cost_analysis` and `memory_analysis`, against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax_worker import on_minirt

X = np.ones((64, 64), np.float32)


@on_minirt
def test_costs_before_and_after_compiling():
    lowered = jax.jit(lambda x: jnp.exp(x @ x) + x).lower(X)
    for costs in (lowered.cost_analysis(), lowered.compile().cost_analysis()):
        assert costs["flops"] == 2 * 64**3 + 64**2 and costs["transcendentals"] == 64**2
        assert 2 * X.nbytes <= costs["bytes accessed"] <= 6 * X.nbytes


@on_minirt
def test_a_compiled_programs_costs_are_those_of_one_device():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    rows = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    lowered = jax.jit(jnp.matmul).lower(rows, X)
    assert lowered.cost_analysis()["flops"] == 2 * 64**3
    assert lowered.compile().cost_analysis()["flops"] == 2 * 64**3 / 4
    mapped = jax.shard_map(jnp.square, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert jax.jit(mapped).lower(rows).cost_analysis()["flops"] == 64**2 / 4


@on_minirt
def test_memory_counts_temporaries():
    fused = jax.jit(lambda x: x * 2 + 1, donate_argnums=0).lower(X).compile().memory_analysis()
    assert fused.temp_size_in_bytes == 0
    assert fused.argument_size_in_bytes == fused.alias_size_in_bytes == X.nbytes
    chain = jax.jit(lambda x: ((x @ x) @ x)[0].sum()).lower(X).compile().memory_analysis()
    assert X.nbytes <= chain.temp_size_in_bytes <= 3 * X.nbytes
    assert chain.peak_memory_in_bytes == X.nbytes + 4 + chain.temp_size_in_bytes
