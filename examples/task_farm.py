"""A task farm: device 0 hands out the rows of a Mandelbrot set, whose costs differ widely."""

import argparse

import common
import numpy as np

import minirt as mrt
from minirt import P

NO_MORE_ROWS = -1


def escape_times(row, side, limit):
    times = np.empty(side, np.int64)
    for column in range(side):
        c_real, c_imag = 3.0 * column / side - 2.2, 2.6 * row / side - 1.3
        real, imag, steps = 0.0, 0.0, 0
        while steps < limit and real * real + imag * imag <= 4.0:
            real, imag = real * real - imag * imag + c_real, 2.0 * real * imag + c_imag
            steps += 1
        times[column] = steps
    return times


def hand_out(picture):
    """Each worker gets a row at once, and another whenever it returns one."""
    side, workers = len(picture), mrt.axis_size("x") - 1
    for worker in range(1, workers + 1):
        mrt.send_to(worker - 1 if worker <= side else NO_MORE_ROWS, "x", worker)
    for following in range(workers, workers + side):
        worker, row, _ = mrt.probe("x")  # a result's tag is its row
        mrt.recv_from(picture[row], "x", worker, tag=row)
        mrt.send_to(following if following < side else NO_MORE_ROWS, "x", worker)


def work(side, limit):
    job, done = np.empty(1, np.int64), 0
    while True:
        mrt.recv_from(job, "x", 0)
        if job[0] == NO_MORE_ROWS:
            return done
        mrt.send_to(escape_times(job[0], side, limit), "x", 0, tag=job[0])
        done += 1


def farm(side, limit):
    """The picture, all of which lies on device 0, and how many rows each device computed."""
    is_first = mrt.axis_index("x") == 0
    picture, done = np.empty((side if is_first else 0, side), np.int64), 0
    if mrt.axis_size("x") == 1:
        for row in range(side):
            picture[row] = escape_times(row, side, limit)
        done = side
    elif is_first:
        hand_out(picture)
    else:
        done = work(side, limit)
    return picture, np.full(1, done)


def with_numpy(side: int, limit: int) -> np.ndarray:
    c_imag, c_real = np.meshgrid(
        2.6 * np.arange(side) / side - 1.3, 3.0 * np.arange(side) / side - 2.2, indexing="ij"
    )
    real, imag, times = np.zeros_like(c_real), np.zeros_like(c_real), np.zeros(c_real.shape, int)
    for _ in range(limit):
        inside = real * real + imag * imag <= 4.0
        a, b = real[inside], imag[inside]
        real[inside], imag[inside] = a * a - b * b + c_real[inside], 2.0 * a * b + c_imag[inside]
        times += inside
    return times


def main(options: argparse.Namespace) -> None:
    mesh = mrt.make_mesh((mrt.device_count(),), ("x",))
    run = mrt.shard_map(farm, mesh=mesh, in_specs=P(), out_specs=P("x"))
    picture, rows = mrt.process_allgather(run(options.size, options.iterations))
    if mrt.process_index() != 0:
        return
    print(f"{options.size} rows; each device computed {rows.tolist()}")
    common.conclude(np.array_equal(picture, with_numpy(options.size, options.iterations)))
    if options.plot:
        with common.plot(options.plot, title="Steps until escape") as axes:
            axes.imshow(np.log(picture), cmap="magma")


parser = common.parser(__doc__, plot="the set")
parser.add_argument("--size", type=common.positive, default=400, help="pixels a side (%(default)s)")
parser.add_argument("--iterations", type=common.positive, default=500, help="(%(default)s)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
