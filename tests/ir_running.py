"""Runs functions of the array IR as compiled code, and compares them with the interpreter."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import minirt as mrt
from minirt.compile import ir
from minirt.compile.executables.executable import Executable
from minirt.compile.ir.interpreter import interpret
from minirt.compile.ir.structured_builder import Geometry
from minirt.compile.library.windows import reduce_window
from minirt.compile.lowering.compiler import compile_function


def launch(client, function, arguments, donate=()):
    """Start `function` on the first devices, with a list of host arguments for each."""
    devices = client.devices()[: len(arguments)]
    specs = tuple(mrt.ShapeSpec((None,) * x.ndim, x.dtype) for x in function.parameters)
    donated = [index in donate for index in range(len(specs))]
    assignment = mrt.DeviceAssignment([[device.id] for device in devices])
    executable = Executable(client, compile_function(function, donate), specs, donated, assignment)
    buffers = [
        [client.buffer_from_host(np.asarray(x), device) for x in own]
        for own, device in zip(arguments, devices, strict=True)
    ]
    return executable.execute(buffers)


def run_all(client, function, arguments, donate=()):
    results = launch(client, function, arguments, donate).outputs
    return [[np.array(buffer) for buffer in own] for own in results]


def run(client, function, *arguments, donate=()):
    return run_all(client, function, [arguments], donate)[0]


def interpret_all(function, arguments):
    """Every device's results by the interpreter, each on a thread of its own."""
    count = len(arguments)
    mail = {(i, j): queue.SimpleQueue() for i in range(count) for j in range(count)}

    def device(position):
        def exchange(op, groups, operands):
            (group,) = (group for group in groups if position in group)
            for member in group:
                mail[position, member].put(operands)
            return [mail[member, position].get(timeout=60) for member in group]

        own = arguments[position]
        return interpret(function, own, position=position, device_count=count, exchange=exchange)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(device, range(count)))


def build(body, *arguments, dynamic=False):
    """The function `body(builder, *parameters)`, for arrays like `arguments`."""
    b = ir.Builder()
    arrays = [np.asarray(x) for x in arguments]
    results = body(
        b, *(b.parameter(x.dtype, [None] * x.ndim if dynamic else x.shape) for x in arrays)
    )
    return b.finish([results] if isinstance(results, ir.Value) else results)


def geometry(rank, strides=None, padding=None):
    ones = (1,) * rank
    return Geometry(strides or ones, padding or ((0, 0),) * rank, ones, ones)


def window_sums(b, x, window, strides=None, padding=None):
    g = geometry(x.ndim, strides, padding)
    shape = tuple(
        b.size_div(b.size_add(n, *edges, stride - width), stride)
        for n, width, stride, edges in zip(x.shape, window, g.strides, g.padding, strict=True)
    )
    return reduce_window(b, [x], [b.constant(0, x.dtype)], "add", shape, window, g)[0]


def assert_same(actual, expected, rtol=0.0, context=""):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), context
        if ir.is_bfloat16(got.dtype):
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        if rtol and got.dtype.kind in "fc":
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=rtol, err_msg=context)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=context)


def assert_matches_interpreter(client, function, arguments, *, donate=(), rtol=0.0):
    expected = interpret_all(function, arguments)
    for got, wanted in zip(run_all(client, function, arguments, donate), expected, strict=True):
        assert_same(got, wanted, rtol, ir.to_text(function))
