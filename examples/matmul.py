"""A matrix product on a 2-D mesh, with all three matrices cut into tiles."""

import argparse

import common
import numpy as np

import minirt as mrt
from minirt import P

TILES = P("rows", "columns")


def multiply(a, b):
    """A tile of the product needs a band of rows of `a`, and a band of columns of `b`."""
    rows = mrt.all_gather(a, "columns", axis=1, tiled=True)
    columns = mrt.all_gather(b, "rows", axis=0, tiled=True)
    return rows @ columns


def main(options: argparse.Namespace) -> None:
    mesh, (m, k, n) = common.mesh_2d(("rows", "columns")), options.shape
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(m, k)), rng.normal(size=(k, n))
    product = mrt.shard_map(multiply, mesh=mesh, in_specs=TILES, out_specs=TILES)
    tiles = mrt.device_put((a, b), mrt.NamedSharding(mesh, TILES))
    product(*tiles).block_until_ready()  # compiles
    result, took = common.timed(product, *tiles)
    whole = mrt.process_allgather(result)
    if mrt.process_index() != 0:
        return
    mrt.visualize_sharding(result)
    expected, reference_took = common.timed(np.matmul, a, b)
    print(f"minirt: {took}\nNumPy:  {reference_took}")
    common.conclude(np.allclose(whole, expected, rtol=0, atol=1e-12 * k))


parser = common.parser(__doc__)
parser.add_argument(
    "--shape",
    type=common.positive,
    nargs=3,
    default=(1000, 1201, 800),
    metavar=("M", "K", "N"),
    help="of an M x K matrix times a K x N one %(default)s",
)

if __name__ == "__main__":
    common.run(main, parser.parse_args())
