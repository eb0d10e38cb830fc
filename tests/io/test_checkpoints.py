import collections
import concurrent.futures
import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import signal

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import run_python, wait_until

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.io.checkpoints import blocks, sharing

Moments = collections.namedtuple("Moments", "mean count")


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float
    name: str


def grid(rows, columns):
    return mrt.make_mesh((rows, columns), ("a", "b"))


X = np.arange(77.0).reshape(11, 7)


def state_on(mesh):
    def put(values, *spec, **options):
        return mrt.device_put(values, mrt.NamedSharding(mesh, P(*spec)), **options)

    return {
        "../layer/0": put(X, "a", "b", sizes={0: [0, 11], 1: [1, 2, 4]}),
        "manifest.json": [mnp.asarray(put(X.astype(np.int8), None, ("b", "a"))), put(2.5)],
        7: Moments(put(X[0].astype(bfloat16), "b"), np.int32(3)),
        "host": (np.asfortranarray(X).astype(">f4"), mrt.device_put(X[:0]), Settings(0.1, "é\n")),
        "numbers": [None, True, 2**70, -0.0, float("inf"), 1 - 2j, {}],
    }


@pytest.mark.parametrize("shape", [(2, 3), (4, 1)])
def test_a_state_comes_back_on_any_mesh(tmp_path, shape):
    saved = state_on(grid(2, 3))
    mrt.save_checkpoint(tmp_path / "new" / "state", saved)
    with mrt.set_mesh(grid(*shape)) as mesh:
        loaded = mrt.load_checkpoint(tmp_path / "new" / "state")
    assert list(loaded) == list(saved)
    assert repr(loaded["numbers"]) == repr(saved["numbers"])
    assert (type(loaded[7]), repr(loaded[7].count), loaded["host"][2]) == (
        Moments,
        "np.int32(3)",
        saved["host"][2],
    )

    def arrays(state):
        return [state["../layer/0"], *state["manifest.json"], state[7].mean, *state["host"][:2]]

    for found, given in zip(arrays(loaded), arrays(saved), strict=True):
        assert type(found) is type(given)
        np.testing.assert_array_equal(np.asarray(found), np.asarray(given), strict=True)
    for found, given in zip(arrays(loaded)[:4], arrays(saved), strict=False):
        assert found.sharding == mrt.NamedSharding(mesh, given.sharding.spec)
    cuts = [loaded["../layer/0"].block_sizes(dim) for dim in range(2)]
    assert cuts == ([(0, 11), (1, 2, 4)] if shape == (2, 3) else [(3, 3, 3, 2), (7,)])
    assert os.listdir(tmp_path / "new") == ["state"]
    for file in (tmp_path / "new" / "state").iterdir():
        assert file.name == "manifest.json" or np.load(file, allow_pickle=False).size <= X.size


class Killed(BaseException):
    pass


