import gzip

import conjugate_gradient as cg
import numpy as np
import pytest
import scipy.io
from scipy import sparse
from scipy.sparse import linalg

import minirt as mrt

HEADER = "%%MatrixMarket matrix "


def solve(m, devices, **options):
    rows = mrt.NamedSharding(mrt.make_mesh((devices,), ("rows",)), mrt.P("rows"))
    a = mrt.sparse.csr_array(m, device=rows)
    x, info = cg.solve(a, np.ones(m.shape[0]), rtol=1e-12, **options)
    assert info == 0
    return x


def scattered(n):
    """Definite, with whole entries anywhere, so that any two devices may be neighbours."""
    rng = np.random.default_rng(n)
    upper = np.triu(rng.integers(-3, 4, (n, n)) * (rng.random((n, n)) < 4 / n), 1)
    return upper + upper.T + np.diag(abs(upper + upper.T).sum(1) + 1)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(
    "a",
    [cg.poisson(23), *(sparse.csr_array(scattered(n), dtype=float) for n in (1, 5, 101))],
    ids=["Poisson", "one row", "five rows", "scattered"],
)
def test_solution_and_iterations_are_scipys(a, devices):
    b, ours, steps = np.ones(a.shape[0]), [], []
    x = solve(a, devices, callback=ours.append)
    linalg.cg(a, b, rtol=1e-12, M=sparse.diags_array(1 / a.diagonal()), callback=steps.append)
    np.testing.assert_allclose(x, linalg.spsolve(a, b), rtol=1e-9, atol=1e-11)
    assert abs(len(ours) - len(steps)) <= 1


def test_poisson_is_the_laplacian():
    laplacian = linalg.LaplacianNd((4, 4), boundary_conditions="dirichlet")
    np.testing.assert_array_equal(cg.poisson(4).toarray(), -laplacian.toarray())


A = scattered(12)
HERMITIAN = 2 * A + 1j * (np.triu(A, 1) - np.tril(A, -1))


@pytest.mark.parametrize(
    ("written", "options"),
    [
        (sparse.coo_array(A * 1.0), {"symmetry": "general"}),
        (sparse.coo_array(A * 1.0), {"symmetry": "symmetric"}),
        (sparse.coo_array(A), {"field": "integer"}),
        (sparse.eye_array(12), {"field": "pattern"}),
        (A * 1.0, {"symmetry": "general"}),
        (A, {"symmetry": "symmetric"}),
        (sparse.coo_array(-A), {}),
        (sparse.coo_array(HERMITIAN), {"symmetry": "hermitian"}),
    ],
    ids=[
        "general",
        "symmetric",
        "integer",
        "pattern",
        "dense",
        "dense half",
        "negative",
        "complex",
    ],
)
def test_matrix_market_files(tmp_path, written, options):
    scipy.io.mmwrite(tmp_path / "a.mtx", written, **options)
    x = solve(cg.read_matrix(tmp_path / "a.mtx"), 3)
    expected = np.linalg.solve(sparse.coo_array(written).toarray(), np.ones(12))
    np.testing.assert_allclose(x, expected, atol=1e-11)


def test_a_compressed_file_with_comments_and_repeated_entries(run, tmp_path):
    text = f"{HEADER}coordinate real symmetric\n% note\n2 2 4\n2 2 1\n1 1 4\n2 1 1\n2 2 2\n"
    path = tmp_path / "a.mtx.gz"
    path.write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    np.testing.assert_array_equal(cg.read_matrix(path).toarray(), [[4, 1], [1, 3]])
    assert "They agree" in run(cg, path, "--devices", 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4\n", "cannot be read as a Matrix Market file"),
        (f"{HEADER}coordinate real general\n2 2 2\n1 1 1\n", "cannot be read"),
        (f"{HEADER}coordinate real general\n2 3 1\n1 1 1\n", "2 x 3.*square"),
        (f"{HEADER}array real general\n2 2\n2\n1\n0\n2\n", "not symmetric"),
        (f"{HEADER}array real general\n1 1\nnan\n", "NaN"),
        (f"{HEADER}coordinate pattern symmetric\n2 2 1\n2 1\n", "diagonal has a zero"),
        (f"{HEADER}array real symmetric\n2 2\n1\n-1\n1\n", "singular or indefinite"),
        (None, "a.mtx"),
    ],
)
def test_bad_files_are_explained(run, tmp_path, text, message):
    if text:
        (tmp_path / "a.mtx").write_text(text)
    with pytest.raises(SystemExit, match=message):
        run(cg, tmp_path / "a.mtx", "--devices", 3)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "checksum", "not gzip"])
def test_a_damaged_archive_is_explained(run, tmp_path, damage):
    lines = "".join(f"{i} {i} {i}.5\n" for i in range(1, 301))
    text = f"%%MatrixMarket matrix coordinate real general\n300 300 300\n{lines}".encode()
    data = gzip.compress(text)
    damaged = {
        "truncated": data[:-40],
        "flipped": data[:10] + bytes([data[10] | 6]) + data[11:],  # an invalid type of block
        "checksum": data[:-8] + bytes(4) + data[-4:],
        "not gzip": text,
    }
    (tmp_path / "a.mtx.gz").write_bytes(damaged[damage])
    with pytest.raises(SystemExit, match=r"a\.mtx\.gz cannot be read"):
        run(cg, tmp_path / "a.mtx.gz", "--devices", 3)


def test_too_few_iterations_are_reported(run):
    with pytest.raises(SystemExit, match=r"after 3 iterations\. Raise --iterations"):
        run(cg, "--size", 20, "--iterations", 3, "--devices", 2)


def test_the_command_line(run, tmp_path):
    output = run(cg, "--size", 20, "--devices", 3, "--plot", tmp_path / "plot.svg")
    assert "400 unknowns, 1,920 entries, 3 device(s)" in output
    assert "They agree" in output
    assert "relative residual" in (tmp_path / "plot.svg").read_text()
