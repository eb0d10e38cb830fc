"""Buffers, donation, callbacks, errors and the profiler, as JAX sees them."""

import concurrent.futures
import gc
import gzip
import json
import queue
import tempfile
import threading
import unittest.mock
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import io_callback, serialize_executable
from jax.experimental.layout import Format, Layout
from jax_worker import DEVICES, on_minirt
from support import wait_until

import minirt as mrt
from minirt.pjrt.executables import ExecutableHandle
from minirt.pjrt.slots import handles


def _rows():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), P("x"))


@on_minirt
def test_the_cpu_devices_are_minirts():
    assert jax.devices("cpu") == jax.devices() == jax.devices("minirt")
    assert [device.id for device in jax.devices()] == list(range(DEVICES))
    kinds = [memory.kind for memory in jax.devices()[1].addressable_memories()]
    assert kinds == ["device", "pinned_host", "unpinned_host"]


@on_minirt
def test_host_arrays_of_any_layout_and_type_come_back():
    grid = np.arange(24).reshape(2, 3, 4) % 7
    for dtype in (bool, jnp.int4, jnp.float8_e4m3fn, jnp.bfloat16, np.uint64, np.complex128):
        x = grid.astype(dtype)
        for view in (x, x.T, x[::-1, :, ::2], x[:0], x[1, 1, 1], np.broadcast_to(x[0], (5, 3, 4))):
            moved = jax.device_put(jax.device_put(view), jax.devices()[3])
            assert moved.dtype == dtype and np.array_equal(np.asarray(moved), view)


@on_minirt
def test_dlpack_shares_memory_both_ways():
    x = jnp.arange(64.0) * 2
    viewed = np.from_dlpack(x)
    again = jax.dlpack.from_dlpack(x)
    assert viewed.ctypes.data == again.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    del x
    assert viewed[5] == again[5] == 10
    unaligned = np.arange(9.0)[1:].reshape(2, 4)
    for source in (unaligned, unaligned.T, unaligned[:0], np.array(2.5)):
        for copy in (None, True):
            assert np.array_equal(jnp.from_dlpack(source, copy=copy), source)
    owner = weakref.ref(unaligned.base)
    del unaligned
    wait_until(lambda: owner() is None)


@on_minirt
def test_dlpack_copies_on_request():
    x = jnp.arange(64.0)
    copy = jnp.from_dlpack(x, copy=True)
    assert copy.unsafe_buffer_pointer() != x.unsafe_buffer_pointer() and np.array_equal(copy, x)


@on_minirt
def test_donation_reuses_memory_but_spares_a_view():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jax.device_put(np.zeros(1000))
    address, y = x.unsafe_buffer_pointer(), step(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    view = np.asarray(y)
    assert np.all(np.asarray(step(y)) == 2) and np.all(view == 1)
    with pytest.raises((ValueError, RuntimeError), match="deleted"):  # as the version has it
        step(x)


@pytest.mark.parametrize("is_pending", [False, True])
@on_minirt
def test_a_copy_has_memory_of_its_own(is_pending):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 10**5, lambda _, v: jnp.abs(-v), x))
    copiers = [
        jnp.copy,
        lambda x: x.reshape(8, 8),
        lambda x: jax.device_put(x, may_alias=False),
        lambda x: jax.device_put(x, jax.devices()[1]),
        lambda x: jnp.from_dlpack(x, copy=True),
        jax.jit(lambda x: (x * 1, x.T)),
    ]
    for copier in copiers:
        x = slow(np.arange(64.0))
        copies = jax.tree.leaves(copier(x if is_pending else x.block_until_ready()))
        assert len({y.unsafe_buffer_pointer() for y in (x, *copies)}) == 1 + len(copies)
        assert all(np.array_equal(y.ravel(), np.arange(64)) for y in copies)


@on_minirt
def test_memory_is_counted_and_given_back():
    device = jax.devices()[2]
    gc.collect()
    before = device.memory_stats()["bytes_in_use"]
    x = (jax.device_put(np.ones(100_000), device) * 2).block_until_ready()
    assert device.memory_stats()["bytes_in_use"] == before + x.nbytes
    assert device.memory_stats()["peak_bytes_in_use"] >= 2 * x.nbytes
    del x
    assert device.memory_stats()["bytes_in_use"] == before


@on_minirt
def test_dropped_executables_are_unloaded():
    def loaded():
        gc.collect()
        return len(handles), len(mrt.default_client().scheduler.programs)

    jax.clear_caches()
    mrt.default_client().synchronize()
    before = loaded()
    for length in range(1, 20):
        assert jax.jit(lambda x: x.sum())(np.ones(length)) == length
    jax.clear_caches()
    mrt.default_client().synchronize()
    wait_until(lambda: all(now <= then for now, then in zip(loaded(), before, strict=True)))


