"""Heat diffusion on a plate whose edges are held at zero, on a 2-D mesh of devices."""

import argparse
from pathlib import Path

import common
import numpy as np
from scipy import fft

import minirt as mrt
from minirt import P

RATE = 0.2  # stable up to 0.25
STEPS_PER_LAUNCH = 250
TILES = P("rows", "columns")


def diffuse(tile, steps):
    now, following = mrt.with_halo(tile), mrt.with_halo(tile)
    for _ in range(steps):
        mrt.halo_exchange(now, "rows", axis=0)
        mrt.halo_exchange(now, "columns", axis=1)
        for i in range(len(tile)):
            above, row, below, out = now[i], now[i + 1], now[i + 2], following[i + 1]
            for j in range(tile.shape[1]):
                around = above[j + 1] + below[j + 1] + row[j] + row[j + 2]
                out[j + 1] = row[j + 1] + RATE * (around - 4 * row[j + 1])
        now, following = following, now
    return now[1:-1, 1:-1]


def hot_ring(side: int, sharding: mrt.NamedSharding) -> mrt.Array:
    def tile(index: tuple[slice, ...]) -> np.ndarray:
        y, x = (np.linspace(-1, 1, side)[cut] for cut in index)
        return 100.0 * (abs(np.hypot(y[:, None], x - 0.2) - 0.5) < 0.15)

    return mrt.make_array_from_callback((side, side), sharding, tile)


def by_sine_transform(plate: np.ndarray, steps: int) -> np.ndarray:
    """The same steps at once: sines are the stencil's eigenvectors."""
    down, across = (np.cos(np.pi * np.arange(1, n + 1) / (n + 1)) for n in plate.shape)
    decay = (1 + RATE * (2 * down[:, None] + 2 * across - 4)) ** steps
    return fft.idstn(fft.dstn(plate, type=1) * decay, type=1)


def main(options: argparse.Namespace) -> None:
    mesh = common.mesh_2d(("rows", "columns"))
    sharding = mrt.NamedSharding(mesh, TILES)
    first_step = 0
    if options.checkpoint and (options.checkpoint / "manifest.json").exists():
        state = mrt.load_checkpoint(options.checkpoint, mesh=mesh)
        start, first_step = state["plate"], min(state["step"], options.steps)
        common.say(f"going on from step {state['step']}")
    elif options.resume:
        start = mrt.load(options.resume, sharding).astype(np.float64)
    else:
        start = hot_ring(options.size, sharding)
    if start.shape[2:] or any(
        n < parts for n, parts in zip(start.shape, mesh.axis_sizes, strict=True)
    ):
        raise ValueError(f"A plate of shape {start.shape} cannot be cut among {mesh}.")
    common.say(f"{start.shape[0]} x {start.shape[1]} cells on {mesh}, {options.steps} steps")

    advance = mrt.shard_map(diffuse, mesh=mesh, in_specs=(TILES, P()), out_specs=TILES)
    plate = start
    for done in common.progress(range(first_step, options.steps, STEPS_PER_LAUNCH), "launch"):
        steps = min(STEPS_PER_LAUNCH, options.steps - done)
        plate = advance(plate, steps).block_until_ready()
        if options.checkpoint:
            mrt.save_checkpoint(options.checkpoint, {"plate": plate, "step": done + steps})
    if options.save:
        mrt.save(options.save, plate)

    start, plate = mrt.process_allgather((start, plate))
    if mrt.process_index() != 0:
        return
    error = abs(plate - by_sine_transform(start, options.steps - first_step)).max()
    print(f"hottest cell {plate.max():.6f}; largest difference from SciPy {error:.1e}")
    common.conclude(error <= 1e-9 * abs(start).max())
    if options.plot:
        with common.plot(options.plot, title="Temperature") as axes:
            axes.figure.colorbar(axes.imshow(plate, cmap="inferno"))


parser = common.parser(__doc__, plot="the plate")
parser.add_argument("--size", type=common.positive, default=256, help="cells a side (%(default)s)")
parser.add_argument("--steps", type=common.positive, default=1000, help="(%(default)s)")
parser.add_argument(
    "--save", type=common.output_path, metavar="PATH", help="save the plate, as .npy"
)
parser.add_argument("--resume", type=Path, metavar="PATH", help="start from a saved plate")
parser.add_argument(
    "--checkpoint", type=Path, metavar="FOLDER", help="keep the state here, and go on from it"
)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
