import errno
import io
import os
import pickle
import stat

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import run_script

import minirt as mrt
from minirt import P
from minirt.arrays import host_exchange
from minirt.core.drafts import Draft
from minirt.core.error_pickling import pack_error
from minirt.io import npy

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
SPECS = [
    P(),
    P("a"),
    P(None, "b"),
    P("b", "a"),
    P(("b", "a")),
    P("a", None, "b"),
    P(None, "a", "b"),
]


@pytest.fixture
def on():
    mesh = mrt.make_mesh((2, 3), ("a", "b"))
    return lambda *entries: mrt.NamedSharding(mesh, P(*entries))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"


def values(shape, dtype="f8"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def numpy_bytes(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


@pytest.mark.parametrize("slab_bytes", [1, 400, 2**20])
@pytest.mark.parametrize("shape", [(7, 5, 4), (1, 2, 1), (0, 3, 2), (3, 0, 2)])
def test_the_file_is_the_one_that_numpy_writes(on, path, monkeypatch, shape, slab_bytes):
    monkeypatch.setattr(npy, "_SLAB_BYTES", slab_bytes)
    x = values(shape)
    for spec in SPECS:
        mrt.save(path, mrt.device_put(x, on(*spec)))
        assert path.read_bytes() == numpy_bytes(x)
    assert os.listdir(path.parent) == ["x.npy"]


def test_ragged_blocks_scalars_and_host_arrays_are_saved(on, path):
    x = values((7, 5))
    ragged = mrt.device_put(x, on("a", "b"), sizes={0: [0, 7], 1: [4, 0, 1]})
    for given, expected in [(ragged, x), (mrt.device_put(2.5, on()), 2.5), (x.T, x.T.copy())]:
        mrt.save(str(path), given)
        assert path.read_bytes() == numpy_bytes(expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_numpy_writes_loads_and_is_saved_again(on, path, dtype):
    x = values((5, 7), dtype)
    for written in (x, np.asfortranarray(x), x.astype(x.dtype.newbyteorder(">"), order="F")):
        np.save(path, written)
        loaded = mrt.load(path, on("b", "a"))
        assert loaded.sharding == on("b", "a")
        np.testing.assert_array_equal(np.asarray(loaded), x, strict=True)
    mrt.save(path, loaded)
    assert path.read_bytes() == numpy_bytes(x)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3,)])
def test_every_version_and_degenerate_shape_loads(on, path, version, shape):
    with open(path, "wb") as file:
        np.lib.format.write_array(file, np.asarray(values(shape)), version)
    np.testing.assert_array_equal(np.asarray(mrt.load(path, on())), values(shape), strict=True)


def test_load_takes_a_cut_and_keeps_no_tie_to_the_file(on, path):
    np.save(path, np.arange(9))
    loaded = mrt.load(path, on("b"), sizes={0: [1, 0, 8]})
    path.write_bytes(b"")
    assert loaded.block_sizes(0) == (1, 0, 8)
    assert loaded.tolist() == list(range(9))


