import collections
import time

import numpy as np
import pytest
from collective_models import assert_same, from_blocks, line, on_line
from numba import njit
from runtime_kernels import add_one, add_one_in_place
from support import resident_bytes

import minirt as mrt
from minirt import P

X = np.arange(21.0).reshape(7, 3)
State = collections.namedtuple("State", "rows scale")


def rows(x, size=3, **options):
    return mrt.device_put(x, mrt.NamedSharding(line(size), P("x")), **options)


def test_nested_arguments_and_prefix_specs():
    def kernel(state, extra, nothing):
        total = mrt.psum(state.rows.sum() * state.scale + extra["items"][1], "x")
        return State(state.rows * extra["items"][0], total), nothing

    found, nothing = on_line(kernel, 3, (State(P("x"), P()), P(), P()), (State(P("x"), P()), P()))(
        State(X, 2), {"items": [np.float32(0.5), 1]}, None
    )
    assert_same(found.rows, X / 2)
    assert (float(found.scale), found.scale.shape, nothing) == (2 * X.sum() + 3, (), None)


def test_repeated_calls_tell_their_arguments_apart():
    launch = on_line(lambda tree: tree, 3, P(), P())
    x = mrt.device_put(X, mrt.NamedSharding(line(3), P()))
    trees = [
        (x, 1),
        (x, 1.5),
        ((x,), 1),
        (x, np.float32(2)),
        (X, 1),
        (X[0], None),
        {"a": x, "b": 2},
        {"b": x, "a": 2},
    ]
    for tree in trees * 2:
        found = mrt.device_get(launch(tree))
        assert type(found) is type(tree) and (type(tree) is not dict or [*found] == [*tree])
        mrt.tree_map(assert_same, tree, found)
    with pytest.raises(ValueError, match="int64"):
        launch((x, 2**63))


def test_results_may_be_views_or_inputs():
    found = on_line(njit(lambda x: (x, x[:, ::-1], x.T.copy().T, x[:, 1])), 3)(X)
    for result, expected in zip(found, (X, X[:, ::-1], X, X[:, 1]), strict=True):
        assert_same(result, expected)


def test_one_compilation_serves_all_shapes_values_and_mesh_sizes():
    def kernel(x, scale):
        return mrt.psum(x.sum() * scale, "x")

    programs = set()
    for size, x, scale in ((2, X, 1.5), (5, X[:2, :1], -1.0), (9, X[:0], 3.0)):
        launch = on_line(kernel, size, (P("x"), P()), P())
        assert float(launch(x, scale)) == x.sum() * scale
        programs |= {entry.program for entry in launch._latest_cache().values()}
    assert len(programs) == 1


def test_any_host_array_gives_the_same_result():
    launch = on_line(add_one, 3)
    for x in (
        np.asfortranarray(X),
        X.astype(">f8"),
        X[::-1][::-1],
        np.ma.array(X),
        np.repeat(X, 2, 1)[:, ::2],
    ):
        assert_same(launch(x), X + 1)


def test_an_array_that_lies_elsewhere_is_resharded():
    assert_same(
        on_line(add_one, 3)(mrt.device_put(X, mrt.NamedSharding(line(2), P(None, "x")))), X + 1
    )


def test_ragged_results_stay_where_they_were_made():
    kept = on_line(lambda x: x[x[:, 0] % 4 != 1][1:], 3)(X)
    assert on_line(add_one, 3)(kept).block_sizes(0) == (2, 0, 1)
    evened = mrt.device_put(kept, kept.sharding)
    assert evened.block_sizes(0) == (1, 1, 1)
    assert_same(evened, X[[1, 2, 6]])


def test_blocks_that_do_not_tile_are_an_error():
    with pytest.raises(ValueError, match="do not tile an array: in dimension 1"):
        np.asarray(on_line(lambda x: x.T, 3)(X))


def test_a_forgotten_psum_fails_what_depends_on_it():
    def total(x):
        return x.sum(axis=0)

    with pytest.raises(ValueError, match="output differs along mesh axis 'x'"):
        np.asarray(on_line(add_one, 3, P(), P())(on_line(total, 3, out_specs=P())(X)))
    assert_same(on_line(total, 3, out_specs=P(), check_vma=False)(X), X[:3].sum(0))


def test_arguments_that_are_cut_differently_are_an_error():
    def lengths(x, y):
        return np.array([len(x) - len(y)])

    arguments = rows(X), rows(X, sizes={0: [1, 1, 5]})
    with pytest.raises(ValueError, match="blocks differ"):
        np.asarray(on_line(lengths, 3)(*arguments))
    assert on_line(lengths, 3, check_vma=False)(*arguments).tolist() == [2, 1, -3]


