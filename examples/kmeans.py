"""Data-parallel k-means, with all its iterations in one launch, beside scikit-learn's."""

import argparse
from pathlib import Path

import common
import numpy as np
from numba import njit
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import minirt as mrt
from minirt import P

CHUNK = 256  # points whose products with the centres stay in the cache


@njit
def assign(points, centres, labels, sums, counts):
    """Give each point to its nearest centre, and add it there. Returns how many labels changed."""
    clusters, features = centres.shape
    # |x - c|² is offset[c] + x . weights[:, c], plus a term that is the same for every c.
    # Measuring from one of the centres keeps this accurate for data far from the origin.
    weights, offsets = np.empty((features, clusters)), np.zeros(clusters)
    for c in range(clusters):
        for f in range(features):
            weights[f, c] = 2 * (centres[0, f] - centres[c, f])
            offsets[c] += (centres[c, f] - centres[0, f]) * (centres[c, f] + centres[0, f])
    changed = 0
    for start in range(0, len(points), CHUNK):
        chunk = points[start : start + CHUNK]
        products = chunk @ weights
        for i in range(len(chunk)):
            nearest, least = 0, np.inf
            for c in range(clusters):
                if offsets[c] + products[i, c] < least:
                    nearest, least = c, offsets[c] + products[i, c]
            changed += labels[start + i] != nearest
            labels[start + i] = nearest
            counts[nearest] += 1
            for f in range(features):
                sums[nearest, f] += chunk[i, f]
    return changed


@njit
def squared_distances(points, centres, labels):
    distances = np.zeros(len(points))
    for i in range(len(points)):
        for f in range(points.shape[1]):
            distances[i] += (points[i, f] - centres[labels[i], f]) ** 2
    return distances


@njit
def refill_empty(points, centres, labels, sums, counts):
    """Move the point that is farthest from its centre into each empty cluster."""
    distances = squared_distances(points, centres, labels)
    rank = mrt.axis_index("points")
    for empty in range(len(counts)):
        if counts[empty] > 0:
            continue
        far, farthest = 0, 0.0
        for i in range(len(points)):
            if distances[i] > farthest:
                far, farthest = i, distances[i]
        overall, owner = mrt.all_reduce((farthest, rank), "points", "maxloc")
        if overall == 0:
            return  # there are fewer distinct points than clusters
        point, donor = np.zeros(points.shape[1]), 0
        if rank == owner:
            point, donor, distances[far] = points[far].copy(), labels[far], 0
        point, donor = mrt.pbroadcast((point, donor), "points", owner)
        for f in range(len(point)):
            sums[empty, f] = point[f]
            sums[donor, f] -= point[f]
        counts[empty] = 1
        counts[donor] -= 1


def lloyd(points, start, max_iterations):
    """Runs on each device, with its share of the points. All hold the same centres throughout."""
    centres, labels, iterations = start.copy(), np.full(len(points), -1), 0
    while True:
        sums, counts = np.zeros(centres.shape), np.zeros(len(centres))
        changed = assign(points, centres, labels, sums, counts)
        sums, counts, changed = mrt.psum((sums, counts, changed), "points")
        if changed == 0 or iterations == max_iterations:
            break
        iterations += 1
        if not counts.all():
            refill_empty(points, centres, labels, sums, counts)
        for c in range(len(centres)):
            if counts[c] > 0:
                for f in range(centres.shape[1]):
                    centres[c, f] = sums[c, f] / counts[c]
    inertia = mrt.psum(squared_distances(points, centres, labels).sum(), "points")
    return labels, centres, inertia, iterations


def sharded_lloyd(mesh: mrt.Mesh):
    return mrt.shard_map(
        lloyd,
        mesh=mesh,
        in_specs=(P("points"), P(), P()),
        out_specs=(P("points"), P(), P(), P()),
    )


def read_points(path: Path | None) -> np.ndarray:
    """One point for each index of the first axis, in float64."""
    array = common.read_npy(path) if path else load_digits().data
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{path} has shape {array.shape}. It needs a row for each point.")
    points = np.ascontiguousarray(array, np.float64).reshape(len(array), -1)
    if len(bad := np.flatnonzero(~np.isfinite(points).all(axis=1))):
        raise ValueError(f"Row {bad[0]} of {path} holds NaN or infinity. Drop or fill such rows.")
    return points


def starting_centres(points: np.ndarray, clusters: int) -> np.ndarray:
    """k-means++, nudged: whole numbers often lie exactly midway between two of the points."""
    if len(points) < clusters:
        raise ValueError(f"{len(points)} points cannot fill {clusters} clusters. Lower --clusters.")
    _, chosen = kmeans_plusplus(points - points.mean(axis=0), clusters, random_state=0)
    nudges = np.random.default_rng(0).normal(size=(clusters, points.shape[1]))
    return points[chosen] + 1e-6 * points.std(axis=0) * nudges


def main(options: argparse.Namespace) -> None:
    points = read_points(options.path)
    start = starting_centres(points, options.clusters)
    mesh = mrt.make_mesh((mrt.device_count(),), ("points",))
    common.say(
        f"{len(points):,} points of {points.shape[1]} features, {options.clusters} clusters, "
        f"{mesh.size} device(s)"
    )

    fit, sharded = sharded_lloyd(mesh), mrt.device_put(points, mrt.NamedSharding(mesh, P("points")))
    _, compiling = common.timed(fit, sharded, start, 0)
    (labels, _, inertia, iterations), took = common.timed(fit, sharded, start, options.iterations)
    labels = mrt.process_allgather(labels)
    if mrt.process_index() != 0:
        return

    reference = KMeans(options.clusters, init=start, tol=0, algorithm="lloyd", max_iter=1)
    reference.fit(points)  # its first call is slow too
    _, reference_took = common.timed(reference.set_params(max_iter=options.iterations).fit, points)
    print(f"minirt:       inertia {float(inertia):.10g} in {took} (first call: {compiling})")
    print(f"scikit-learn: inertia {reference.inertia_:.10g} in {reference_took}")
    if np.isclose(float(inertia), reference.inertia_, rtol=1e-8, atol=1e-12 * points.var(0).sum()):
        print(f"They agree, after {int(iterations)} iterations.")
    else:
        print("They differ. A point exactly between two centres can lead to another optimum.")

    if options.plot:
        shown = slice(None, None, max(1, len(points) // 5000))
        # Two columns of zeros give even a single feature a plane.
        plane = PCA(2).fit_transform(np.pad(points[shown], ((0, 0), (0, 2))))
        with common.plot(options.plot, title="Clusters, on the two principal axes") as axes:
            axes.scatter(*plane.T, c=labels[shown] % 10, s=6, cmap="tab10", vmin=0, vmax=9)


parser = common.parser(__doc__, plot="the clusters")
parser.add_argument("path", nargs="?", type=Path, help="a .npy file of points (the digits)")
parser.add_argument("--clusters", "-k", type=common.positive, default=10, help="(%(default)s)")
parser.add_argument("--iterations", type=common.positive, default=300, help="at most (%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
