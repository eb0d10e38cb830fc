import kmeans
import numpy as np
import pytest
from sklearn.cluster import KMeans
from support import ROOT, run_python

import minirt as mrt

DEVICE_COUNTS = [1, 2, 3, 8]
POINTS = np.random.default_rng(0).integers(0, 100, (300, 5))


def both(points, start, devices, iterations=300):
    fit = kmeans.sharded_lloyd(mrt.make_mesh((devices,), ("points",)))
    reference = KMeans(len(start), init=start, tol=0, max_iter=iterations).fit(points)
    return mrt.device_get(fit(points, start, iterations)), reference


def assert_same_clusters(points, start, devices, iterations=300):
    (labels, centres, inertia, _), reference = both(points, start, devices, iterations)
    np.testing.assert_array_equal(labels, reference.labels_)
    np.testing.assert_allclose(centres, reference.cluster_centers_, rtol=1e-12, atol=1e-12)
    assert inertia == pytest.approx(reference.inertia_, rel=1e-9)


@pytest.mark.parametrize("devices", DEVICE_COUNTS)
@pytest.mark.parametrize("iterations", [2, 300])
def test_digits_cluster_as_in_scikit_learn(devices, iterations):
    points = kmeans.read_points(None)
    assert_same_clusters(points, kmeans.starting_centres(points, 10), devices, iterations)


@pytest.mark.parametrize("devices", DEVICE_COUNTS)
def test_an_empty_cluster_gets_the_farthest_point(devices):
    points = np.random.default_rng(1).normal(size=(50, 3))
    assert_same_clusters(points, np.vstack([points[:3], [1e3, 0, 0]]), devices)


@pytest.mark.parametrize("devices", DEVICE_COUNTS)
def test_several_empty_clusters_get_different_points(devices):
    points = np.random.default_rng(2).normal(size=(50, 3))
    (labels, _, inertia, _), reference = both(
        points, np.vstack([points[:2], np.eye(3) * 1e3]), devices
    )
    assert len(set(labels)) == 5
    assert inertia == pytest.approx(reference.inertia_)


def test_fewer_points_than_devices():
    points = np.random.default_rng(3).normal(size=(5, 2))
    assert_same_clusters(points, points[:2] + 0.01, 8)


def test_points_far_from_the_origin():
    points = np.random.default_rng(4).normal(size=(500, 2)) + 1e8
    assert_same_clusters(points, kmeans.starting_centres(points, 4), 3)


@pytest.mark.parametrize(
    "saved",
    [
        POINTS.astype(np.uint8),
        POINTS.astype(np.float16),
        POINTS.astype(np.float32),
        POINTS.astype(">f8"),
        np.asfortranarray(POINTS),
        POINTS.reshape(-1, 5, 1),
    ],
    ids=["uint8", "float16", "float32", "big-endian", "Fortran", "images"],
)
def test_any_file_of_the_same_numbers_gives_the_same_inertia(run, tmp_path, saved):
    np.save(tmp_path / "points.npy", saved)
    points = POINTS.astype(float)
    inertia = KMeans(4, init=kmeans.starting_centres(points, 4), tol=0).fit(points).inertia_
    output = run(kmeans, tmp_path / "points.npy", "-k", 4, "--devices", 3)
    assert output.count(f"inertia {inertia:.10g} ") == 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "saved",
    [
        np.random.default_rng(5).random(40),
        np.eye(3),
        np.ones((9, 2)),
        np.arange(20)[:, None] % 2 > 0,
    ],
    ids=["one feature", "a point a cluster", "one distinct point", "two distinct points"],
)
def test_degenerate_files(run, tmp_path, saved):
    np.save(tmp_path / "points.npy", saved)
    assert "They agree" in run(kmeans, tmp_path / "points.npy", "-k", 3, "--devices", 8)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (np.array([[0.0], [np.nan]]), "Row 1 .* NaN"),
        (np.zeros((0, 3)), r"shape \(0, 3\)"),
        (np.float64(1), r"shape \(\)"),
        (np.ones((4, 2)), "Lower --clusters"),
        (np.ones((20, 2), complex), "holds complex128"),
        (np.array(["a", "b"]), "integers or floats"),
        (np.array([{}, {}]), "not an array of numbers"),
        (b"1,2\n3,4\n", "not an array of numbers"),
        (b"", "not an array of numbers"),
        (None, "No such file"),
    ],
)
def test_bad_files_are_explained(run, tmp_path, saved, message):
    path = tmp_path / "points.npy"
    if isinstance(saved, bytes):
        path.write_bytes(saved)
    elif saved is not None:
        np.save(path, saved)
    with pytest.raises(SystemExit, match=message):
        run(kmeans, path)


@pytest.mark.parametrize("arguments", [("--devices", 0), ("--plot", "no/such/folder.png")])
def test_bad_options_are_refused_before_the_run(run, capsys, arguments):
    with pytest.raises(SystemExit):
        run(kmeans, *arguments)
    assert f"argument {arguments[0]}" in capsys.readouterr().err


def test_the_script(tmp_path):
    done = run_python(ROOT / "examples/kmeans.py", "--devices", 2, "--plot", tmp_path / "plot.png")
    assert done.returncode == 0, done.stderr
    assert "1,797 points of 64 features, 10 clusters, 2 device(s)" in done.stdout
    assert "They agree" in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
