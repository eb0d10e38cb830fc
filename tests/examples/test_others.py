"""The shorter examples, and all of them under MPI."""

import json
import re

import heat
import matmul
import neural_network
import numpy as np
import pipeline
import pytest
import sample_sort
import strong_scaling
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from support import ROOT, run_job, run_python

AGREES = "It agrees with the reference."
PNG = b"\x89PNG"


def test_the_pipeline_is_throttled_and_traced(run, tmp_path):
    printed = run(pipeline, "--steps", 11, "--trace", tmp_path / "trace.json")
    assert AGREES in printed
    assert 1 <= int(re.search(r"at most (\d+)", printed)[1]) <= pipeline.INFLIGHT
    names = [
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ]
    assert (names.count("step"), names.count("ppermute")) == (
        4 * 11,
        4 * 11 * pipeline.MICROBATCHES,
    )


def test_heat_resumes_on_another_mesh(run, tmp_path):
    start, half, end = (tmp_path / f"{name}.npy" for name in ("start", "half", "end"))
    plate = np.random.default_rng(0).integers(0, 100, (13, 17))
    np.save(start, np.asfortranarray(plate))
    assert AGREES in run(heat, "--devices", 6, "--steps", 7, "--resume", start, "--save", half)
    assert AGREES in run(heat, "--devices", 4, "--steps", 300, "--resume", half, "--save", end)
    for _ in range(307):
        plate = plate + heat.RATE * ndimage.laplace(plate * 1.0, mode="constant")
    np.testing.assert_allclose(np.load(end), plate, rtol=1e-10)
    kept = "--resume", start, "--checkpoint", tmp_path / "state"
    assert AGREES in run(heat, "--devices", 6, "--steps", 7, *kept)
    assert "from step 7" in run(heat, "--devices", 4, "--steps", 307, *kept, "--save", end)
    np.testing.assert_allclose(np.load(end), plate, rtol=1e-10)
    with pytest.raises(SystemExit, match="cannot be cut"):
        run(heat, "--devices", 9, "--size", 2)


@pytest.mark.parametrize("devices", [1, 6])
def test_the_network_learns_the_digits(run, devices):
    accuracy = re.search(r"accuracy ([\d.]+)%", run(neural_network, "--devices", devices))
    assert float(accuracy[1]) > 95


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_networks_losses_are_scikit_learns(run):
    """Its output layer has a bias too, which is held at zero here."""
    pixels, digits = load_digits(return_X_y=True)
    x, _, labels, _ = train_test_split(pixels / 16, digits, random_state=0)
    reference = MLPClassifier(
        neural_network.HIDDEN,
        solver="sgd",
        alpha=0,
        batch_size=len(x),
        learning_rate_init=neural_network.RATE,
        momentum=neural_network.MOMENTUM,
        nesterovs_momentum=False,
    ).partial_fit(x, labels, classes=np.arange(10))
    hidden, bias, output = neural_network.initial_weights()
    reference.coefs_, reference.intercepts_ = [hidden, output], [bias, np.zeros(10)]
    del reference._optimizer
    for _ in range(5):
        reference.partial_fit(x, labels).intercepts_[1][:] = 0
    first, last = reference.loss_curve_[1], reference.loss_curve_[-1]
    assert f"loss {first:.6f} -> {last:.6f}" in run(neural_network, "--devices", 4, "--steps", 5)


@pytest.mark.parametrize(
    "numbers",
    [[], [2.0], [1.0] * 500, [3, np.nan, -np.inf, 0, np.nan] * 40, np.arange(999.0)[::-1]],
    ids=["none", "one", "equal", "nan", "reversed"],
)
def test_sample_sort(run, tmp_path, numbers):
    np.save(tmp_path / "numbers.npy", np.array(numbers, ">f8"))
    assert AGREES in run(sample_sort, "--devices", 5, tmp_path / "numbers.npy")


def test_sample_sort_balances_its_blocks(run):
    sizes = json.loads(re.search(r"\[.*\]", run(sample_sort, "--devices", 8, "--size", 80_000))[0])
    assert sum(sizes) == 80_000
    assert max(sizes) < 11_500


@pytest.mark.parametrize(("devices", "shape"), [(1, (5, 4, 3)), (6, (31, 17, 23)), (12, (2, 1, 2))])
def test_matmul(run, devices, shape):
    assert AGREES in run(matmul, "--devices", devices, "--shape", *shape)


@pytest.mark.parametrize(
    ("example", "size"), [(heat, "--steps"), (neural_network, "--steps"), (sample_sort, "--size")]
)
def test_plots(run, tmp_path, example, size):
    run(example, "--devices", 2, size, 5, "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("kmeans.py", "They agree"),
        ("conjugate_gradient.py --size 40", "They agree"),
        ("heat.py --size 33 --steps 20", AGREES),
        ("sample_sort.py --size 9000", AGREES),
        ("task_farm.py --size 60", AGREES),
        ("molecular_dynamics.py --particles 150", AGREES),
    ],
)
def test_under_mpiexec(command, text):
    script, *arguments = command.split()
    done = run_job(2, ROOT / "examples" / script, *arguments, "--mpi", "--devices", 2)
    assert (done.returncode, done.stdout.count(text)) == (0, 1), done.stderr


def test_shallow_water_prints_the_same_under_the_runner():
    command = ROOT / "examples/shallow_water.py", "--size", 300, "--steps", 200
    expected = run_python(*command).stdout
    assert len({line.split()[-2] for line in expected.splitlines()}) == 1  # No water is lost.
    for done in run_python("-m", "minirt", *command), run_job(2, "-m", "minirt", *command):
        assert done.stdout == expected, done.stderr


def test_python_dash_m():
    done = run_python("-m", "minirt")
    assert done.returncode == 0, done.stderr
    for text in ("numba", "cores:", "devices:", "cache:", "MPI:     mpi4py", "(ok)"):
        assert text in done.stdout


def test_strong_scaling(run, tmp_path):
    plot = tmp_path / "scaling.png"
    printed = run(strong_scaling, "--up-to", 40, "--size", 16, "--iterations", 3, "--plot", plot)
    devices, ethernet, infiniband = np.loadtxt(printed.replace(",", "").splitlines()[2:-1]).T
    assert devices.tolist() == [1, 4, 16, 40]
    assert (ethernet == infiniband)[:3].all()  # on one node
    assert ethernet[3] - infiniband[3] > 3 * 2 * 28  # three collectives, each of two rounds
    assert "It agrees" in printed and plot.exists()
