"""Training and decoding steps of neural networks, written with flax and optax."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.one_device.workload import Inputs, Workload

Array = jax.Array
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _variables(model: nn.Module, *inputs: Any) -> Any:
    """Drawn on the host, so that both backends start from the same bits."""
    draw = Inputs()

    def leaf(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("scale", "var"):
            return np.ones(x.shape, x.dtype)
        if path[0].key != "params":
            return np.zeros(x.shape, x.dtype)
        return draw.normal(*x.shape) / (x.size / x.shape[-1] if x.ndim > 1 else 100) ** 0.5

    return jax.tree.map_with_path(leaf, jax.eval_shape(model.init, jax.random.key(0), *inputs))


def _training(
    model: nn.Module, loss: Callable[[Any, Any], Array], inputs: tuple[Any, ...], targets: Any
) -> Workload:
    # With the default eps, a gradient that is only rounding noise would take a full step.
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))

    def step(parameters: Any, rest: Any, state: Any, inputs: Any, targets: Any) -> Any:
        def objective(parameters: Any) -> tuple[Array, Any]:
            outputs, updated = model.apply({"params": parameters, **rest}, *inputs, mutable=[*rest])
            return loss(outputs, targets).mean(), updated

        (value, rest), gradients = jax.value_and_grad(objective, has_aux=True)(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), rest, state, value

    rest = _variables(model, *inputs)
    parameters = rest.pop("params")
    shapes = jax.eval_shape(optimizer.init, parameters)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return Workload(step, (parameters, rest, state, inputs, targets))


def mlp_training() -> Workload:
    draw = Inputs()
    model = nn.Sequential([nn.Dense(512), nn.relu, nn.Dense(512), nn.relu, nn.Dense(10)])
    return _training(model, _cross_entropy, (draw.normal(256, 784),), draw.integers(10, 256))


class _ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, features: int, stride: int = 1) -> Array:
            x = nn.Conv(features, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(layer(x, 16))
        for features, stride in ((16, 1), (32, 2), (64, 2)):
            shortcut = x if stride == 1 else nn.Conv(features, (1, 1), stride)(x)
            x = nn.relu(shortcut + layer(nn.relu(layer(x, features, stride)), features))
        return nn.Dense(10)(x.mean((1, 2)))


def resnet_training() -> Workload:
    draw = Inputs()
    return _training(
        _ResNet(), _cross_entropy, (draw.normal(32, 32, 32, 3),), draw.integers(10, 32)
    )


class _UNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        skips = []
        for features in (16, 32):
            skips.append(nn.silu(nn.GroupNorm(4)(nn.Conv(features, (3, 3))(x))))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (4, 4), (2, 2))(x)
            x = nn.silu(nn.Conv(skip.shape[-1], (3, 3))(jnp.concatenate([x, skip], -1)))
        return nn.Conv(1, (3, 3))(x)


def unet_training() -> Workload:
    draw = Inputs()
    return _training(
        _UNet(), optax.l2_loss, (draw.normal(8, 48, 48, 1),), draw.normal(8, 48, 48, 1)
    )


class _MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu6(nn.Conv(32, (3, 3), 2)(x))
        for features, stride in ((64, 1), (128, 2), (128, 1), (256, 2)):
            x = nn.relu6(nn.Conv(x.shape[-1], (3, 3), stride, feature_group_count=x.shape[-1])(x))
            x = nn.relu6(nn.BatchNorm(use_running_average=True)(nn.Conv(features, (1, 1))(x)))
        return nn.softmax(nn.Dense(100)(x.mean((1, 2))))


def mobilenet_inference() -> Workload:
    model, images = _MobileNet(), Inputs().normal(8, 96, 96, 3)
    return Workload(model.apply, (_variables(model, images), images))


class _Transformer(nn.Module):
    width: int
    words: int
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(self.words, self.width)(tokens)
        mask = None if self.decode else nn.make_causal_mask(tokens)
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(4, decode=self.decode)
            x += attention(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.words)(nn.LayerNorm()(x))


def transformer_training() -> Workload:
    tokens = Inputs().integers(1000, 8, 129)
    return _training(_Transformer(128, 1000), _cross_entropy, (tokens[:, :-1],), tokens[:, 1:])


def transformer_decoding() -> Workload:
    """Greedy decoding of 32 tokens for four sequences, with a cache of keys and values."""
    model = _Transformer(256, 4000, decode=True)

    def generate(variables: Any, first: Array) -> Any:
        def step(carry: tuple[Any, Array], _: None) -> Any:
            cache, token = carry
            logits, cache = model.apply(variables | cache, token, mutable=["cache"])
            return (cache, logits.argmax(-1)), jax.lax.top_k(logits, 5)[0]

        return jax.lax.scan(step, ({"cache": variables["cache"]}, first), length=32)[1]

    variables = _variables(model, np.zeros((4, 128), np.int32))
    return Workload(generate, (variables, Inputs().integers(4000, 4, 1)))


def lstm_training() -> Workload:
    model = nn.Sequential([nn.Embed(100, 64), nn.RNN(nn.OptimizedLSTMCell(128)), nn.Dense(100)])
    tokens = Inputs().integers(100, 32, 65)
    return _training(model, _cross_entropy, (tokens[:, :-1],), tokens[:, 1:])


def gru_inference() -> Workload:
    model, signal = nn.RNN(nn.GRUCell(96)), Inputs().normal(1, 1000, 40)
    return Workload(model.apply, (_variables(model, signal), signal))


class _GraphNetwork(nn.Module):
    @nn.compact
    def __call__(self, nodes: Array, senders: Array, receivers: Array) -> Array:
        count = len(nodes)
        degrees = jax.ops.segment_sum(jnp.ones(len(senders)), receivers, count)[:, None] + 1
        for _ in range(3):
            nodes = nn.Dense(64)(nodes)
            nodes = nn.relu(nodes + jax.ops.segment_sum(nodes[senders], receivers, count) / degrees)
        return nn.Dense(7)(nodes)


def graph_network_training() -> Workload:
    draw = Inputs()
    graph = draw.normal(5000, 32), *draw.integers(5000, 2, 50_000)
    return _training(_GraphNetwork(), _cross_entropy, graph, draw.integers(7, 5000))


class _Recommender(nn.Module):
    @nn.compact
    def __call__(self, users: Array, items: Array) -> Array:
        return (nn.Embed(20_000, 32)(users) * nn.Embed(5000, 32)(items)).sum(-1)


def embedding_training() -> Workload:
    draw = Inputs()
    pairs = draw.integers(20_000, 8192), draw.integers(5000, 8192)
    return _training(_Recommender(), optax.l2_loss, pairs, draw.normal(8192))


def physics_informed_gradient() -> Workload:
    """The gradient of a loss that holds the network's own Laplacian."""
    model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(1)])

    def loss(variables: Any, points: Array) -> Array:
        def residual(point: Array) -> Array:
            hessian = jax.hessian(lambda p: model.apply(variables, p)[0])(point)
            return jnp.trace(hessian) + jnp.sin(point).prod()

        return jnp.mean(jax.vmap(residual)(points) ** 2)

    points = Inputs().uniform(2048, 2)
    return Workload(jax.grad(loss), (_variables(model, points[0]), points))
