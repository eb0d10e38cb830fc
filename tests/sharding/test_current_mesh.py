import concurrent.futures

import numpy as np
import pytest

import minirt as mrt
from minirt import P

X = np.arange(12.0)


@pytest.fixture(autouse=True)
def _no_mesh():
    with mrt.set_mesh(None):
        yield


def block_length(x):
    return np.full(1, len(x))


lengths = mrt.shard_map(block_length, in_specs=P("x"), out_specs=P("x"))
lengths_as_cut = mrt.shard_map(block_length, out_specs=P("x"))


def line(size, name="x"):
    return mrt.make_mesh((size,), (name,))


def test_a_call_sets_the_mesh_and_a_block_restores_it():
    mrt.set_mesh(line(2))
    with pytest.raises(KeyError), mrt.set_mesh(line(3)) as inner:
        assert mrt.get_mesh() == inner == line(3)
        raise KeyError
    assert mrt.get_mesh() == line(2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(mrt.get_mesh).result() is None


def test_each_call_runs_on_the_mesh_of_its_time():
    x = mrt.device_put(X, mrt.NamedSharding(line(2), P("x")))
    for size in (2, 2, 3, 2):
        with mrt.set_mesh(line(size)):
            assert lengths(x).tolist() == [12 // size] * size
    assert lengths(x=x).tolist() == [6, 6]


def test_a_given_mesh_wins():
    mrt.set_mesh(line(2))
    on_four = mrt.shard_map(block_length, mesh=line(4), in_specs=P("x"), out_specs=P("x"))
    assert on_four(X).tolist() == [3] * 4


def test_a_bare_spec_is_a_sharding(tmp_path):
    mrt.set_mesh(line(3))
    placed = mrt.device_put({"a": X, "b": X}, {"a": P("x"), "b": P()})
    assert placed["a"].sharding == mrt.NamedSharding(line(3), P("x"))
    assert placed["b"].sharding == mrt.NamedSharding(line(3), P())
    np.save(tmp_path / "x.npy", X)
    assert mrt.load(tmp_path / "x.npy", P("x")).block_sizes(0) == (4, 4, 4)


def test_in_specs_default_to_how_the_arguments_lie():
    elsewhere = mrt.device_put(X, mrt.NamedSharding(line(2, "y"), P("y")))
    mrt.set_mesh(line(3))
    ragged = mrt.device_put(X, P("x"), sizes={0: [5, 0, 7]})
    for _ in range(2):
        assert lengths_as_cut(ragged).tolist() == [5, 0, 7]
        for whole in (X, mrt.device_put(X), mrt.device_put(X, P())):
            assert lengths_as_cut(whole).tolist() == [12] * 3
    with pytest.raises(ValueError, match=r"in_specs left out.*args\[0\] names axis 'y'"):
        lengths_as_cut(elsewhere)


def test_a_missing_mesh_says_what_to_do():
    with pytest.raises(mrt.FailedPreconditionError, match=r"block_length needs a mesh.*set_mesh"):
        lengths(X)
    with pytest.raises(mrt.FailedPreconditionError, match=r"P\('x'\) needs a mesh"):
        mrt.device_put(X, P("x"))
    with pytest.raises(TypeError, match="takes a Mesh"):
        mrt.set_mesh((2,))


def test_jit_of_a_shard_map_is_that_shard_map():
    mrt.set_mesh(line(3))
    assert mrt.jit(lengths) is lengths
    with pytest.raises(TypeError, match="out_shapes=, or else drop the jit"):
        mrt.jit(lambda x: lengths(x))(X)


def test_jit_adds_donation_without_changing_the_original():
    mrt.set_mesh(line(3))
    x, donating = mrt.device_put(X, P("x")), mrt.jit(lengths, donate_argnums=0)
    lengths(x)
    assert not x.is_deleted()
    assert donating(x).tolist() == [4] * 3
    assert x.is_deleted()


def test_an_array_on_one_device_has_a_device_that_equals_it():
    first, second = mrt.devices()[:2]
    x = mrt.device_put(X, second)
    assert x.device == second == x.device != first
    assert mrt.device_put(X, mrt.NamedSharding(line(2), P())).device != first
    with pytest.raises(AttributeError, match=r"no 'id'.*devices\(\)"):
        _ = x.device.id
