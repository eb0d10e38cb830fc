"""What earlier releases stored still opens, and what this one stores names only public things."""

import pickle
import pickletools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from stored import values
from support import run_python

import minirt as mrt
from minirt import P

RELEASES = sorted(path for path in Path(__file__).parent.glob("*.*.*") if path.is_dir())
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda path: path.name)


@each_release
def test_an_array_loads(folder):
    found = mrt.load(folder / "array.npy", mrt.NamedSharding(mrt.make_mesh(3, "x"), P("x")))
    np.testing.assert_array_equal(found, values.ARRAY, strict=True)


@each_release
@pytest.mark.parametrize("name", values.serializable())
def test_bytes_load_and_are_written_alike(folder, name):
    value, data = values.serializable()[name], (folder / f"{name}.bin").read_bytes()
    assert type(value).deserialize(data) == value
    assert value.serialize() == data


def assert_is_what_was_pickled(found):
    expected = values.picklable()
    errors, timeout = found.pop("errors"), found.pop("key_timeout")
    assert len(errors) >= 16
    for name, error in errors.items():
        assert (type(error), error.args) == (getattr(mrt, name), ("why",))
    assert isinstance(timeout, mrt.NotFoundError) and isinstance(timeout, TimeoutError)
    result, function = found.pop("dict_result"), found.pop("function")
    np.testing.assert_array_equal(result["w"], values.ARRAY, strict=True)
    assert (type(result), result["b"]) == (dict, 2)
    assert function.func is mrt.device_put
    for name, value in found.items():
        assert (type(value), value) == (type(expected[name]), expected[name])


@each_release
def test_pickles_load(folder):
    assert_is_what_was_pickled(pickle.loads((folder / "values.pickle").read_bytes()))
    [row] = pickle.loads((folder / "summary.pickle").read_bytes())
    assert row.device_id == 0 and row.compute > 0
    assert str(pickle.loads((folder / "summary.pickle").read_bytes())).split()[0] == "device"


@pytest.mark.parametrize("folder", RELEASES[1:], ids=lambda path: path.name)
def test_named_results_load(folder):
    found = pickle.loads((folder / "results.pickle").read_bytes())
    expected = values.named_results(np, values.ARRAY)
    assert [each._fields for each in found] == [each._fields for each in expected]
    np.testing.assert_allclose(found[4].S, expected[4].S, atol=1e-3)
    np.testing.assert_array_equal(found[6].values, expected[6].values)


@each_release
def test_pickles_load_in_a_process_that_has_not_imported_minirt(folder):
    source = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['spec'])"
    done = run_python("-c", source, folder / "values.pickle")
    assert done.stdout == "P('a', None, ('b', 'c'))\n", done.stderr


def test_new_pickles_load_in_a_process_that_has_not_imported_minirt():
    source = f"import pickle; print(pickle.loads({pickle.dumps(P('a'))!r}))"
    assert run_python("-c", source).stdout == "P('a')\n"


def test_new_pickles_name_only_public_modules(tmp_path):
    values.write(tmp_path)
    mesh = mrt.make_mesh(2, "x")
    with_devices = mrt.NamedSharding(mesh, P("x")), mesh.devices[0].default_memory()
    kernel = mrt.shard_map(np.testing.assert_equal, mesh=mesh, out_specs=P())
    pickles = [(tmp_path / name).read_bytes() for name in ("values.pickle", "summary.pickle")]
    texts = [
        argument
        for data in (*pickles, pickle.dumps(with_devices), pickle.dumps(kernel))
        for _, argument, _ in pickletools.genops(data)
        if isinstance(argument, str)
    ]
    assert {text for text in texts if text.startswith("minirt.")} == {"minirt.pickling"}
    assert_is_what_was_pickled(pickle.loads((tmp_path / "values.pickle").read_bytes()))


