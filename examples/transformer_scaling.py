"""Predict a JAX transformer's training step under three kinds of parallelism, on two clusters.

The model is written once. Only the shardings of its weights and its batch differ, and XLA's
partitioner adds the collectives that they need. Tensor parallelism gives each device at least one
head, so with more devices than heads, groups of them divide the batch.
"""

import argparse

import common
import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import minirt as mrt
import minirt.jax

BATCH, WIDTH, HEADS, SYMBOLS = 256, 256, 32, 64
REPEATS = 3
IN_A_NODE = {"devices_per_node": 8, "node_latency": 0.2e-6, "node_bandwidth": 10e9}
NETWORKS = {
    "Ethernet": mrt.Network(latency=30e-6, bandwidth=1.25e9, **IN_A_NODE),
    "InfiniBand": mrt.Network(latency=1.5e-6, bandwidth=25e9, **IN_A_NODE),
}
ALL = P(("groups", "heads"))
# For the batch, the matrices that begin a sublayer, and those that end one.
STRATEGIES = {
    "data": (ALL, P(), P()),
    "fully sharded": (ALL, ALL, ALL),
    "tensor": (P("groups"), P(None, "heads"), P("heads")),
}
SHAPES = dict.fromkeys(("query", "key", "value", "mix"), (WIDTH, WIDTH))
SHAPES |= {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}


def initial_weights(layers):
    rng = np.random.default_rng(0)

    def matrix(shape):
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    blocks = [{name: matrix(shape) for name, shape in SHAPES.items()} for _ in range(layers)]
    return {"embedding": matrix((SYMBOLS, WIDTH)), "blocks": blocks}


def loss(weights, tokens, place):
    """`place` keeps the activations sharded as the batch is."""
    x = jax.nn.one_hot(tokens[:, :-1], SYMBOLS) @ weights["embedding"]
    for block in weights["blocks"]:
        y = jax.nn.standardize(place(x))
        heads = ((y @ block[n]).reshape(*x.shape[:2], HEADS, -1) for n in ("query", "key", "value"))
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ block["mix"]
        x += jax.nn.gelu(jax.nn.standardize(place(x)) @ block["up"]) @ block["down"]
    logits = jax.nn.log_softmax(jax.nn.standardize(place(x)) @ weights["embedding"].T)
    return -jnp.mean(jnp.sum(logits * jax.nn.one_hot(tokens[:, 1:], SYMBOLS), axis=-1))


def predict(weights, tokens, devices, strategy):
    """The seconds of a step on each network, and the loss after the first."""
    mesh = jax.sharding.Mesh(
        np.reshape(devices, (-1, min(len(devices), HEADS))), ("groups", "heads")
    )
    batch, first, last = (jax.NamedSharding(mesh, spec) for spec in STRATEGIES[strategy])
    block = {name: last if name in ("mix", "down") else first for name in SHAPES}
    whole = jax.NamedSharding(mesh, P())
    layout = {"embedding": whole, "blocks": [block] * len(weights["blocks"])}

    @jax.jit(donate_argnums=0, out_shardings=(layout, whole))
    def step(weights, tokens):
        value, gradient = jax.value_and_grad(loss)(
            weights, tokens, lambda x: jax.lax.with_sharding_constraint(x, batch)
        )
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient), value

    tokens = jax.device_put(tokens, batch)
    weights, _ = jax.block_until_ready(step(jax.device_put(weights, layout), tokens))
    predictions, losses = [], []
    for _ in range(REPEATS):  # Whatever else this machine does can only add time.
        with mrt.profile() as profile:
            weights, value = jax.block_until_ready(step(weights, tokens))
        predictions.append([profile.simulate(network).seconds for network in NETWORKS.values()])
        losses.append(float(value))
    return np.min(predictions, axis=0), losses[0]


def main(options: argparse.Namespace) -> None:
    counts = [2**power for power in range(1, options.up_to.bit_length())]
    minirt.jax.install(options.up_to)
    weights = initial_weights(options.layers)
    tokens = np.random.default_rng(1).integers(SYMBOLS, size=(BATCH, options.length + 1))
    print(f"Predicted milliseconds for one step, on {' and on '.join(NETWORKS)}:")
    print(f"{'devices':>8}" + "".join(f"{name:>18}" for name in STRATEGIES))
    table, losses = [], []
    for count in counts:
        devices = jax.devices()[:count]
        row = [predict(weights, tokens, devices, name) for name in STRATEGIES]
        table.append([seconds * 1e3 for seconds, _ in row])
        losses += [value for _, value in row]
        print(f"{count:>8}" + "".join(f"{each:>9.2f}" for each in np.ravel(table[-1])))
    with jax.default_device(minirt.jax.xla_devices(1)[0]):
        gradient = jax.grad(loss)(weights, tokens, jnp.asarray)
        stepped = jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient)
        common.conclude(np.allclose(losses, loss(stepped, tokens, jnp.asarray), rtol=1e-3))

    if options.plot:
        with common.plot(options.plot, xlabel="devices", ylabel="predicted step (ms)") as axes:
            for number, strategy in enumerate(STRATEGIES):
                times = np.array(table)[:, number].T
                for network, line, style in zip(NETWORKS, times, ("o--", "o-"), strict=True):
                    axes.loglog(counts, line, f"C{number}{style}", label=f"{strategy}, {network}")
            axes.set_xticks(counts, map(str, counts))
            axes.set_xticks([], minor=True)
            axes.legend(fontsize="small")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--up-to", type=int, choices=[2**n for n in range(1, 9)], default=256, help="devices (256)"
)
parser.add_argument("--layers", type=common.positive, default=2, help="(%(default)s)")
parser.add_argument("--length", type=common.positive, default=8, help="of a sequence (%(default)s)")
parser.add_argument("--plot", type=common.output_path, metavar="PATH", help="draw the times")
parser.set_defaults(mpi=False, devices=None)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
