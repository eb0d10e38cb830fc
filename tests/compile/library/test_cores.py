"""No routine's bits depend on how many threads share it."""

import numpy as np
from ir_running import assert_same, build, geometry, run, window_sums

import minirt as mrt
from minirt.compile.library import lapack
from minirt.compile.library.top_k import top_k


def routines(b, x, tall, images, kernel, stack):
    zero, line = b.constant(0, x.dtype), b.reshape(x, (1, 2**18))
    z = b.elementwise("complex", x, x)
    pooled = window_sums(b, images, (1, 3, 3, 1), (1, 2, 2, 1))
    return [
        b.dot_general(x, x, ([1], [0])),
        b.dot_general(z, z, ([1], [0])),
        b.dot_general(tall, tall, ([0], [0])),
        b.convolution(images, kernel, (8, 31, 31, 32), geometry(2)),
        b.fft(x, "RFFT", x.shape),
        b.fft(line, "RFFT", line.shape[1:]),
        *b.cumulative([x], 1, "add"),
        *b.sort([line], 1),
        *top_k(b, x, 5),
        *lapack.lu(b, stack),
        lapack.solve_triangular(b, "LLNU", b.elementwise("multiply", x, b.constant(0.01, "f4")), x),
        *b.ufunc("numpy.sinh", [x], [x.type]),
        b.select_and_scatter(
            images,
            pooled,
            zero,
            lambda p, q: b.compare("GE", p, q),
            "add",
            (1, 3, 3, 1),
            geometry(4, (1, 2, 2, 1)),
        ),
    ]


def test_one_thread_and_many_give_the_same_bits(monkeypatch):
    shapes = (512, 512), (30_000, 40), (8, 33, 33, 16), (3, 3, 16, 32), (8, 150, 150)
    arguments = [np.random.default_rng(6).standard_normal(shape, "f4") for shape in shapes]
    function, results = build(routines, *arguments), []
    for threads in ("1", "5"):
        monkeypatch.setenv("MINIRT_NUM_THREADS", threads)
        with mrt.Client(1) as client:
            results.append(run(client, function, *arguments))
    assert_same(*results)