def test_a_save_that_fails_midway_leaves_the_old_file(on, path, monkeypatch):
    np.save(path, np.arange(3))
    write_piece = npy._write_piece

    def fill_the_disk(*arguments):
        write_piece(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(npy, "_write_piece", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*x\.npy"):
        mrt.save(path, mrt.device_put(values(9), on("b")))
    assert path.read_bytes() == numpy_bytes(np.arange(3))
    assert os.listdir(path.parent) == ["x.npy"]


@pytest.mark.parametrize("failing_step", [0, 1, 2, 3])
def test_a_failure_in_another_process_leaves_the_old_file(on, path, monkeypatch, failing_step):
    np.save(path, np.arange(3))
    steps = iter(range(5))

    def with_a_peer(scheduler, data, purpose, among):
        failure = pickle.dumps((pack_error(OSError(errno.EIO, "broken")), None))
        step = next(steps)
        own = pickle.dumps((None, [None])) if step == 3 else data  # in its turn to write
        return [data, failure if step == failing_step else own]

    monkeypatch.setattr(host_exchange, "gather_bytes", with_a_peer)
    monkeypatch.setattr(host_exchange, "is_alone", lambda client: False)
    with pytest.raises(OSError, match=r"(?s)Errno 5\] broken.*in process 1"):
        mrt.save(path, mrt.device_put(values(9), on("b")))
    assert path.read_bytes() == numpy_bytes(np.arange(3))
    assert os.listdir(path.parent) == ["x.npy"]


def test_links_and_permissions_survive_a_save(path):
    np.save(path, np.arange(3))
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    mrt.save(link, mrt.device_put(np.ones(2)))
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert np.load(path).tolist() == [1, 1]


def test_save_refuses_bad_input(path):
    x = mrt.device_put(np.ones(2))
    with pytest.raises(FileNotFoundError, match=r"nowhere/x\.npy"):
        mrt.save(path.parent / "nowhere" / "x.npy", x)
    with pytest.raises(ValueError, match="not a regular file"):
        mrt.save(path.parent, x)
    with pytest.raises(TypeError, match=r"save\(path, array\)"):
        mrt.save(x, path)
    with pytest.raises(TypeError, match="no bfloat16"):
        mrt.save(path, mrt.device_put(np.ones(2, bfloat16)))
    result = mrt.shard_map(
        lambda x: {"w": x, "n": x > 0}, mesh=x.sharding.mesh, out_specs=mrt.P(), interpret=True
    )(x)
    for tree in (result, {"w": x}, (x, mrt.device_put(np.ones(2, int)))):
        with pytest.raises(TypeError, match="save_checkpoint"):
            mrt.save(path, tree)
    x.delete()
    with pytest.raises(mrt.DeletedError):
        mrt.save(path, x)
    assert os.listdir(path.parent) == []


def test_load_refuses_bad_input(on, path):
    with pytest.raises(FileNotFoundError):
        mrt.load(path, on())
    whole, objects = numpy_bytes(np.arange(9)), numpy_bytes(np.array([{}]))
    headers = (
        (b"}", b" "),
        (b"(9,)", b"(9,("),
        (b"(9,), ", b"(-9,),"),
        (b"'<i8'", b"[[1]]"),
        (b"False", b"{[]} "),
    )
    damaged = [whole.replace(*change) for change in headers]
    for content in (b"", b"1,2,3\n4,5,6\n", whole[:-1], whole[:20], objects, *damaged):
        path.write_bytes(content)
        with pytest.raises(mrt.InvalidArgumentError, match=r"not a whole \.npy file"):
            mrt.load(path, on())
    np.savez(path.with_suffix(".npz"), x=np.ones(2))
    with pytest.raises(mrt.InvalidArgumentError, match="archive"):
        mrt.load(path.with_suffix(".npz"), on())
    np.save(path, np.array(["text"]))
    with pytest.raises(mrt.ArgumentTypeError, match="devices cannot hold"):
        mrt.load(path, on())


@pytest.mark.parametrize("is_named", [False, True], ids=["alone", "as in a job"])
def test_a_killed_save_leaves_nothing_for_long(path, is_named):
    np.save(path, np.arange(3))
    done = run_script(f"""
        import os, numpy as np, minirt as mrt
        from minirt.io import npy
        npy._write_piece = lambda *_: os.kill(os.getpid(), 9)
        npy.is_alone = lambda client: not {is_named}
        mrt.save({str(path)!r}, np.ones(1000))
    """)
    assert done.returncode == -9, done.stderr
    assert np.load(path).tolist() == [0, 1, 2]
    assert len(os.listdir(path.parent)) == 1 + (is_named or not hasattr(os, "O_TMPFILE"))
    with Draft(str(path.with_name("other.npy")), is_shared=True) as alive:
        alive.file.write(b"in use")
        mrt.save(path, np.ones(2))
        assert set(os.listdir(path.parent)) == {"x.npy", os.path.basename(alive.path)}
