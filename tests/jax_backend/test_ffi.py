"""`jax.ffi`: a handler sees on minirt what it sees on XLA."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from ffi_handlers import handler, register, register_type
from jax.experimental.buffer_callback import buffer_callback
from jax_worker import on_minirt
from support import wait_until

import minirt.jax

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def _on_both(f, *arguments):
    devices = jax.devices()[0], minirt.jax.xla_devices()[0]
    return [jax.device_get(jax.jit(f)(*jax.device_put(arguments, device))) for device in devices]


@on_minirt
def test_attributes_of_every_kind():
    seen = []

    @register
    def note(frame):
        seen.append(repr(frame.attributes))
        frame.results[0][...] = 0

    attributes = {
        "text": 'a "quoted" {0} $é',
        "raw": b"\0\xff",
        "flag": True,
        "small": np.int8(-3),
        "large": np.uint64(2**62),
        "Plain": 7,
        "half": np.float32(0.1),
        "double": 0.1,
        "numbers": np.arange(3, dtype=np.int32),
        "same": np.full(4, 2.5),
        "edges": np.array([-0.0, np.inf, np.nan, 1e-300]),
        "long": np.arange(250, dtype=np.uint8),
        "empty": "",
        "nested": {"low": np.uint16(1), "high": np.float32(2)},
    }
    _on_both(lambda x: jax.ffi.ffi_call(note, x)(x, **attributes), X)
    ours, theirs = seen
    assert ours == theirs and "'small': np.int8(-3)" in ours
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    mapped = jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    jax.jit(mapped(lambda x: jax.ffi.ffi_call(note, x)(x, **attributes)))(X).block_until_ready()
    assert seen == [theirs] * 4  # they have passed through the partitioner
    with pytest.raises(jax.errors.JaxRuntimeError, match="attribute: pair"):
        jax.ffi.ffi_call(note, X)(X, pair=(1, 2))


@on_minirt
def test_several_results_with_layouts_and_aliases():
    @register
    def spread(frame):
        (x, total, step), (flat, updated, count) = frame.operands, frame.results
        assert x.shape == (2, 3, 4) and total.ctypes.data == updated.ctypes.data
        assert x.ctypes.data % 16 == total.ctypes.data % 16 == 0
        flat.reshape(-1)[:] = x.reshape(-1)
        updated[0] += step
        count[...] = x.size

    def f(x, total):
        shapes = jax.ShapeDtypeStruct((4, 6), x.dtype), total, jax.ShapeDtypeStruct((), np.int32)
        call = jax.ffi.ffi_call(
            spread,
            shapes,
            input_layouts=[(2, 0, 1), None, None],
            output_layouts=[(1, 0), None, None],
            input_output_aliases={1: 1},
        )
        return call(x, total, x[1, 1, 1]), total

    ours, theirs = _on_both(f, X, np.ones(5, np.float32))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    (flat, updated, count), total = ours
    assert np.array_equal(flat.T.ravel(), X.transpose(2, 0, 1).ravel()) and count == 24
    assert updated.tolist() == [18, 1, 1, 1, 1] and total.tolist() == [1] * 5


@on_minirt
def test_an_aliased_array_stays_where_it_is_in_a_loop():
    addresses = set()

    @register
    def count_up(frame):
        addresses.add(frame.results[0].ctypes.data)
        frame.results[0][0] += 1

    def step(_, x):
        return jax.ffi.ffi_call(count_up, x, input_output_aliases={0: 0})(x)

    x = jnp.zeros(1000)
    start = x.unsafe_buffer_pointer()
    y = jax.jit(lambda x: jax.lax.fori_loop(0, 5, step, x), donate_argnums=0)(x)
    assert y[0] == y.sum() == 5 and addresses == {start}


@on_minirt
def test_an_aliased_operand_is_copied_if_others_read_it():
    @register
    def add_reversed(frame):
        result, other = frame.results[0].reshape(-1), frame.operands[1].reshape(-1)
        for index in range(result.size):
            result[index] += other[-1 - index]

    def call(x, y):
        return jax.ffi.ffi_call(add_reversed, x, input_output_aliases={0: 0})(x, y)

    def f(x):
        y, flat = x * 2, (x + 1).ravel()
        looped = jax.lax.fori_loop(0, 3, lambda _, carry: call(jnp.asarray(X), carry), x)
        return call(y, y), call(flat[1:6], flat[2:7]), looped

    jax.tree.map(np.testing.assert_array_equal, *_on_both(f, X))


@on_minirt
def test_a_librarys_own_lapack_handler_gets_the_whole_stack():
    shapes = []

    @register
    def lapack_wrapper(frame):
        shapes.append(frame.operands[0].shape)
        frame.results[0][...] = 0

    call = jax.ffi.ffi_call(lapack_wrapper, X[0], vmap_method="expand_dims")
    _on_both(jax.vmap(jax.vmap(call)), np.stack([X] * 5))
    assert shapes == [(5, 2, 3, 4)] * 2


@on_minirt
def test_the_error_of_one_of_several_equal_calls():
    @register
    def count_down(frame):
        frame.results[0][...] = frame.operands[0] - 1
        return None if frame.operands[0].all() else frame.error(9, "it is zero already")

    call = jax.ffi.ffi_call(count_down, X)
    f = jax.jit(lambda x: call(call(call(call(x)))))
    assert np.array_equal(f(X + 4), X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="FAILED_PRECONDITION: it is zero"):
        np.asarray(f(X + 2))


@on_minirt
def test_a_slice_is_aligned():
    @register
    def misalignment(frame):
        frame.results[0][...] = frame.operands[0] + frame.operands[0].ctypes.data % 16

    found = jax.jit(lambda x: jax.ffi.ffi_call(misalignment, x[1:])(x[1:]))(X.ravel())
    assert np.array_equal(found, X.ravel()[1:])


@pytest.mark.parametrize("is_later", [False, True])
@on_minirt
def test_results_and_errors_at_once_or_later(is_later):
    def root(frame):
        (x,), (result,) = frame.operands, frame.results

        def work():
            if x < 0:
                return frame.error(11, f"{{0}} has no root: {x}")
            result[...] = np.sqrt(x)

        return frame.finish_later(work) if is_later else work()

    root.__name__ += str(is_later)
    f = jax.jit(jax.ffi.ffi_call(register(root), np.float32(0)))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"OUT_OF_RANGE: \{0\} has no root: -4"):
        f(np.float32(-4)).block_until_ready()
    assert f(np.float32(9)) == 3


@on_minirt
def test_effects_run_on_each_device_of_a_shard_map():
    calls = []

    @register
    def visit(frame):
        _, (_, ordinal) = frame.ask("device", "Pi", frame.context, -1)
        _, (*_, scratch) = frame.ask("allocate", "PNNP", frame.context, 100, 256, 0)
        frame.ask("free", "PNP", frame.context, 100, scratch)
        calls.append((ordinal, frame.operands[0].item(), scratch % 256))

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices(), "x"), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    def run(block):
        jax.ffi.ffi_call(visit, (), has_side_effect=True)(block)
        return block

    run(np.arange(4.0) * 2).block_until_ready()
    assert sorted(calls) == [(n, 2 * n, 0) for n in range(4)]


@on_minirt
def test_state_is_made_once_and_ends_with_its_program():
    made, deleted = [], []
    type_id = register_type("counter", deleted.append)

    def instantiate(frame):
        made.append(int(frame.attributes["start"]))
        return frame.ask("set state", "PiPP", frame.context, 0, type_id, made[-1])[0]

    def execute(frame):
        error, (*_, state) = frame.ask("get state", "PiPP", frame.context, 0, type_id, 0)
        frame.results[0][...] = state
        return error

    stages = {"instantiate": handler(instantiate), "execute": handler(execute)}
    jax.ffi.register_ffi_target("stateful", stages)
    call = jax.ffi.ffi_call("stateful", np.int32(0))
    f = jax.jit(lambda: call(start=40) + call(start=2))
    assert [f(), f()] == [42, 42] and sorted(made) == [2, 40] and not deleted
    jax.clear_caches()
    wait_until(lambda: (jnp.zeros(1).block_until_ready(), gc.collect(), len(deleted))[-1] == 2)
    assert sorted(deleted) == [2, 40]


@on_minirt
def test_jaxlibs_own_handlers():
    stack = np.random.default_rng(0).normal(size=(30, 20, 5, 5))
    q, r = jnp.linalg.qr(stack)
    np.testing.assert_allclose(q @ r, stack, atol=1e-12)
    singular = jnp.linalg.svd(stack, compute_uv=False)
    np.testing.assert_allclose(singular, np.linalg.svd(stack, compute_uv=False), atol=1e-12)
    x = np.linspace(0.1, 50, 100_001)
    np.testing.assert_allclose(jax.lax.lgamma(x), scipy.special.gammaln(x), atol=1e-12)


@on_minirt
def test_a_lapack_handler_on_rows_factors_the_transpose():
    a = np.random.default_rng(0).normal(size=(4, 4))
    results = a, np.zeros(4, np.int32), np.int32(0)
    factors, _, _ = jax.ffi.ffi_call("lapack_dgetrf_ffi", results)(a)
    np.testing.assert_allclose(factors.T, scipy.linalg.lu_factor(a.T)[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"INVALID_ARGUMENT.*Wrong number"):
        jax.ffi.ffi_call("lapack_dgetrf_ffi", a)(a).block_until_ready()


@on_minirt
def test_a_buffer_callback_writes_in_place():
    def double(context, out, x):
        np.asarray(out)[0] *= 2

    found = buffer_callback(double, X, input_output_aliases={0: 0})(jnp.asarray(X))
    assert np.array_equal(found, [2 * X[0], X[1]])


@on_minirt
def test_empty_matrices_have_empty_factors():
    def factors(x):
        return jnp.linalg.eig(x), jnp.linalg.eigh(x), jnp.linalg.svd(x), jnp.linalg.qr(x)

    for shape in (0, 0), (3, 0, 0), (0, 3, 3):
        x = np.zeros(shape, np.complex64)
        expected = np.linalg.eig(x), np.linalg.eigh(x), np.linalg.svd(x), np.linalg.qr(x)
        found = jax.device_get(jax.jit(factors)(x))
        assert [y.shape for y in jax.tree.leaves(found)] == [y.shape for e in expected for y in e]
    assert np.array_equal(jnp.linalg.qr(np.zeros((2, 0)), mode="complete")[0], np.eye(2))
