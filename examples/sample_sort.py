"""Sample sort: agree on splitters, send each number to the device of its range, and sort there."""

import argparse
from pathlib import Path

import common
import numpy as np

import minirt as mrt
from minirt import P

SAMPLES = 64  # from each device. More of them give more even blocks


def sample_sort(block):
    size = mrt.axis_size("x")
    ordered = np.sort(block)
    samples = np.sort(mrt.all_gather(ordered[:: max(1, len(block) // SAMPLES)], "x", tiled=True))
    counts, sent = np.empty(size, np.int64), 0
    for target in range(size):
        stop = len(ordered)
        if target < size - 1 and len(samples):
            stop = np.searchsorted(ordered, samples[(target + 1) * len(samples) // size])
        counts[target], sent = stop - sent, stop
    received, _ = mrt.ragged_all_to_all(ordered, counts, "x")
    received.sort()
    return received


def main(options: argparse.Namespace) -> None:
    if options.path:
        numbers = common.read_npy(options.path).reshape(-1)
    else:
        numbers = np.random.default_rng(0).lognormal(size=options.size)
    if numbers.dtype.kind == "b" or (numbers.dtype.kind, numbers.itemsize) == ("f", 2):
        numbers = numbers.astype(np.float32)
    mesh = mrt.make_mesh((mrt.device_count(),), ("x",))
    sort = mrt.shard_map(sample_sort, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    sort(numbers[:0]).block_until_ready()  # compiles
    result, took = common.timed(sort, numbers)
    sizes, result = result.block_sizes(0), mrt.process_allgather(result)
    if mrt.process_index() != 0:
        return
    print(f"{len(numbers):,} numbers sorted in {took}, into blocks of {list(sizes)}")
    common.conclude(np.array_equal(result, np.sort(numbers), equal_nan=True))
    if options.plot:
        with common.plot(options.plot, xlabel="device", ylabel="numbers received") as axes:
            axes.bar(range(len(sizes)), sizes)


parser = common.parser(__doc__, plot="each device's share")
parser.add_argument("path", nargs="?", type=Path, help="a .npy file (random numbers)")
parser.add_argument("--size", type=common.positive, default=1_000_000, help="(%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
