"""Soft discs in a periodic box. Each device owns a slab, and particles move between the slabs."""

import argparse

import common
import numpy as np

import minirt as mrt
from minirt import P

CUTOFF, STIFFNESS, TIME_STEP = 1.0, 25.0, 0.01
X, Y, VX, VY, ID = range(5)  # the columns of a particle's row
LEFTWARDS, RIGHTWARDS = 0, 1  # tags


def exchange(leftwards, rightwards):
    """Send rows to the two neighbours, and return those that they send. Their number varies."""
    rank, size = mrt.axis_index("x"), mrt.axis_size("x")
    left, right = (rank - 1) % size, (rank + 1) % size
    mrt.send_to(leftwards, "x", left, tag=LEFTWARDS)
    mrt.send_to(rightwards, "x", right, tag=RIGHTWARDS)
    first = mrt.probe("x", left, tag=RIGHTWARDS)[2] // 5
    rows = np.empty((first + mrt.probe("x", right, tag=LEFTWARDS)[2] // 5, 5))
    mrt.recv_from(rows[:first], "x", left, tag=RIGHTWARDS)
    mrt.recv_from(rows[first:], "x", right, tag=LEFTWARDS)
    return rows


def kick(own, low, high, box):
    """Change the velocities by the forces of all particles within reach, also across the edges."""
    leftwards, rightwards = own[own[:, X] < low + CUTOFF], own[own[:, X] >= high - CUTOFF]
    leftwards[:, X] += box if low == 0 else 0.0
    rightwards[:, X] -= box if high == box else 0.0
    near = np.concatenate((own, exchange(leftwards, rightwards)))
    for i in range(len(own)):
        for j in range(len(near)):
            dx, dy = own[i, X] - near[j, X], own[i, Y] - near[j, Y]
            dy -= box * np.rint(dy / box)
            if j != i and dx * dx + dy * dy < CUTOFF**2:
                push = TIME_STEP * STIFFNESS * (CUTOFF / np.sqrt(dx * dx + dy * dy) - 1)
                own[i, VX] += push * dx
                own[i, VY] += push * dy


def simulate(particles, box, steps):
    """The device's particles after `steps`, and how many it handed to its neighbours."""
    rank, size = mrt.axis_index("x"), mrt.axis_size("x")
    low, high = box * rank / size, box if rank + 1 == size else box * (rank + 1) / size
    own, moved = particles[(particles[:, X] >= low) & (particles[:, X] < high)], 0
    for _ in range(steps):
        kick(own, low, high, box)
        for i in range(len(own)):
            own[i, X] += TIME_STEP * own[i, VX]
            own[i, Y] = (own[i, Y] + TIME_STEP * own[i, VY]) % box
        is_left, is_right = own[:, X] < low, own[:, X] >= high
        for i in range(len(own)):
            own[i, X] %= box
        moved += is_left.sum() + is_right.sum()
        own = np.concatenate((own[~(is_left | is_right)], exchange(own[is_left], own[is_right])))
    return own, mrt.psum(moved, "x")


def with_numpy(particles: np.ndarray, box: float, steps: int) -> np.ndarray:
    position, velocity = particles[:, :VX].copy(), particles[:, VX:ID].copy()
    for _ in range(steps):
        apart = position[:, None] - position
        apart -= box * np.rint(apart / box)
        distance = np.hypot(apart[..., 0], apart[..., 1]) + CUTOFF * np.eye(len(position))
        push = STIFFNESS * np.maximum(CUTOFF / distance - 1, 0)
        velocity += TIME_STEP * (push[..., None] * apart).sum(axis=1)
        position = (position + TIME_STEP * velocity) % box
    return np.hstack((position, velocity))


def main(options: argparse.Namespace) -> None:
    count, devices = options.particles, mrt.device_count()
    box = max(1.2 * count**0.5, 2.0 * CUTOFF * devices)  # only neighbouring slabs may interact
    rng = np.random.default_rng(0)
    start = np.hstack((rng.uniform(0, box, (count, 2)), rng.normal(size=(count, 2)), np.c_[:count]))
    mesh = mrt.make_mesh((devices,), ("x",))
    run = mrt.shard_map(simulate, mesh=mesh, in_specs=P(), out_specs=(P("x"), P()))
    spread, moved = run(start, box, options.steps)
    end = mrt.process_allgather(spread)
    if mrt.process_index() != 0:
        return
    print(
        f"{count} particles crossed an edge {int(moved)} times, and end as {spread.block_sizes(0)}"
    )
    expected = with_numpy(start, box, options.steps)
    error = abs(end[np.argsort(end[:, ID]), :ID] - expected).max()
    print(f"largest difference from NumPy {error:.1e}")
    common.conclude(error < 1e-6)  # rounding errors grow, so after some 1,000 steps it is not
    if options.plot:
        with common.plot(options.plot, title="Particles, by the slab they started in") as axes:
            slabs = start[end[:, ID].astype(int), X] * devices // box
            axes.scatter(end[:, X], end[:, Y], c=slabs, s=12)


parser = common.parser(__doc__, plot="the particles")
parser.add_argument("--particles", type=common.positive, default=400, help="(%(default)s)")
parser.add_argument("--steps", type=common.positive, default=200, help="(%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
