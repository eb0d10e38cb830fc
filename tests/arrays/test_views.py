"""Views, scalars, errors, and memory that other libraries are shown."""

import concurrent.futures
import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

DATA = np.arange(24.0).reshape(6, 4)
LARGE = np.arange(120_000.0).reshape(400, 300)


@pytest.fixture(params=[None, P(), P("x")], ids=["one device", "replicated", "sharded"])
def put(request):
    spec, mesh = request.param, mrt.make_mesh((3,), ("x",))
    device = None if spec is None else mrt.NamedSharding(mesh, spec)
    return lambda x: mnp.asarray(x, device=device)


@pytest.mark.parametrize(
    "code",
    [
        "x[1][2] = -1",
        "np.einsum('ii->i', x[:4])[1:] = -1",
        "for row in x: row -= 1",
        "np.add(x[1:], 1, out=x[1:])",
        "first = x[0]; x += 1; x[2] = first",
        "x.T.flat[[1, 7]] = -1, -2",
        "x[::2].sort(0); x[1, ::-1].sort()",
        "x.view(np.int64)[0] += 1",
        "x.view(np.uint8)[1, 7] ^= 128",
        "x.view(complex).imag[1:] *= 2",
        "x.shape = -1; x[5] = 0; x.shape = 6, 4",
        "np.putmask(x[1:], x[1:] > 9, -x[1:])",
        "np.fill_diagonal(x[2:], 0)",
        "np.add.at(x[:, 1], [0, 0, 5], 1)",
        "np.lib.stride_tricks.as_strided(x, (3, 2), (40, 16))[...] = 0",
        "x.ravel()[1:-3].reshape(4, 5)[:, 1:] = 0",
    ],
)
def test_writes_reach_the_base(code, put):
    expected, x = DATA.copy(), put(DATA)
    sharding = x.sharding
    exec(code, {"np": np, "x": expected})
    with warnings.catch_warnings(action="ignore"):
        exec(code, {"np": np, "x": x})
    assert_array_equal(x, expected)
    assert x.sharding == sharding


def test_base_flags_and_strides(put):
    x = put(DATA)
    part = x[1:].T[::2]
    assert part.base is x and x.base is None and part.copy().base is None
    assert (part.strides, part.flags.owndata) == (DATA[1:].T[::2].strides, False)
    assert np.may_share_memory(part, x.T[1]) and not np.shares_memory(part, x.T[1])
    x.flags.writeable = False
    for target in x, x[0], mnp.broadcast_to(part, (2, *part.shape)):
        with pytest.raises(ValueError, match="read-only"):
            target += 1
    x.delete()
    assert_array_equal(part, DATA[1:].T[::2])


def test_a_view_at_a_traced_index_writes_through(put):
    def step(i, x):
        row = x[i]
        row[1:] += x[i - 1][:-1]
        return x

    expected = DATA.copy()
    for i in range(1, 6):
        step(i, expected)
    assert_array_equal(mrt.jit(lambda x: mrt.fori_loop(1, 6, step, x))(put(DATA)), expected)


def test_jit_writes_through_a_view_but_not_to_what_it_captures(put):
    x = put(DATA)
    mrt.jit(lambda part: part.T[0].fill(-1))(x[3:])
    assert x[:, 0].tolist() == [0, 4, 8, -1, -1, -1]
    with pytest.raises(RuntimeError, match="captured"):
        mrt.jit(lambda value: x[0].fill(value))(1.0)
    with pytest.raises(ValueError, match="twice"):
        mrt.jit(lambda a, b: a.fill(b[0, 0]))(x[1:], x[:2])


@pytest.mark.parametrize("data", [DATA, LARGE], ids=["small", "large"])
def test_scalars_never_change(data, put):
    x, history = put(data), []
    total = x.sum()
    for i in range(3):
        history.append(total)
        total += x[0, i]
    first = x[0, 1]
    x[...] = 0
    assert history == [data.sum(), data.sum(), data.sum() + 1]
    assert {first: "found"}[1.0] == "found" and type(first) is mrt.Array
    assert pickle.loads(pickle.dumps(first)) == np.float64(1)
    with pytest.raises(TypeError):
        first[...] = 2
    with pytest.raises(TypeError, match="unhashable"):
        hash(x)
    for made in mnp.array(first), mnp.ones_like(first), put(1.0):
        same = made
        made += 1
        assert float(same) == 2