def test_a_save_that_stops_at_any_step_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    sharding = mrt.NamedSharding(grid(2, 1), P("a"))
    (tmp_path / "notes.npy").write_text("not the checkpoint's")
    calls_left, versions = [-1], set()

    def counted(function):
        def call(*arguments, **options):
            calls_left[0] -= calls_left[0] > 0
            if calls_left[0] == 0:  # so nothing is cleaned up either, as after a kill
                raise Killed
            return function(*arguments, **options)

        return call

    for name in ("fsync", "link", "replace", "remove"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    for calls in range(1, 14):
        mrt.save_checkpoint(tmp_path, {"version": 0, "x": mrt.device_put(X * 0, sharding)})
        assert len(os.listdir(tmp_path)) == 4
        calls_left[0] = calls
        with contextlib.suppress(Killed):
            mrt.save_checkpoint(tmp_path, {"version": 1, "x": mrt.device_put(X, sharding)})
        calls_left[0] = -1
        state = mrt.load_checkpoint(tmp_path, mesh=sharding.mesh)
        np.testing.assert_array_equal(state["x"], X * state["version"])
        versions.add(state["version"])
    assert versions == {0, 1}


_KILLED_SAVE = """
import os, signal, sys, numpy as np, minirt as mrt

folder, version, event, text, count = sys.argv[1:]
seen = []

def kill_before(name, arguments):
    if name == event and text in str(arguments[0]):
        seen.append(arguments)
        if len(seen) == int(count):
            os.kill(os.getpid(), signal.SIGKILL)

mrt.set_default_client(mrt.Client(num_devices=2))
x = mrt.device_put(np.full(99, int(version)), mrt.NamedSharding(mrt.make_mesh(2, "a"), mrt.P("a")))
sys.addaudithook(kill_before)
mrt.save_checkpoint(folder, {"version": int(version), "x": x})
"""


def test_a_process_that_is_killed_in_a_save_leaves_one_whole_checkpoint(tmp_path):
    mesh = mrt.make_mesh(2, "a")
    first = {"version": 0, "x": mrt.device_put(np.full(99, 0), mrt.NamedSharding(mesh, P("a")))}
    mrt.save_checkpoint(tmp_path, first)
    moments = [  # each save also starts from what the last one left
        (("open", ".npy", "2"), 0),  # between two blocks
        (("os.rename", ".partial", "1"), 0),  # with all written, before the manifest is replaced
        (("os.remove", ".npy", "4"), 3),  # after that, between the old blocks
    ]
    for version, (moment, survivor) in enumerate(moments, 1):
        done = run_python("-c", _KILLED_SAVE, str(tmp_path), str(version), *moment)
        assert done.returncode == -signal.SIGKILL, done.stderr
        state = mrt.load_checkpoint(tmp_path, mesh=mesh)
        assert (state["version"], state["x"].tolist()) == (survivor, [survivor] * 99)
    mrt.save_checkpoint(tmp_path, first)
    assert len(os.listdir(tmp_path)) == 3


def edit_manifest(**changes):
    def edit(manifest, _):
        content = json.loads(manifest.read_text()) | changes
        del content["checksum"]
        manifest.write_text(json.dumps(content))

    return edit


def test_a_manifest_needs_no_checksum_of_its_own(tmp_path):
    mrt.save_checkpoint(tmp_path / "saved", {"step": 3})
    edit_manifest()(tmp_path / "saved" / "manifest.json", None)
    assert mrt.load_checkpoint(tmp_path / "saved") == {"step": 3}


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda manifest, _: manifest.write_text("{"), "manifest.json' is damaged"),
        (
            lambda manifest, _: manifest.write_text(manifest.read_text().replace("[7]", "[0]")),
            r"manifest.json' is damaged \(its text",
        ),
        (edit_manifest(version=2), "manifest.json' has the format version 2"),
        (edit_manifest(files="../x"), "manifest.json' is damaged"),
        (edit_manifest(arrays=[{"kind": "Array"}]), "manifest.json' is damaged"),
        (edit_manifest(tree={"pickle": 0}), "manifest.json' is damaged"),
        (lambda _, block: block.unlink(), r"-0-1-0\.npy' is damaged \(it is missing"),
        (lambda _, block: os.truncate(block, 150), r"-0-1-0\.npy' is not a whole"),
        (lambda _, block: np.save(block, X), r"-0-1-0\.npy' is damaged.*shape \(11, 7\)"),
        (lambda _, block: np.save(block, -X[6:]), r"-0-1-0\.npy' is damaged \(its values"),
    ],
)
def test_damage_is_an_error_that_names_the_file(tmp_path, damage, text):
    mrt.save_checkpoint(tmp_path, mrt.device_put(X, mrt.NamedSharding(grid(2, 1), P("a"))))
    damage(tmp_path / "manifest.json", next(tmp_path.glob("*-0-1-0.npy")))
    with pytest.raises(mrt.InvalidArgumentError, match=text):
        mrt.load_checkpoint(tmp_path, mesh=grid(3, 1))


