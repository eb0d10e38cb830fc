"""Compare `profile.simulate` with real jobs between two network namespaces. Needs root.

A network's figures come from MPI's own messages of 8 bytes and of 4 MiB, and from nothing else.
Both the job and the recording run under `python -m minirt`, unless `--no-runner` is given.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

import minirt as mrt
import minirt.jax
import minirt.numpy as mnp
from minirt import P

np = importlib.import_module("numpy")  # NumPy itself, under the runner too

LINKS = ["2,200mbit", "5,100mbit"]
STEPS, REPEATS, FITTED_BYTES = 10, 5, 4 * 2**20
Program = Callable[[], object]


def _conjugate_gradients(b):
    x, r, p = np.zeros_like(b), b.copy(), np.zeros((b.shape[0] + 2, b.shape[1] + 2))
    inner, square = p[1:-1, 1:-1], mrt.psum(np.sum(b * b), "x")
    inner[:] = r
    for _ in range(STEPS):
        mrt.halo_exchange(p, "x", axis=0)
        q = 4 * inner - p[2:, 1:-1] - p[:-2, 1:-1] - p[1:-1, 2:] - p[1:-1, :-2]
        length = square / mrt.psum(np.sum(inner * q), "x")
        x += length * inner
        r -= length * q
        square, previous = mrt.psum(np.sum(r * r), "x"), square
        inner[:] = r + square / previous * inner
    return x


def cg_kernel(mesh: mrt.Mesh, height: int, width: int) -> Program:
    solve = mrt.shard_map(_conjugate_gradients, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    b = mnp.ones((height, width), device=mrt.NamedSharding(mesh, P("x")))
    return lambda: solve(b).block_until_ready()


def numpy_stencil(_: mrt.Mesh, height: int, width: int) -> Program:
    u = mnp.zeros((height, width))
    u[0] = 1

    def relax() -> float:
        for _ in range(STEPS):
            u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        return float(u.sum())

    return relax


def _loss(layers, x):
    for w, b in layers:
        x = jnp.tanh(x @ w + b)
    return jnp.mean(x**2)


@jax.jit
def _training_step(layers, x):
    return jax.tree.map(lambda p, g: p - 0.01 * g, layers, jax.grad(_loss)(layers, x))


def jax_step(_: mrt.Mesh, batch: int, width: int) -> Program:
    mesh, rng = jax.sharding.Mesh(jax.devices(), "x"), np.random.default_rng(0)

    def placed(*shape, spec=jax.P()):  # noqa: B008
        values = rng.standard_normal(shape, np.float32) / width**0.5
        return jax.make_array_from_callback(
            shape, jax.NamedSharding(mesh, spec), values.__getitem__
        )

    layers = [(placed(width, width), placed(width)) for _ in range(3)]
    x = placed(batch, width, spec=jax.P("x"))
    return lambda: jax.block_until_ready(_training_step(layers, x))


CASES = {
    cg_kernel: [(200, 200), (1200, 1200), (100, 6000)],
    numpy_stencil: [(300, 300), (1500, 1500), (100, 6000)],
    jax_step: [(64, 24), (512, 150), (1024, 400)],
}


def programs(client: mrt.Client) -> Iterator[tuple[str, Program]]:
    """Each has run often enough to be compiled."""
    minirt.jax.install(client=client)
    mrt.auto_shard()
    mesh = mrt.make_mesh((len(client.devices()),), ("x",), devices=client.devices())
    for make, sizes in CASES.items():
        for size in sizes:
            program = make(mesh, *size)
            for _ in range(3):
                program()
            yield f"{make.__name__} {size[0]} x {size[1]}", program


def median_seconds(program: Program) -> float:
    return statistics.median(timeit.repeat(program, number=1, repeat=REPEATS))


def measure(has_runner: bool) -> None:
    """In the job: print the network's figures and each program's time."""
    client = mrt.default_client() if has_runner else mrt.distributed.initialize()
    from mpi4py.MPI import COMM_WORLD as world

    def there_and_back(message: bytearray) -> None:
        for call in (world.Recv, world.Send) if world.rank else (world.Send, world.Recv):
            call(message, 1 - world.rank)

    there_and_back(bytearray(FITTED_BYTES))  # This connects, and opens TCP's window.
    short, long = (
        median_seconds(functools.partial(there_and_back, bytearray(n))) / 2
        for n in (8, FITTED_BYTES)
    )
    seconds = {name: median_seconds(program) for name, program in programs(client)}
    if world.rank == 0:
        print(json.dumps([short, FITTED_BYTES / (long - short), seconds]))


def predict(has_runner: bool, devices_per_node: int, jobs: dict[str, list]) -> None:
    # Without the runner a job fuses nothing, and neither does a client that has a limit.
    client = mrt.Client(2 * devices_per_node, memory_limit=None if has_runner else 2**40)
    mrt.set_default_client(client)
    print(f"{'program':<28}{'link':<20}{'real ms':>10}{'predicted':>11}{'ratio':>7}")
    for name, program in programs(client):
        profiles = []
        for _ in range(REPEATS):
            with mrt.profile() as profile:
                program()
            profiles.append(profile)
        for link, (latency, bandwidth, seconds) in jobs.items():
            network = mrt.Network(latency, bandwidth, devices_per_node)
            real = seconds[name] * 1e3
            guess = statistics.median(each.simulate(network).seconds for each in profiles) * 1e3
            print(f"{name:<28}{link:<20}{real:>10.1f}{guess:>11.1f}{guess / real:>7.2f}")


def compare(options: argparse.Namespace) -> None:
    runner = [] if options.no_runner else ["-m", "minirt"]
    command = [sys.executable, *runner, __file__, *sys.argv[1:]]
    # A device has one core, in the job as in the recording.
    settings = os.environ | {"MINIRT_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    jobs = {}
    for link in options.links:
        in_job = settings | dict(zip(("DELAY_MS", "RATE"), link.split(","), strict=True))
        in_job["MINIRT_NUM_DEVICES"] = str(options.devices_per_node)
        job = [Path(__file__).with_name("two_hosts.sh"), *command, "--measure"]
        jobs[link] = json.loads(subprocess.check_output(job, env=in_job))
    subprocess.run([*command, "--predict", json.dumps(jobs)], env=settings, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", default=LINKS, help="ms of delay, rate: %(default)s")
    parser.add_argument("--devices-per-node", type=int, default=1)
    parser.add_argument("--no-runner", action="store_true")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--predict", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(not options.no_runner)
    elif options.predict:
        predict(not options.no_runner, options.devices_per_node, options.predict)
    else:
        compare(options)