def test_meshes_and_kernels_work_in_another_process(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = run_python(tmp_path / "job.py")
    assert done.stdout.split("\n") == ["[((3, 2, 2), 21.0, 8.0)]"] * 2 + [""], done.stderr


JOB = """
import multiprocessing, numpy as np, minirt as mrt
from minirt import P

@mrt.kernel(interpret=True)
def plus(x):
    return x + 1

def work(mesh, total):
    x = mrt.device_put(np.arange(7.0), mrt.NamedSharding(mesh, P("x")))
    return x.block_sizes(0), float(total(x)), float(plus(7.0))

if __name__ == "__main__":
    mesh = mrt.make_mesh(3, "x", devices=mrt.Client(5).devices()[2:])
    total = mrt.shard_map(lambda x: mrt.psum(x.sum()), mesh=mesh, out_specs=P(), interpret=True)
    work(mesh, total)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.starmap_async(work, [(mesh, total)]).get(100))
"""


@mrt.kernel(interpret=True)
def _double(x):
    return 2 * x


def test_a_kernel_that_was_called_pickles():
    assert float(_double(2.0)) == 4
    assert float(pickle.loads(pickle.dumps(_double))(3.0)) == 6
    total = mrt.pmap(lambda x: mrt.psum(x, "i"), "i", out_axes=None, interpret=True)
    assert float(total(np.ones(2))) == 2
    assert float(pickle.loads(pickle.dumps(total))(np.ones(3))) == 3


WITH_CHECKPOINTS = [folder for folder in RELEASES if folder.name != "0.1.0"]
since_checkpoints = pytest.mark.parametrize("folder", WITH_CHECKPOINTS, ids=lambda path: path.name)


@since_checkpoints
@pytest.mark.parametrize("shape", [(3, 2), (2, 4)])
def test_a_checkpoint_loads(folder, shape):
    found = mrt.load_checkpoint(folder / "checkpoint", mesh=mrt.make_mesh(shape, ("x", "y")))
    whole, state = values.ARRAY, found["dataclass"]
    for array, expected, spec in [
        (found["placed"], whole, P("x")),
        (found["computed"], whole * 2, P(None, "y")),
        (found["ragged"], whole, P("x", "y")),
        (found["masked"], whole[whole > 5], P("x")),
        (found["bfloat16"], whole.astype(ml_dtypes.bfloat16), P(("x", "y"))),
        (found["scalar"], np.asarray(whole.sum()), P()),
        (found["one device"], whole > 4, P()),
        (found["dict result"]["w"], whole, P()),
        (state.weights, whole, P()),
        (state.moments.first, whole[0], P("y")),
    ]:
        assert isinstance(array, mrt.Array) and array.sharding.spec == spec
        np.testing.assert_array_equal(np.asarray(array), expected, strict=True)
    assert (type(state), type(state.moments)) == (values.State, values.Moments)
    assert (state.moments.second, state.step, int(found["dict result"]["b"])) == (0.5, 7, 2)
    for name, value in values.host_values().items():
        assert repr(found[name]) == repr(value)
    if shape == (3, 2):
        assert {dim: found["ragged"].block_sizes(dim) for dim in (0, 1)} == values.RAGGED


@since_checkpoints
def test_pickled_arrays_and_meshes_load(folder):
    found = pickle.loads((folder / "arrays.pickle").read_bytes())
    np.testing.assert_array_equal(found["placed"], values.ARRAY, strict=True)
    np.testing.assert_array_equal(found["computed"], values.ARRAY * 2, strict=True)
    assert found["bfloat16"].tolist() == values.ARRAY.astype(ml_dtypes.bfloat16).tolist()
    assert (found["network"], found["mesh"]) == (mrt.Network(1e-6, 1e9, 4), values.mesh())
    assert found["function"] is mrt.numpy.sum


WITH_SPARSE = [folder for folder in WITH_CHECKPOINTS if folder.name != "0.2.0"]


@pytest.mark.parametrize("folder", [*WITH_SPARSE, None], ids=lambda x: x.name if x else "new")
def test_sparse_matrices_load(folder, tmp_path):
    if folder is None:
        values.write(folder := tmp_path)
    loaded = mrt.load_checkpoint(folder / "sparse_checkpoint", mesh=mrt.make_mesh(2, "x"))
    pickled, m = pickle.loads((folder / "sparse.pickle").read_bytes()), values.SPARSE
    assert loaded["sharded"].sharding.spec == P("x")
    for found, kind in (loaded, mrt.sparse.csr_array), (pickled, type(m)):
        for name, expected in {"sharded": m, "transposed": m.T, "whole": m}.items():
            assert (type(found[name]), found[name].nnz) == (kind, m.nnz)
            np.testing.assert_array_equal(found[name].toarray(), expected.toarray(), strict=True)
