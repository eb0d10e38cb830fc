"""Solve A x = 1 by conjugate gradients in one launch, with A sparse and split by rows."""

import argparse
import zlib
from pathlib import Path

import common
import numpy as np
import scipy.io
from numba import njit
from scipy import sparse
from scipy.sparse import linalg

import minirt as mrt
from minirt import P


@njit
def plan_exchange(columns, n):
    """Find the ghosts: the entries of a vector that these rows need and other devices hold.

    Returns `columns` as indices into this device's entries followed by its ghosts, the number of
    ghosts, which of its own entries it must send, and how many of those go to each device.
    """
    start, stop = mrt.block_range(n, "rows")
    stops = mrt.all_gather(stop, "rows")
    is_used = np.zeros(n, np.bool_)
    for column in columns:
        is_used[column] = True
    place, wanted = np.empty(n, np.int64), np.empty(n, np.int64)
    counts, ghosts, owner, owner_start = np.zeros(len(stops), np.int64), 0, 0, 0
    for column in range(n):
        while column >= stops[owner]:
            owner, owner_start = owner + 1, stops[owner]
        if start <= column < stop:
            place[column] = column - start
        elif is_used[column]:
            place[column] = stop - start + ghosts
            wanted[ghosts] = column - owner_start
            counts[owner] += 1
            ghosts += 1
    local = np.empty(len(columns), np.uint32)  # numba checks signed indices for wraparound
    for k in range(len(columns)):
        local[k] = place[columns[k]]
    to_send, send_counts = mrt.ragged_all_to_all(wanted[:ghosts], counts, "rows")
    return local, ghosts, to_send, send_counts


@njit
def multiply(row_lengths, columns, values, p, q):
    """q = A p, for this device's rows. Returns its share of p . q."""
    k, share = np.uint64(0), 0.0
    for i in range(len(q)):
        total = 0.0
        for _ in range(row_lengths[i]):
            total += values[k] * p[columns[k]]
            k += 1
        q[i] = total
        share += (p[i].conjugate() * total).real
    return share


def conjugate_gradient(matrix, b, tolerance, max_iterations):
    """Runs on each device, with its rows. The preconditioner is the diagonal (Jacobi)."""
    row_lengths, columns, values, inverse_diagonal = matrix
    rows = len(b)
    columns, ghosts, to_send, send_counts = plan_exchange(columns, mrt.psum(rows, "rows"))
    x, r, q = np.zeros_like(b), b.copy(), np.zeros_like(b)
    p, outgoing = np.zeros(rows + ghosts, b.dtype), np.empty(len(to_send), b.dtype)
    residuals, alpha, last_rz = np.empty(max_iterations + 1), 0.0, 1.0
    mrt.mark("iterate")  # a phase of a profile
    for iteration in range(max_iterations + 1):
        rr = rz = 0.0
        for i in range(rows):
            x[i] += alpha * p[i]
            r[i] -= alpha * q[i]
            square = (r[i].conjugate() * r[i]).real
            rr += square
            rz += square * inverse_diagonal[i]
        rr, rz = mrt.psum((rr, rz), "rows")
        residuals[iteration] = np.sqrt(rr)
        if residuals[iteration] <= tolerance * residuals[0] or iteration == max_iterations:
            break

        beta, last_rz = rz / last_rz, rz
        for i in range(rows):
            p[i] = r[i] * inverse_diagonal[i] + beta * p[i]
        for k in range(len(to_send)):
            outgoing[k] = p[to_send[k]]
        mrt.ragged_all_to_all(outgoing, send_counts, "rows", out=p[rows:])

        curvature = mrt.psum(multiply(row_lengths, columns, values, p, q), "rows")
        if not np.sign(curvature) == np.sign(rz):
            raise ValueError("The matrix is singular or indefinite. Use MINRES or a direct solver.")
        alpha = rz / curvature
    return x, residuals[: iteration + 1]


def sharded_solver(mesh: mrt.Mesh):
    return mrt.shard_map(
        conjugate_gradient,
        mesh=mesh,
        in_specs=(P("rows"), P("rows"), P(), P()),
        out_specs=(P("rows"), P()),
    )


def split_by_rows(a: sparse.csr_array, mesh: mrt.Mesh) -> tuple[mrt.Array, ...]:
    """The rows are cut evenly, and `sizes` makes their entries follow them."""
    by_rows = mrt.NamedSharding(mesh, P("rows"))
    row_lengths = np.diff(a.indptr)
    sizes = {0: [int(block.sum()) for block in np.array_split(row_lengths, mesh.size)]}
    return (
        mrt.device_put(row_lengths, by_rows),
        mrt.device_put(a.indices, by_rows, sizes=sizes),
        mrt.device_put(a.data, by_rows, sizes=sizes),
        mrt.device_put(1 / a.diagonal().real, by_rows),
    )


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
    a = read_matrix(options.path) if options.path else poisson(options.size)
    n, tolerance = a.shape[0], options.tolerance
    b, limit = np.ones(n, a.dtype), options.iterations or 10 * n
    mesh = mrt.make_mesh((mrt.device_count(),), ("rows",))
    common.say(f"{n:,} unknowns, {a.nnz:,} entries, {mesh.size} device(s)")

    solve, matrix = sharded_solver(mesh), split_by_rows(a, mesh)
    _, compiling = common.timed(solve, matrix, b, tolerance, 0)
    (x, residuals), took = common.timed(solve, matrix, b, tolerance, limit)
    x, residuals = mrt.process_allgather(x), np.asarray(residuals) / np.sqrt(n)
    if residuals[-1] > tolerance:
        raise ValueError(
            f"The residual is still {residuals[-1]:.1e} after {limit} iterations. Raise "
            "--iterations or --tolerance, and check that the matrix is not singular."
        )
    if mrt.process_index() != 0:
        return

    jacobi = sparse.diags_array(1 / a.diagonal().real)
    (reference, _), reference_took = common.timed(
        linalg.cg, a, b, rtol=tolerance, maxiter=limit, M=jacobi
    )
    ours, theirs = (np.linalg.norm(b - a @ found) / np.sqrt(n) for found in (x, reference))
    print(f"minirt: residual {ours:.1e} in {took} (first call: {compiling})")
    print(f"SciPy:  residual {theirs:.1e} in {reference_took}")
    difference = np.linalg.norm(x - reference) / np.linalg.norm(reference)
    verdict = "agree to" if difference < max(1e-6, 100 * tolerance) else "differ by"
    print(f"They {verdict} {difference:.1e}, after {len(residuals) - 1} iterations.")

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
