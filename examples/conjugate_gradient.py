"""Solve A x = 1 by conjugate gradients in one launch, with A sparse and sharded by rows."""

import argparse
import zlib
from pathlib import Path
from typing import Any

import common
import numpy as np
import scipy.io
from scipy import sparse
from scipy.sparse import linalg

import minirt as mrt
import minirt.numpy as mnp
from minirt import P


def solve(a: mrt.sparse.csr_array, b: mrt.Array, **options: Any) -> tuple[mrt.Array, int]:
    """The preconditioner is the diagonal (Jacobi), as a function that the solver traces."""
    inverse = 1 / a.diagonal().real
    return mrt.sparse.cg(a, b, M=lambda r: inverse * r, **options)


def poisson(side: int) -> sparse.csr_array:
    """The five-point Laplacian on a square grid that is held at zero outside."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.kronsum(line, line))


def read_matrix(path: Path) -> sparse.csr_array:
    """Any Matrix Market file whose matrix could be definite, in double precision."""
    try:
        entries = sparse.coo_array(scipy.io.mmread(path, spmatrix=False))
    except (ValueError, OverflowError, EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a Matrix Market file: {error}") from None
    rows, columns = entries.shape
    if rows != columns or rows == 0:
        raise ValueError(f"{path} is {rows} x {columns}, but CG needs a square matrix with rows.")
    a = entries.astype(np.result_type(entries.dtype, np.float64)).tocsr()
    if not np.isfinite(a.data).all():
        raise ValueError(f"{path} holds NaN or infinity. Mend those entries.")
    if abs(a - a.conj().T).max() > 1e-6 * abs(a).max():  # files often keep only seven digits
        raise ValueError(f"{path} is not symmetric, which CG needs. Use GMRES or a direct solver.")
    diagonal = a.diagonal().real
    if not ((diagonal > 0).all() or (diagonal < 0).all()):
        raise ValueError(
            f"{path} is not definite: its diagonal has a zero or both signs. Use MINRES or a "
            "direct solver."
        )
    return a


def main(options: argparse.Namespace) -> None:
    m = read_matrix(options.path) if options.path else poisson(options.size)
    n, tolerance = m.shape[0], options.tolerance
    limits = {"rtol": tolerance, "maxiter": options.iterations or 10 * n}
    common.say(f"{n:,} unknowns, {m.nnz:,} entries, {mrt.device_count()} device(s)")

    rows = mrt.NamedSharding(mrt.make_mesh((mrt.device_count(),), ("rows",)), P("rows"))
    a, b = mrt.sparse.csr_array(m, device=rows), mnp.ones(n, device=rows)
    compiled = mrt.jit(solve)
    _, compiling = common.timed(compiled, a, b, **limits | {"maxiter": 0})
    (x, info), took = common.timed(compiled, a, b, **limits)

    def residual(x: mrt.Array) -> float:
        return float(mnp.linalg.norm(b - a @ x)) / np.sqrt(n)

    ours, residuals = residual(x), [1.0]
    if not np.isfinite(ours):
        raise ValueError("The matrix is singular or indefinite. Use MINRES or a direct solver.")
    if info:
        raise ValueError(
            f"The residual is still {ours:.1e} after {info} iterations. Raise --iterations or "
            "--tolerance, and check that the matrix is not singular."
        )
    if options.plot:
        solve(a, b, **limits, callback=lambda x: residuals.append(residual(x)))
    found = mrt.process_allgather(x)
    if mrt.process_index() != 0:
        return

    jacobi = sparse.diags_array(1 / m.diagonal().real)
    (reference, _), reference_took = common.timed(linalg.cg, m, np.ones(n), M=jacobi, **limits)
    theirs = np.linalg.norm(1 - m @ reference) / np.sqrt(n)
    print(f"minirt: residual {ours:.1e} in {took} (first call: {compiling})")
    print(f"SciPy:  residual {theirs:.1e} in {reference_took}")
    difference = np.linalg.norm(found - reference) / np.linalg.norm(reference)
    verdict = "agree to" if difference < max(1e-6, 100 * tolerance) else "differ by"
    print(f"They {verdict} {difference:.1e}.")

    if options.plot:
        with common.plot(options.plot, xlabel="iteration", ylabel="relative residual") as axes:
            axes.semilogy(residuals)


def fraction(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


parser = common.parser(__doc__, plot="the residual of each iteration")
parser.add_argument("path", nargs="?", type=Path, help="a Matrix Market file (2-D Poisson)")
parser.add_argument("--size", type=common.positive, default=256, help="Poisson grid (%(default)s)")
parser.add_argument("--tolerance", type=fraction, default=1e-10, help="relative (%(default)s)")
parser.add_argument("--iterations", type=common.positive, help="at most (10 for each unknown)")

if __name__ == "__main__":
    common.run(main, parser.parse_args())
