"""Predict how conjugate gradients would scale on two clusters, from runs on this machine."""

import argparse

import common
import numpy as np
from conjugate_gradient import poisson
from scipy import sparse
from scipy.sparse import linalg

import minirt as mrt

NETWORKS = {
    "Ethernet": mrt.Network(latency=30e-6, bandwidth=1.25e9, devices_per_node=16),
    "InfiniBand": mrt.Network(latency=1.5e-6, bandwidth=25e9, devices_per_node=16),
}


def predict(
    a: sparse.csr_array, devices: int, iterations: int
) -> tuple[dict[str, float], np.ndarray]:
    """The seconds of one iteration on each network, and the solution after all of them."""
    with mrt.Client(num_devices=devices) as client:
        mesh = mrt.make_mesh((devices,), ("rows",), devices=client.devices())
        rows = mrt.NamedSharding(mesh, mrt.P("rows"))
        matrix, b = mrt.sparse.csr_array(a, device=rows), mrt.ones(a.shape[0], sharding=rows)
        mrt.sparse.cg(matrix, b, rtol=0.0, maxiter=1)
        with mrt.profile(max_events=8 * devices * (iterations + 4)) as run:
            x, _ = mrt.sparse.cg(matrix, b, rtol=0.0, maxiter=iterations)
        seconds = {name: run.simulate(network).seconds for name, network in NETWORKS.items()}
        return {name: total / iterations for name, total in seconds.items()}, np.asarray(x)


def main(options: argparse.Namespace) -> None:
    a, iterations = poisson(options.size), options.iterations
    reference, _ = linalg.cg(a, np.ones(a.shape[0]), rtol=0, maxiter=iterations)
    counts = [4**power for power in range(8) if 4**power < options.up_to] + [options.up_to]
    print(f"{a.shape[0]:,} unknowns. Predicted microseconds for one iteration:")
    print(f"{'devices':>8}" + "".join(f"{name:>12}" for name in NETWORKS))
    rows, agrees = [], True
    for devices in counts:
        seconds, x = predict(a, devices, iterations)
        rows.append(seconds)
        agrees &= np.allclose(x, reference, rtol=1e-6)
        print(f"{devices:>8}" + "".join(f"{each * 1e6:>12,.1f}" for each in seconds.values()))
    common.conclude(agrees)

    if options.plot:
        with common.plot(options.plot, xlabel="devices", ylabel="predicted speed-up") as axes:
            axes.loglog(counts, counts, ":", color="grey", label="ideal")
            for name in NETWORKS:
                axes.loglog(counts, [rows[0][name] / row[name] for row in rows], "o-", label=name)
            axes.legend()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--up-to", type=common.positive, default=1024, help="devices (%(default)s)")
parser.add_argument("--size", type=common.positive, default=512, help="Poisson grid (%(default)s)")
parser.add_argument("--iterations", type=common.positive, default=30, help="(%(default)s)")
parser.add_argument("--plot", type=common.output_path, metavar="PATH", help="draw the speed-up")
parser.set_defaults(mpi=False, devices=None)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