@on_minirt
def test_callbacks_keep_their_order_and_may_use_jax():
    seen = []

    def body(total, x):
        io_callback(lambda v: seen.append(float(v)), None, x, ordered=True)
        half = x.astype(jnp.bfloat16)
        return total + jax.pure_callback(lambda v: jnp.square(v), half, half), None

    total, _ = jax.jit(lambda xs: jax.lax.scan(body, 0.0, xs))(np.arange(6.0))
    assert seen == [0, 1, 2, 3, 4, 5] and total == 55
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(lambda v: io_callback(lambda _: 1 / 0, v, v, ordered=True))(1.0)
    jax.effects_barrier()


def _calling_back_on_each_device(function):
    def block(v):
        return jax.pure_callback(function, v, v)

    mesh = _rows().mesh
    return jax.jit(
        jax.shard_map(block, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    )


@on_minirt
def test_a_callback_can_wait_for_another_threads_work():
    def doubled(v):  # with a callback of its own, and a copy of a pending result
        twice = jax.jit(lambda w: jax.pure_callback(lambda u: u * 2, w, w))(v)
        return np.asarray(jax.device_put(twice + 0, jax.devices()[1]))

    def through_pool(v):
        return pool.submit(doubled, np.asarray(v)).result()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert jax.jit(lambda v: jax.pure_callback(through_pool, v, v))(4.0) == 8
        y = _calling_back_on_each_device(through_pool)(np.arange(4.0))
        assert (y + 1).tolist() == [1, 3, 5, 7]


@on_minirt
def test_a_callback_can_wait_for_later_work_while_its_followers_fill_the_limit():
    def add_later(v):
        later = handed.get()
        wait_until(lambda: mrt.devices()[3].inflight_computations >= 32)
        return v + np.asarray(add(add(later)))[0]

    handed, add = queue.Queue(), jax.jit(lambda v: v + 1)
    x = add(jax.device_put(np.zeros(4), _rows()))
    y = add(_calling_back_on_each_device(add_later)(x))
    for _ in range(DEVICES):
        handed.put(add(x))
    for _ in range(40):
        y = add(y)
    assert y.tolist() == [46] * 4


@on_minirt
def test_more_threads_than_side_streams_take_turns_but_callbacks_cannot():
    def hold(v):
        holding.append(v)
        return go.wait() and v

    def descend(v):
        return np.asarray(nested(np.asarray(v) - 1)) + 1 if np.asarray(v) else v

    holding, go = [], threading.Event()
    held = jax.jit(lambda v: jax.pure_callback(hold, v, v))
    nested = jax.jit(lambda v: jax.pure_callback(descend, v, v))
    go.set()
    for depth in (0, 1, 5):  # jaxlib lets no other thread into a function during its first call
        assert held(np.int64(depth)) == nested(np.int64(depth)) == depth
    go.clear()
    holding.clear()
    with unittest.mock.patch("minirt.pjrt.streams._SIDE_STREAMS", range(-3, -6, -1)):
        with concurrent.futures.ThreadPoolExecutor(5) as pool:
            results = []
            for count in range(1, 6):
                results.append(pool.submit(held, np.int64(count)))
                wait_until(lambda count=count: len(holding) == min(count, 3))
            early = concurrent.futures.wait(results, 0.05).done
            go.set()
            assert not early and [result.result() for result in results] == [1, 2, 3, 4, 5]
        with pytest.raises(ValueError, match="Nest callbacks less deeply"):
            nested(np.int64(5))


@on_minirt
def test_threads_that_take_over_side_streams_at_once_get_one_each():
    def meet(v):
        meeting.wait()
        return v

    def load_together(handle, stream, plan_on=ExecutableHandle.plan_on):
        meeting.wait()  # so both threads have a stream before either has a launch
        return plan_on(handle, stream)

    met, meeting = jax.jit(lambda v: jax.pure_callback(meet, v, v)), threading.Barrier(1)
    assert met(np.int64(0)) == 0
    meeting = threading.Barrier(2, timeout=30)
    with (
        unittest.mock.patch("minirt.pjrt.streams._SIDE_STREAMS", range(-3, -5, -1)),
        unittest.mock.patch.object(ExecutableHandle, "plan_on", load_together),
        concurrent.futures.ThreadPoolExecutor(2) as owners,
    ):
        # Two threads own both streams and stay alive, so that two more must take them over.
        assert list(owners.map(met, np.arange(2))) == [0, 1]
        with concurrent.futures.ThreadPoolExecutor(2) as others:
            assert list(others.map(met, np.arange(2))) == [0, 1]


@on_minirt
def test_python_numbers_arrive_as_jax_types_them():
    x, echo = jax.device_put(np.zeros(4), _rows()), jax.jit(lambda x, number: (x, number))
    for wide in (False, True):
        with jax.enable_x64(wide):
            for number in 2 * (-(2**31), 0.1, -0.0, float("inf"), 1e-3 - 2j):
                found, expected = echo(x, number)[1], np.array(number, jnp.result_type(number))
                assert found.weak_type and np.asarray(found).tobytes() == expected.tobytes()
    assert echo(x, 2**62 + 1)[1] == np.int64(2**62 + 1)
    with jax.transfer_guard("disallow"), pytest.raises(RuntimeError, match="host-to-device"):
        echo(x, 1)


@on_minirt
def test_subnormals_are_kept_though_xlas_compiling_thread_flushes_them():
    tiny = np.float32(1e-40)
    x = jax.device_put(np.full(DEVICES, tiny), _rows())
    assert np.array_equal(jax.jit(lambda v: v * 2 + tiny)(x), [3 * tiny] * DEVICES)


@on_minirt
def test_each_device_calls_back_with_its_block():
    seen = {}

    def report(x):
        jax.debug.callback(
            lambda i, v: seen.update({int(i): v.tolist()}), jax.lax.axis_index("x"), x
        )

    jax.jit(jax.shard_map(report, mesh=_rows().mesh, in_specs=P("x"), out_specs=None))(np.arange(8))
    jax.effects_barrier()
    assert seen == {i: [2 * i, 2 * i + 1] for i in range(DEVICES)}


@on_minirt
def test_a_failure_on_one_device_reaches_all_and_what_follows():
    def picky(x):
        if x[0] == 2:
            raise KeyError("not two")
        return x

    def block(x):
        return jax.lax.psum(jax.pure_callback(picky, x, x), "x")

    run = jax.jit(jax.shard_map(block, mesh=_rows().mesh, in_specs=P("x"), out_specs=P()))
    with pytest.raises(jax.errors.JaxRuntimeError, match="KeyError: 'not two'"):
        np.asarray(run(np.arange(4.0)) + 1)
    assert run(np.arange(4.0) + 10)[0] == 46


@on_minirt
def test_a_result_is_pending_while_more_than_the_limit_is_queued():
    def hold(v):
        return jax.pure_callback(lambda w: go.wait() and w, v, v)

    go = threading.Event()
    x = jax.device_put(np.zeros(4), _rows())
    add = jax.jit(lambda v: v + 1)
    add(x)
    x = jax.jit(
        jax.shard_map(hold, mesh=_rows().mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    )(x)
    moved = jax.device_put(x.addressable_data(1), jax.devices()[3])
    assert not x.is_ready() and not moved.is_ready()
    device = mrt.devices()[3]
    opener = threading.Thread(
        target=lambda: (wait_until(lambda: device.inflight_computations == 32), go.set())
    )
    opener.start()
    for _ in range(100):
        x = add(x)
    opener.join()
    assert x[0] == 100 and moved.tolist() == [0]


@on_minirt
def test_an_unknown_operation_is_named():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"INVALID_ARGUMENT.* for elsewhere"):
        jax.ffi.ffi_call("elsewhere", jax.ShapeDtypeStruct((), np.float32))(1.0)


@on_minirt
def test_only_row_major_layouts_are_accepted():
    x = jax.device_put(np.arange(6.0).reshape(2, 3))
    by_rows, by_columns = (Format(Layout(order), x.sharding) for order in ((0, 1), (1, 0)))
    assert np.array_equal(jax.jit(jnp.negative, out_shardings=by_rows)(x), -np.asarray(x))
    for where in ("in_shardings", "out_shardings"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"\[1, 0\], but .* row-major"):
            jax.jit(jnp.negative, **{where: by_columns}).lower(jax.typeof(x)).compile()


@on_minirt
def test_compiler_options_are_checked_as_xla_checks_them():
    lowered = jax.jit(lambda v: v.sum()).lower(jax.device_put(np.ones(4), _rows()))
    assert lowered.compile({"xla_disable_hlo_passes": "algsimp"})(np.ones(4)) == 4
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'speed'"):
        lowered.compile({"speed": "high"})
    with pytest.raises(jax.errors.JaxRuntimeError, match="'maybe' is not a valid bool"):
        lowered.compile({"xla_cpu_enable_fast_math": "maybe"})


@on_minirt
def test_an_executable_survives_serialization():
    x = jax.device_put(np.arange(8.0), _rows())
    compiled = jax.jit(lambda v: v - v.mean()).lower(x).compile()
    assert compiled.memory_analysis().argument_size_in_bytes == 16
    assert "all-reduce(" in compiled.as_text()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    assert np.array_equal(loaded(x), np.arange(8.0) - 3.5)


@on_minirt
def test_both_profilers_see_launches_and_collectives():
    def centre(v):
        return v - v.mean()

    x, run = jax.device_put(np.arange(8.0), _rows()), jax.jit(centre)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(x).block_until_ready()
        with mrt.profile(Path(folder, "own.json")):
            run(x).block_until_ready()
        [theirs] = Path(folder).rglob("*.trace.json.gz")
        for text in (gzip.decompress(theirs.read_bytes()), Path(folder, "own.json").read_text()):
            names = [event.get("name") for event in json.loads(text)["traceEvents"]]
            assert names.count("jit_centre") == names.count("all_reduce") == DEVICES