@pytest.mark.parametrize("data", [DATA, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("show", [np.asarray, np.from_dlpack])
def test_shown_memory_is_shared_with_the_array_and_with_nothing_else(data, show, put):
    x = put(data) + 0
    copies = [x.copy(), copy.deepcopy(x), mnp.array(x), mrt.device_put(x), mrt.jit(lambda x: x)(x)]
    copies += [x * 1, x.astype(float), mrt.device_get(x)]
    seen, expected = show(x), data.copy()
    later = x + 0
    seen[0] = expected[0] = -1
    assert_array_equal(x + 0, expected)
    x[1:] *= 2
    expected[1:] *= 2
    assert_array_equal(seen, expected)
    seen[-1] = expected[-1] = 5
    del seen
    assert_array_equal(mrt.jit(lambda x: -x)(x), -expected)
    for each in (*copies, later):
        assert_array_equal(each, data)


def test_one_block_crosses_without_a_copy_and_is_written_in_place():
    x = mrt.device_put(LARGE)
    address = mrt.device_get(x).ctypes.data
    x[3, 4] = 1
    x += 1
    assert np.asarray(x).ctypes.data == address == np.asarray(x[:, ::2]).ctypes.data


def test_borrowed_memory_is_never_written():
    theirs = LARGE.copy()
    x = mrt.from_dlpack(theirs)
    assert not np.asarray(x).flags.writeable
    x[0, 0] = x[1:] = -1
    assert_array_equal(theirs, LARGE)


@pytest.mark.parametrize("width", [50, 50_000])
def test_threads_lose_nothing(width, put):
    x = put(np.zeros((24, width)))

    def work(row):
        for _ in range(5):
            x[row] += 1
            x[row, 0] += 1

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))
    assert x[:, :2].tolist() == [[10, 5]] * 24


@pytest.mark.parametrize("data", [DATA, LARGE], ids=["small", "large"])
def test_the_call_raises(data, put):
    x = put(data)
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.cholesky(-x[:3, :3])
    with pytest.raises(IndexError):
        x[put(np.array([0, 999, 1]))]
    with pytest.raises(ValueError, match="broadcast"):
        x + x[:, :3]
    with pytest.raises(OverflowError):
        x.astype(np.int8) + 300
    with pytest.raises(ValueError, match="negative"):
        x.astype(int) ** (x.astype(int) - 1)
    with np.errstate(divide="raise", over="raise"):
        assert (x + 1).sharding == x.sharding
        for fails in (lambda: 1 / x), (lambda: np.log(x)):
            with pytest.raises(FloatingPointError):
                fails()
        for total in np.prod, np.cumsum, np.cumprod, np.add.accumulate, np.average, np.nanprod:
            with pytest.raises(FloatingPointError):
                total(x + 1e308)
    assert_array_equal(x, data)


def test_a_fallback_on_one_block_does_not_warn():
    with warnings.catch_warnings(action="error"), mrt.transfer_guard("disallow"):
        assert_array_equal(mnp.unwrap(mnp.asarray(DATA)), np.unwrap(DATA))


def test_auto_shard():
    mesh = mrt.make_mesh((2, 2), ("a", "b"))
    with mrt.auto_shard(mesh):
        line = mnp.arange(400.0)
        made = [mnp.ones((400, 300)), mnp.asarray(LARGE), line[:, None] * line]
        wide = mnp.zeros((3, 50_000))
        assert line.sharding == mrt.NamedSharding(mesh, P())
        assert mnp.ones((400, 300), device=mrt.devices()[1]).devices() == {mrt.devices()[1]}
    assert [x.block_sizes(0) for x in made] == [(100,) * 4] * 3
    assert wide.block_sizes(1) == (12_500,) * 4
    assert_array_equal(
        made[0] + made[1] + made[2][:, :300], 1 + LARGE + np.outer(line, line)[:, :300]
    )
    assert mnp.ones((400, 300)).block_sizes(0) == (400,)


@pytest.mark.parametrize("wrap", [lambda f: f, mrt.jit], ids=["eager", "traced"])
def test_a_copy_in_any_order_follows_the_strides(put, wrap):
    def reshaped(x):
        turned = x.T.reshape(-1, order="A", copy=True), np.reshape(x.T, (2, 12), "A", copy=True)
        return *turned, x.reshape(-1, order="A", copy=True)

    for ours, numpys in zip(wrap(reshaped)(put(DATA)), reshaped(DATA), strict=True):
        assert_array_equal(np.asarray(ours), numpys)
