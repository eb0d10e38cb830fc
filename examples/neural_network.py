"""Train a two-layer network on the digits: rows are cut over "data", hidden units over "model"."""

import argparse
from typing import NamedTuple

import common
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import minirt as mrt
from minirt import P

HIDDEN, RATE, MOMENTUM = 96, 0.3, 0.9
STEPS_PER_LAUNCH = 50


class Weights(NamedTuple):
    hidden: np.ndarray
    bias: np.ndarray
    output: np.ndarray


CUTS = Weights(hidden=P(None, "model"), bias=P("model"), output=P("model"))


def forward(weights, x):
    """Each device has some of the hidden units, and so a part of each logit."""
    hidden = np.maximum(x @ weights.hidden + weights.bias, 0.0)
    return hidden, mrt.psum(hidden @ weights.output, "model")


def loss_and_gradient(weights, x, labels):
    """Of the mean cross-entropy over all devices' rows."""
    hidden, errors = forward(weights, x)
    loss = 0.0
    for row in range(len(x)):
        chances = np.exp(errors[row] - errors[row].max())
        total = chances.sum()
        loss -= np.log(chances[labels[row]] / total)
        for digit in range(len(chances)):
            errors[row, digit] = chances[digit] / total - (digit == labels[row])
    back = (errors @ weights.output.T) * (hidden > 0)
    gradient = Weights(x.T @ back, back.sum(axis=0), hidden.T @ errors)
    loss, gradient, rows = mrt.psum((loss, gradient, len(x)), "data")
    return loss / rows, mrt.tree_map(lambda g: g / rows, gradient)


def train(weights, velocity, x, labels, steps):
    losses = np.empty(steps)
    for step in range(steps):
        losses[step], gradient = loss_and_gradient(weights, x, labels)
        velocity = mrt.tree_map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
        weights = mrt.tree_map(lambda w, v: w - RATE * v, weights, velocity)
    return weights, velocity, losses


def initial_weights() -> Weights:
    rng = np.random.default_rng(0)
    return Weights(
        rng.normal(size=(64, HIDDEN)) / 8, np.zeros(HIDDEN), rng.normal(size=(HIDDEN, 10)) / 10
    )


def main(options: argparse.Namespace) -> None:
    pixels, digits = load_digits(return_X_y=True)
    x, held_x, labels, held_labels = train_test_split(pixels / 16, digits, random_state=0)
    mesh = common.mesh_2d(("data", "model"))
    common.say(f"{len(x)} digits to learn from, {len(held_x)} held out, on {mesh}")

    launch = mrt.shard_map(
        train,
        mesh=mesh,
        in_specs=(CUTS, CUTS, P("data"), P("data"), P()),
        out_specs=(CUTS, CUTS, P()),
        donate_argnums=(0, 1),
    )
    x, labels = mrt.device_put((x, labels), mrt.NamedSharding(mesh, P("data")))
    weights, losses = initial_weights(), []
    velocity = mrt.tree_map(np.zeros_like, weights)
    for done in common.progress(range(0, options.steps, STEPS_PER_LAUNCH), "launch"):
        steps = min(STEPS_PER_LAUNCH, options.steps - done)
        weights, velocity, latest = launch(weights, velocity, x, labels, steps)
        losses += latest.tolist()

    weights = mrt.process_allgather(weights)
    logits = np.maximum(held_x @ weights.hidden + weights.bias, 0) @ weights.output
    accuracy = np.mean(logits.argmax(axis=1) == held_labels)
    common.say(f"loss {losses[0]:.6f} -> {losses[-1]:.6f}; held-out accuracy {accuracy:.1%}")
    if options.plot and mrt.process_index() == 0:
        with common.plot(options.plot, xlabel="step", ylabel="training loss") as axes:
            axes.semilogy(losses)


parser = common.parser(__doc__, plot="the loss")
parser.add_argument("--steps", type=common.positive, default=300, help="(%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