@pytest.mark.parametrize(
    ("call", "kind", "advice"),
    [
        (lambda: on_line(add_one, 2, P("y")), ValueError, "'y'"),
        (lambda: on_line(add_one, 2, P("x", "x")), ValueError, "'x'"),
        (lambda: on_line(add_one, 2, "x"), TypeError, r"P\("),
        (lambda: on_line(add_one, 2, P(None, None, "x"))(X), ValueError, "Drop entries"),
        (lambda: on_line(add_one, 2, (P(), P()))(X), ValueError, "2 entries"),
        (lambda: on_line(add_one, 2)(1.0), ValueError, r"Use P\(\) for a scalar"),
        (lambda: on_line(add_one, 2)(X, X), TypeError, "cannot take 2"),
        (lambda: line(25), ValueError, "num_devices=25"),
        (lambda: on_line(add_one, 2)(X.astype(np.float16)), TypeError, "astype"),
        (lambda: on_line(add_one, 2)(X.astype(object)), TypeError, "astype"),
        (lambda: on_line(add_one, 2)(X.astype(str)), TypeError, "astype"),
        (lambda: on_line(add_one, 2)(np.ma.masked_less(X, 1)), TypeError, "filled"),
        (lambda: rows(X, sizes={0: [1, 1, 1]}), ValueError, "adds up to 3"),
        (lambda: rows(X, sizes={0: [7]}), ValueError, "one length for each"),
    ],
)
def test_mistakes_are_errors_at_the_call(call, kind, advice):
    with pytest.raises(kind, match=advice) as caught:
        call()
    assert isinstance(caught.value, mrt.Error)


@pytest.mark.parametrize("length", [1, 1000, 3_000_000])
def test_the_host_may_overwrite_an_argument_at_once(length):
    def later(x):
        mrt.infeed(np.empty(()))
        return x + 0

    x = np.ones(length)
    result = on_line(later, 2)(x)
    x[:] = 7
    for device in line(2).devices:
        device.transfer_to_infeed(0.0)
    assert_same(result, np.ones(length))


def test_donation_reuses_the_memory_and_deletes_the_array():
    x = rows(X, 1)
    address = np.asarray(x).ctypes.data
    y = on_line(add_one_in_place, 1, donate_argnums=0)(x)
    assert np.asarray(y).ctypes.data == address
    for use in (np.asarray, on_line(add_one, 1), mrt.Array.block_until_ready):
        with pytest.raises(mrt.DeletedError, match="donated"):
            use(x)


def test_views_and_queued_readers_never_see_a_donation(client):
    def later(x):
        mrt.infeed(np.empty(()))
        return x + 0

    bump, host = on_line(add_one_in_place, 1, donate_argnums=0), X.copy()
    viewed, read = rows(X, 1), rows(X, 1)
    view = np.asarray(viewed)
    on_other_device = mrt.kernel(later, device=client.devices()[1])(read)
    for result in (bump(viewed), bump(read), bump(host)):
        assert_same(result, X + 1)
    client.devices()[1].transfer_to_infeed(0.0)
    for untouched in (view, on_other_device, host):
        assert_same(untouched, X)


def test_donating_an_array_that_is_passed_twice():
    def kernel(x, y):
        x += 1
        return x - y

    x = rows(X)
    with pytest.raises(ValueError, match="donated twice"):
        on_line(kernel, 3, donate_argnums=(0, 1))(x, x)
    assert_same(on_line(kernel, 3, donate_argnums=0)(x, x), np.ones_like(X))


def test_arrays_from_a_callback_and_from_blocks():
    sharding, asked = mrt.NamedSharding(mrt.make_mesh((3, 2), ("x", "y")), P("x")), []
    made = mrt.make_array_from_callback(X.shape, sharding, lambda at: asked.append(at) or X[at])
    assert_same(made, X)
    assert [at[0] for at in asked] == [slice(0, 3), slice(3, 5), slice(5, 7)]
    with pytest.raises(ValueError, match="callback gave"):
        mrt.make_array_from_callback(X.shape, sharding, lambda at: X)

    ragged = from_blocks([X[:1], X[1:1], X[1:]])
    blocks = [shard.data for shard in ragged.addressable_shards][::-1]
    joined = mrt.make_array_from_single_device_arrays(X.shape, ragged.sharding, blocks)
    assert_same(joined, X)
    assert joined.block_sizes(0) == (1, 0, 6)
    with pytest.raises(ValueError, match="do not tile"):
        mrt.make_array_from_single_device_arrays((8, 3), ragged.sharding, blocks)


def test_a_kernel_runs_on_the_chosen_device(client):
    result = mrt.kernel(add_one, device=client.devices()[5])(rows(X))
    assert_same(result, X + 1)
    assert result.devices() == mrt.kernel(add_one)(result).devices() == {client.devices()[5]}


def test_chained_launches_run_in_flat_memory():
    launch, x = on_line(add_one, 2), rows(np.zeros((2, 64)), 2)
    for _ in range(2000):
        x = launch(x)
    before = resident_bytes()
    for _ in range(100_000):
        x = launch(x)
    assert resident_bytes() - before < 5e6
    assert_same(x, np.full((2, 64), 102_000.0))


def test_idle_devices_use_no_cpu():
    on_line(add_one, 24)(X).block_until_ready()
    before = time.process_time()
    time.sleep(0.5)  # the time is what is measured
    assert time.process_time() - before < 0.05
