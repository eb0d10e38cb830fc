"""A wave in a basin with an island: the shallow water equations on a staggered grid."""

import argparse

import numpy as np

GRAVITY, WIDTH, DRAG = 9.81, 100_000.0, 1e-3


def basin(n):
    """The depth at rest and the first height of the surface, in metres."""
    x, y = np.meshgrid(np.linspace(0, 1, n), np.linspace(0, 1, n), indexing="ij")
    depth = 100 - 90 * np.exp(-((x - 0.6) ** 2 + (y - 0.5) ** 2) / 0.01)
    return depth, 2 * np.exp(-((x - 0.3) ** 2 + (y - 0.4) ** 2) / 0.002)


def step(height, u, v, depth, dx, dt):
    """Speeds lie on the faces between cells, and are 0 at the walls."""
    water = depth + height
    across = (water[1:] + water[:-1]) / 2
    along = (water[:, 1:] + water[:, :-1]) / 2
    inner_u, inner_v = u[1:-1], v[:, 1:-1]
    inner_u -= dt * (
        GRAVITY * (height[1:] - height[:-1]) / dx
        + inner_u * (u[2:] - u[:-2]) / (2 * dx)
        + DRAG * inner_u * np.abs(inner_u) / across
    )
    inner_v -= dt * (
        GRAVITY * (height[:, 1:] - height[:, :-1]) / dx
        + inner_v * (v[:, 2:] - v[:, :-2]) / (2 * dx)
        + DRAG * inner_v * np.abs(inner_v) / along
    )
    flow_u, flow_v = inner_u * across * (dt / dx), inner_v * along * (dt / dx)
    height[:-1] -= flow_u
    height[1:] += flow_u
    height[:, :-1] -= flow_v
    height[:, 1:] += flow_v


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="cells along each side")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save", help="a .npy file for the last surface")
    options = parser.parse_args()

    n = options.size
    depth, height = basin(n)
    u, v = np.zeros((n + 1, n)), np.zeros((n, n + 1))
    dx = WIDTH / n
    dt = 0.5 * dx / np.sqrt(GRAVITY * depth.max())
    for done in range(1, options.steps + 1):
        step(height, u, v, depth, dx, dt)
        if done % 100 == 0 or done == options.steps:
            volume = height.sum() * dx**2 / 1e9
            print(f"{done * dt:7.0f} s: crest {height.max():.4f} m, displaced {volume:.6f} km3")
    if options.save:
        np.save(options.save, height)


if __name__ == "__main__":
    main()