def test_refusals(tmp_path):
    with pytest.raises(TypeError, match=r"tree\['a'\]\[0\] is a set"):
        mrt.save_checkpoint(tmp_path, {"a": [{1}]})
    with pytest.raises(TypeError, match="cannot hold a ndarray of object"):
        mrt.save_checkpoint(tmp_path, np.array([{}]))
    with pytest.raises(FileNotFoundError, match=r"manifest\.json"):
        mrt.load_checkpoint(tmp_path)
    mrt.save_checkpoint(tmp_path, mrt.device_put(X, mrt.NamedSharding(grid(2, 1), P("a"))))
    with pytest.raises(ValueError, match=r"cut along \['a'\], but the mesh has the axes \('x',\)"):
        mrt.load_checkpoint(tmp_path, mesh=mrt.make_mesh(2, "x"))
    with pytest.raises(mrt.FailedPreconditionError, match="mesh="):
        mrt.load_checkpoint(tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(ValueError, match="would replace a file"):
        mrt.save_checkpoint(tmp_path, 1)
    assert "web app" in (tmp_path / "manifest.json").read_text()


def numbered(version):
    return [np.full(2000, version)] * 8


def no_locks(*_):
    raise OSError(errno.ENOSYS, "no locks here")


@pytest.mark.parametrize("has_locks", [True, False])
def test_saves_and_loads_at_once_always_see_one_whole_checkpoint(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    mrt.save_checkpoint(tmp_path, numbered(0))

    def work(version):
        if version % 2:
            mrt.save_checkpoint(tmp_path, numbered(version))
        assert len(np.unique(mrt.load_checkpoint(tmp_path))) == 1

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    assert not has_locks or len(os.listdir(tmp_path)) == 9


def test_a_save_waits_for_a_load_before_it_removes_the_old_files(tmp_path):
    mrt.save_checkpoint(tmp_path, numbered(0))
    with concurrent.futures.ThreadPoolExecutor(1) as pool, sharing.loading(str(tmp_path)) as old:
        saved = pool.submit(mrt.save_checkpoint, tmp_path, numbered(1))
        wait_until(lambda: mrt.load_checkpoint(tmp_path)[0][0] == 1)
        assert not saved.done() and set(old["checksums"]) < set(os.listdir(tmp_path))
    saved.result()
    assert len(os.listdir(tmp_path)) == 9


def test_a_save_removes_only_what_a_save_wrote(tmp_path):
    mine = ["3fa9c0d1e2b4a5c6-0.npy", "2027010112000000-1-2.npy", ".minirt-notes.partial"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    for version in range(2):
        mrt.save_checkpoint(tmp_path, numbered(version))
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 3
    assert len(os.listdir(tmp_path)) == 12


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
def test_a_failed_sync_is_raised_and_leaves_nothing_behind(tmp_path, monkeypatch, error):
    fsync, calls_left, outcomes = os.fsync, [0], []

    def failing(descriptor):
        calls_left[0] -= 1
        if calls_left[0] == 0:
            raise error
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    for calls in range(1, 6):  # the journal, the block, the folder, the manifest, the folder
        mrt.save_checkpoint(tmp_path, np.zeros(3))
        before, calls_left[0] = set(os.listdir(tmp_path)), calls
        with pytest.raises(type(error)):
            mrt.save_checkpoint(tmp_path, np.ones(3))
        after = set(os.listdir(tmp_path))
        outcomes.append((len(before), after == before, mrt.load_checkpoint(tmp_path)[0]))
    # After the last, a power cut could bring the old manifest back, so its files stay for now.
    assert outcomes == [(2, True, 0)] * 4 + [(2, False, 1)] and before < after


def test_new_folders_are_synced_into_their_parents(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    mrt.save_checkpoint(tmp_path / "a" / "b", 1)
    assert {(tmp_path / name).stat().st_ino for name in ("", "a", "a/b")} <= synced


def test_a_signal_handler_can_save_during_a_save(tmp_path, monkeypatch):
    def write_signalled(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGTERM)
        return blocks.write(*arguments)

    monkeypatch.setattr(blocks, "write", write_signalled)
    before = signal.signal(signal.SIGTERM, lambda *_: mrt.save_checkpoint(tmp_path, np.ones(2)))
    try:
        mrt.save_checkpoint(tmp_path, np.zeros(2))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert mrt.load_checkpoint(tmp_path).tolist() == [1, 1]
    assert len(os.listdir(tmp_path)) == 2
