"""The options of `Executable.execute` on a `shard_map`, and what its calls keep alive."""

import dataclasses
import gc
import itertools
import weakref

import numpy as np
import pytest
from support import wait_until

import minirt as mrt
from minirt import P

X = np.arange(6.0)


@pytest.fixture
def mesh():
    with mrt.Client(2) as client:
        yield mrt.make_mesh(2, "x", devices=client.devices())


def exchange(x):
    mrt.send(x.sum(), 1)
    return x + mrt.recv(np.empty(()), 2)


def total(x):
    return mrt.psum(x.sum())


def endless(x):
    while x.size:
        mrt.barrier()
    return x.sum()


@pytest.mark.parametrize("interpret", [False, True])
def test_callbacks_answer_a_shard_map(mesh, interpret):
    kernel = mrt.shard_map(
        exchange, mesh=mesh, in_specs=P("x"), out_specs=P("x"), interpret=interpret
    )
    sent = {}
    run = kernel.launch(
        X,
        send_callbacks={1: lambda device, value: sent.update({device.id: float(value)})},
        recv_callbacks={2: lambda device: 10.0 * device.id},
    )
    np.testing.assert_array_equal(run.outputs, X + np.repeat([0, 10], 3))
    assert sent == {0: 3, 1: 12}
    assert run.future.result() is None


@pytest.mark.parametrize("how", ["cancel", "poison"])
def test_another_stream_passes_a_launch_that_is_then_stopped(mesh, how):
    stuck = mrt.shard_map(endless, mesh=mesh, in_specs=P("x"), out_specs=P()).launch(X, launch_id=7)
    kernel = mrt.shard_map(total, mesh=mesh, in_specs=P("x"), out_specs=P())
    assert float(kernel.launch(X, stream_id=1).outputs) == 15
    assert not stuck.future.done()
    if how == "cancel":
        assert stuck.cancel()
    else:
        assert mesh.devices[0].poison_execution(7, mrt.CancelledError("why"))
    with pytest.raises(mrt.CancelledError):
        float(stuck.outputs)
    assert float(kernel(X)) == 15


@pytest.mark.parametrize(
    "transform",
    [lambda: mrt.shard_map(total, out_specs=P()), lambda: mrt.kernel(total)],
    ids=["shard_map", "kernel"],
)
def test_a_kernel_keeps_no_client_alive(transform):
    kernel, client = transform(), mrt.Client(2)
    mesh = mrt.make_mesh(2, "x", devices=client.devices())
    assert float(kernel(mrt.device_put(X, mrt.NamedSharding(mesh, P("x"))))) == 15
    watched = weakref.ref(client)
    del client, mesh
    gc.collect()
    assert watched() is None


def test_a_dropped_kernel_is_unloaded_once_its_launches_are_over():
    with mrt.Client(4) as client:
        for order in itertools.permutations(client.devices(), 3):
            kernel = mrt.shard_map(total, mesh=mrt.Mesh(order, "x"), in_specs=P("x"), out_specs=P())
            result = kernel(X)
            del kernel
            assert float(result) == 15

        def is_unloaded():
            gc.collect()
            client.synchronize()
            return not client.scheduler.programs

        wait_until(is_unloaded)


def test_a_repeated_call_takes_the_fast_path(mesh, monkeypatch):
    kernel = mrt.shard_map(lambda x, a: a * x, mesh=mesh, out_specs=P("x"))
    x = mrt.device_put(X, mrt.NamedSharding(mesh, P("x")))
    kernel(x, 2.0)
    monkeypatch.setattr(kernel, "_call", None)
    np.testing.assert_array_equal(kernel(x, 3.0), 3 * X)


def test_the_fast_path_donates_in_place(mesh, monkeypatch):
    def add_one(x):
        x += 1
        return x

    def address(x):
        return np.asarray(x.addressable_shards[0].data).ctypes.data

    kernel = mrt.shard_map(add_one, mesh=mesh, out_specs=P("x"), donate_argnums=0)
    x = kernel(mrt.device_put(X, mrt.NamedSharding(mesh, P("x"))))
    monkeypatch.setattr(kernel, "_call", None)
    before, y = address(x), kernel(x)
    assert x.is_deleted() and address(y) == before
    np.testing.assert_array_equal(y, X + 2)


def test_jit_adds_its_options_to_a_shard_maps_own(mesh):
    pair = mrt.shard_map(
        lambda x, y, n: x + y[:n].sum(), mesh=mesh, out_specs=P(), donate_argnums=0, interpret=True
    )
    x, y = (mrt.device_put(X, mrt.NamedSharding(mesh, P())) for _ in range(2))
    found = mrt.jit(pair, donate_argnums=1, static_argnames="n")(x, y, 3)
    np.testing.assert_array_equal(found, X + X[:3].sum())
    assert x.is_deleted() and y.is_deleted()


@dataclasses.dataclass
class Settings:
    rate: float


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (np.random.default_rng(0), "Generator.*seed"),
        (len, "function.*partial"),
        ({1, 2}, "set.*partial"),
        (np.array(["a"]), "astype"),
    ],
    ids=["generator", "function", "set", "strings"],
)
def test_what_is_no_array_gets_advice_that_fits(mesh, value, advice):
    with pytest.raises(mrt.ArgumentTypeError, match=advice) as caught:
        mrt.shard_map(total, mesh=mesh, in_specs=P(), out_specs=P())(value)
    assert ("astype" in str(caught.value)) == isinstance(value, np.ndarray)


@pytest.mark.parametrize("value", ["text", b"bytes", Settings(0.1)])
def test_text_and_objects_cannot_be_placed(mesh, value):
    with pytest.raises(mrt.ArgumentTypeError, match=type(value).__name__) as caught:
        mesh.client.buffer_from_host(value, mesh.devices[0])
    assert "astype" not in str(caught.value)


def test_dlpack_without_a_copy_refuses_several_blocks(mesh):
    x = mrt.device_put(X, mrt.NamedSharding(mesh, P("x")))
    for kind in (BufferError, mrt.InvalidArgumentError):
        with pytest.raises(kind, match="copy=False"):
            x.__dlpack__(copy=False)
