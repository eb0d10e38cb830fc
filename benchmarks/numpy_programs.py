"""Plain NumPy programs on about a million elements, for `scripts.py` to time.

Each is a generator that makes one step at a time, and yields a number that depends on its result.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator

import numpy as np

Steps = Iterator[float]


def laplace() -> Steps:
    u = np.zeros((1000, 1000))
    u[0] = 100
    while True:
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        yield np.abs(u - old).max()


def gray_scott() -> Steps:
    def laplacian(a):
        return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a

    u, v = np.ones((1024, 1024)), np.zeros((1024, 1024))
    u[480:540, 480:540], v[480:540, 480:540] = 0.5, 0.25
    while True:
        reaction = u * v * v
        u += 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v += 0.08 * laplacian(v) + reaction - 0.1 * v
        yield v.mean()


def maxwell() -> Steps:
    ez, hx, hy = np.zeros((1000, 1000)), np.zeros((1000, 999)), np.zeros((999, 1000))
    for step in itertools.count():
        hx -= 0.5 * np.diff(ez, axis=1)
        hy += 0.5 * np.diff(ez, axis=0)
        ez[1:-1, 1:-1] += 0.5 * (np.diff(hy, axis=0)[:, 1:-1] - np.diff(hx, axis=1)[1:-1])
        ez[500, 500] += np.sin(0.1 * step)
        yield np.sum(ez**2)


def life() -> Steps:
    alive = np.random.default_rng(0).random((1200, 1200)) < 0.3
    while True:
        cells = np.pad(alive, 1, mode="wrap").astype(int)
        around = sum(cells[i : i + 1200, j : j + 1200] for i in range(3) for j in range(3)) - alive
        alive = (around == 3) | (alive & (around == 2))
        yield alive.sum()


def options() -> Steps:
    def normal(x):
        return 0.5 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))

    price, strike, years = np.random.default_rng(0).uniform(0.5, 2, (3, 10**6))
    for step in itertools.count():
        sigma = 0.2 + step * 1e-4
        d1 = (np.log(price / strike) + (0.03 + sigma**2 / 2) * years) / (sigma * np.sqrt(years))
        d2 = d1 - sigma * np.sqrt(years)
        yield np.mean(price * normal(d1) - strike * np.exp(-0.03 * years) * normal(d2))


def gravity() -> Steps:
    position = np.random.default_rng(0).normal(size=(700, 3))
    velocity = np.zeros_like(position)
    while True:
        apart = position[None] - position[:, None]
        cubed = (np.sum(apart**2, axis=-1) + 0.1) ** 1.5
        velocity += 1e-5 * np.sum(apart / cubed[..., None], axis=1)
        position += 0.01 * velocity
        yield np.sum(velocity**2)


def pendulums() -> Steps:
    def slope(y):
        return np.array([y[1], -np.sin(y[0]) - 0.1 * y[1]])

    y, h = np.random.default_rng(0).uniform(-2, 2, (2, 500_000)), 0.01
    while True:
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        k4 = slope(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        yield np.mean(y[1] ** 2 / 2 - np.cos(y[0]))


def denoising() -> Steps:
    image = np.random.default_rng(0).random((1000, 1000), dtype=np.float32)
    while True:
        dy, dx = np.gradient(image)
        weight = np.exp(-(dx**2 + dy**2) / 0.5)
        flow = np.gradient(weight * dy, axis=0) + np.gradient(weight * dx, axis=1)
        image = np.clip(image + 0.1 * flow, 0, 1)
        yield image.std()


def mixture() -> Steps:
    x = np.random.default_rng(0).gamma(3, size=(200_000, 1))
    mean, variance, share = np.arange(1.0, 6), np.ones(5), np.full(5, 0.2)
    while True:
        density = share * np.exp(-((x - mean) ** 2) / (2 * variance)) / np.sqrt(variance)
        total = density.sum(axis=1, keepdims=True)
        weight = density / total
        count = weight.sum(axis=0)
        mean = (weight * x).sum(axis=0) / count
        variance, share = (weight * (x - mean) ** 2).sum(axis=0) / count, count / len(x)
        yield np.log(total).mean()


def traffic() -> Steps:
    density = 0.4 + 0.3 * np.sin(np.linspace(0, 20 * np.pi, 10**6))
    while True:
        flux, speed = density * (1 - density), np.abs(1 - 2 * density)
        fastest = np.maximum(speed[1:], speed[:-1])
        between = (flux[1:] + flux[:-1] - fastest * (density[1:] - density[:-1])) / 2
        density[1:-1] -= 0.9 / speed.max() * (between[1:] - between[:-1])
        yield flux.sum()


def lattice_boltzmann() -> Steps:
    cx, cy = np.array([0, 0, 1, 1, 1, 0, -1, -1, -1]), np.array([0, 1, 1, 0, -1, -1, -1, 0, 1])
    weights = np.array([16, 4, 1, 4, 1, 4, 1, 4, 1]) / 36
    f = 1 + 0.01 * np.random.default_rng(0).normal(size=(200, 600, 9))
    while True:
        for i in range(9):
            f[:, :, i] = np.roll(f[:, :, i], (cy[i], cx[i]), axis=(0, 1))
        rho = np.sum(f, 2)
        ux, uy = np.sum(f * cx, 2) / rho, np.sum(f * cy, 2) / rho
        rest = np.zeros(f.shape)
        for i in range(9):
            along = cx[i] * ux + cy[i] * uy
            rest[:, :, i] = (
                rho * weights[i] * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
            )
        f += (rest - f) / 0.6
        yield np.sum(ux**2 + uy**2)


def julia() -> Steps:
    y, x = np.ogrid[-1.2:1.2:1000j, -1.5:1.5:1000j]
    while True:
        z, count = x + 1j * y, np.zeros((1000, 1000), int)
        for _ in range(10):
            inside = np.abs(z) < 2
            z = np.where(inside, z * z + (-0.8 + 0.156j), z)
            count += inside
        yield count.mean()


# The counts make each program take NumPy about five seconds.
STEPS = {
    laplace: 1000,
    gray_scott: 300,
    maxwell: 700,
    life: 450,
    options: 45,
    gravity: 300,
    pendulums: 130,
    denoising: 250,
    mixture: 250,
    traffic: 650,
    lattice_boltzmann: 320,
    julia: 100,
}

if __name__ == "__main__":
    program = globals()[sys.argv[1]]
    steps, seconds = program(), []
    for _ in range(STEPS[program]):
        start = time.perf_counter()
        answer = float(next(steps))
        seconds.append(time.perf_counter() - start)
    print(json.dumps([answer, statistics.median(seconds)]))
