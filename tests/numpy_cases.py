"""Expressions that must mean the same in `numpy` and `minirt.numpy`, and how to compare them."""

import warnings

import ml_dtypes
import numpy as np

import minirt as mrt
import minirt.numpy as mnp

_RNG = np.random.default_rng(0)
VALUES = {
    "v": _RNG.normal(size=11),
    "w": _RNG.random(11) + 0.5,
    "long": _RNG.normal(size=1200),
    "i": _RNG.integers(0, 5, 11),
    "ties": _RNG.integers(0, 3, 1200).astype(np.int8),
    "gaps": np.array([2, np.nan, -0.0, 2, np.inf, 0, np.nan, -1, 2]),
    "z": _RNG.normal(size=11).round() + 1j * _RNG.normal(size=11).round(),
    "a": _RNG.normal(size=(7, 4)),
    "b": _RNG.normal(size=(7, 4)).astype(np.float32),
    "k": _RNG.integers(-3, 4, (7, 4)).astype(np.int16),
    "holes": np.where(_RNG.random((7, 4)) < [0.3, 0, 1, 0.5], np.nan, _RNG.normal(size=(7, 4))),
    "s": _RNG.normal(size=(4, 4)) + 4 * np.eye(4),
    "t": _RNG.normal(size=(5, 3, 3)),
    "h": _RNG.normal(size=(7, 4)).astype(np.float16),
    "bf": _RNG.integers(-4, 5, 11).astype(ml_dtypes.bfloat16),
    "none": np.zeros((0, 3)),
}

CASES = """
xp.arange(7), xp.arange(0.1, 2.7, 0.3), xp.arange(5, -8, -3, dtype=xp.int16), xp.arange(3, 1)
xp.linspace(-1, 2, 7), xp.linspace(0, 9, 4, endpoint=False, dtype=int), xp.logspace(0, 2, 3)
xp.arange(0, 1, xp.inf), xp.linspace(0, 2.5e-323, 10) * 1e300 * 1e23
xp.eye(3, 4, k=1), xp.tri(3, k=-1, dtype=bool), xp.full((2, 3), [1, 2, 3]), xp.zeros(2, 'u1')
xp.zeros_like(k), xp.full_like(b, 2.5), xp.ones_like(a, shape=(2, 5)), xp.indices((2, 3))
xp.meshgrid(v, i), xp.triu_indices(3)
a.reshape(2, -1), a.ravel(order='F'), t.transpose(2, 0, 1), t.mT, xp.moveaxis(t, 0, -1)
xp.expand_dims(a, (0, 2)).squeeze(0), xp.atleast_3d(v), xp.broadcast_arrays(a, a[:, :1])
xp.tile(a, (2, 1, 2)), xp.repeat(a, 2, axis=0)
xp.repeat(v, i)
xp.flip(a), xp.rot90(a), xp.roll(a, (2, -1), (0, 1)), xp.roll(a, 5)
xp.concatenate([a, b]), xp.stack([v, i], 1), xp.hstack([a, k]), xp.column_stack([v, w])
xp.array_split(a, 3), xp.split(v, [2, 7]), xp.unstack(a, axis=1)
xp.pad(a, ((1, 2), (0, 1)), constant_values=((1, 2), (3, 4))), xp.pad(v, 2, 'edge')
xp.pad(v, (3, 1), 'reflect'), xp.pad(v, 2, 'wrap'), xp.pad(k, 1, 'mean')
xp.pad(v, 25, 'symmetric')
k.sum(0), (k > 0).sum(), b.prod(1), xp.sum(a, 1, where=a > 0, initial=2), none.sum(0)
k.mean(), b.std(0, ddof=1), z.var(), a.mean(0, keepdims=True, where=b > 0)
h.sum(), h.mean(0), h.max(1), h * 2, xp.sort(h, 0)
bf.sum(), bf + bf, bf.max(), xp.sort(bf)
a.max(0), xp.ptp(k), gaps.min(), xp.max(none, 0, initial=3), z.max()
a.argmax(), a.argmin(0), xp.nanargmax(gaps), xp.count_nonzero(k, 0), k.any(1), k.all()
xp.nansum(holes, 0), xp.nanmean(holes, 0), xp.nanstd(holes, 0, ddof=1), xp.nanmax(holes, 0)
k.cumsum(0), a.cumprod(), xp.nancumsum(holes, 0), xp.cumulative_sum(v, include_initial=True)
xp.average(v, weights=w), xp.average(a, 1, [1, 2, 3, 4], returned=True)
xp.add.reduce(k), xp.maximum.accumulate(v), xp.subtract.outer(v, i), xp.bitwise_xor.reduce(i)
xp.add(k, 1, dtype=xp.float32), xp.divmod(v, 0.3), xp.frexp(v), xp.hypot(b, 2), xp.ldexp(v, i)
xp.clip(k, -1, 10**6), xp.clip(a, b, 1), a.round(2), (k * 7).round(-1), xp.round(z / 3, 1)
xp.nan_to_num(gaps), xp.isclose(a, a + 1e-5), xp.angle(z), z.real, v.imag, z.conj(), xp.sinc(i)
xp.where(k, b, 0), xp.select([a < 0, a > 1], [a, 1], 7), xp.polyval([1, 2, 3], v)
a @ s, a.T @ b, v @ w, t @ t, t @ t[0], t[0, 0] @ t, k.T @ k, (k > 0).T @ (k > 1), none.T @ none
xp.dot(t, t), xp.vdot(z, z), xp.outer(v, i), xp.inner(a, b), xp.tensordot(a, b), xp.vecdot(a, b)
xp.kron(s, a), xp.cross(t, t[0])
xp.einsum('ij,ik,kl', a, b, s), xp.einsum('...ii', t), xp.einsum('ij,ij->i', a, a[:1])
xp.einsum(t, [0, 1, 2], t, [0, 2, 3], [3, 0]), xp.linalg.multi_dot([v[:7], a, s])
xp.take(a, [6, -1, 0], 0), xp.take(v, k, mode='wrap'), xp.take_along_axis(a, abs(k), 0)
xp.nonzero(k), xp.argwhere(i), xp.flatnonzero(none)
xp.compress([1, 0, 1], a, 0), xp.extract(k > 0, a), xp.delete(a, [0, -2], 0), xp.delete(v, i > 1)
xp.diag(v, 1), xp.diag(a, -2), a.trace(), xp.tril(a, -1), xp.triu(t)
xp.sort(long), xp.sort(gaps), xp.sort(ties), xp.sort(z)
xp.argsort(long), xp.argsort(ties, stable=True), xp.argsort(gaps, stable=True)
xp.sort(a, 0), xp.sort(a), xp.argsort(k, 0, stable=True), xp.sort(a[:, :1], 0), xp.sort(none, 0)
xp.lexsort([v, i])
xp.searchsorted(xp.sort(long), v), xp.searchsorted(xp.sort(ties), 1, 'right')
xp.searchsorted(xp.sort(gaps), gaps, 'right'), xp.searchsorted(xp.sort(z), z)
xp.digitize(a, [1, 0, -1]), xp.isin(k, i)
xp.unique(k, True, True, True), xp.unique(gaps, return_counts=True), xp.unique(none)
xp.unique(k[:, :2] // 3, axis=0, return_counts=True), xp.setdiff1d(i, [1]), xp.intersect1d(k, i)
xp.median(long), xp.median(k, 0), xp.median(holes, 0), xp.nanmedian(holes, 0, keepdims=True)
xp.percentile(long, [0, 12.5, 100]), xp.quantile(b, 0.3, 1), xp.nanquantile(holes, [0.2, 0.5], 0)
[xp.quantile(t, [0.1, 0.5], (1, 2), method=m) for m in ('nearest', 'hazen', 'inverted_cdf')]
xp.quantile(k, 1), xp.quantile(k, [0, 1], method='weibull'), xp.var(v, dtype=complex)
xp.histogram(long), xp.histogram(ties, 4, (0, 2)), xp.histogram(v, [-1, 0, 2], None, True, w)
xp.bincount(ties), xp.bincount(i, w, minlength=8)
xp.cov(a, rowvar=False), xp.corrcoef(v, w), xp.cov(v, z, fweights=i, aweights=w)
xp.diff(a, 2, 0), xp.diff(i > 1), xp.diff(v, prepend=0), xp.trapezoid(a, dx=2, axis=0)
xp.gradient(a, 0.5), xp.gradient(v, w.cumsum(), edge_order=2)
xp.gradient(gaps, xp.arange(9.0)), xp.gradient(v, (90 - (i + 1).cumsum()).astype('u2'))
xp.gradient(k, 2, [0, 1, 3, 7], edge_order=2), xp.gradient(b, axis=1), xp.gradient(z)
xp.interp(long, w.cumsum() / 5, v, left=9), xp.interp(gaps, [0, 1], [-xp.inf, 0])
xp.interp(w, [0, 1, 2], [xp.inf, xp.inf, 1j]), xp.interp(gaps, [0], [3])
xp.convolve(ties, ties[:70]), xp.convolve(i > 1, i > 3), xp.convolve(h[0], h[:, 0])
xp.convolve(v, [1, 2, 3, 4], 'same'), xp.correlate(z[:4], z, 'full')
xp.fft.fft(a, axis=0), xp.fft.ifft2(b, norm='ortho'), xp.fft.rfftn(t), xp.fft.irfft2(a, (6, 5))
xp.fft.fft(long), xp.fft.irfft(long, 300)
xp.fft.rfft(long, 211)
xp.fft.hfft(z), xp.fft.ihfft(v), xp.fft.fftshift(a), xp.fft.fftfreq(5, 0.1), xp.fft.rfftfreq(6)
xp.linalg.inv(t), xp.linalg.solve(s, a.T), xp.linalg.det(s), xp.linalg.slogdet(t)
xp.linalg.cholesky(s @ s.T), xp.linalg.eigvalsh(s), abs(xp.linalg.eigh(s)[1]), xp.linalg.eigvals(s)
xp.linalg.qr(t), xp.linalg.qr(a, 'complete'), abs(xp.linalg.qr(b, 'r'))
[abs(part) for part in xp.linalg.svd(a, full_matrices=False)], xp.linalg.svdvals(a.T)
xp.linalg.lstsq(a, v[:7]), xp.linalg.lstsq(a * [1, 1, 0, 1], b)
xp.linalg.pinv(a), xp.linalg.matrix_rank(a * [1, 1, 0, 1]), xp.linalg.matrix_power(s, -3)
xp.linalg.pinv(s, hermitian=True), xp.isposinf(gaps), xp.isneginf(-gaps), xp.isposinf(k)
xp.linalg.norm(a), xp.linalg.norm(b, 1, 0), xp.linalg.norm(a, 2), xp.linalg.norm(z, 3)
xp.linalg.norm(t, -xp.inf, (2, 0), True), xp.linalg.cond(s)
[xp.linalg.cond(t * [[[n]] for n in (1, 0, 1, 0, 2)], p) for p in (None, -2, 1, 'fro')]
""".strip().splitlines()


def uneven(x, mesh):
    """Cut by rows into unequal blocks, of which the second is empty."""
    sizes = [len(x) // 4, 0, *map(len, np.array_split(range(len(x) - len(x) // 4), mesh.size - 2))]
    sharding = mrt.NamedSharding(mesh, mrt.P(mesh.axis_names))
    return mnp.asarray(mrt.device_put(x, sharding, sizes={0: sizes}))


def tiled(x, mesh):
    """Cut by two mesh axes, in the opposite order to the mesh's."""
    spec = mrt.P(*mesh.axis_names[::-1]) if x.ndim > 1 else mrt.P(mesh.axis_names[::-1])
    return mnp.asarray(x, device=mrt.NamedSharding(mesh, spec))


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert type(found) is mnp.ndarray
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for shard in found.addressable_shards:
        assert shard.data.shape == expected[shard.index].shape
    values = np.asarray(found) if found.is_fully_addressable else mrt.process_allgather(found)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(values, expected)
    else:
        tolerance = min(300 * float(ml_dtypes.finfo(expected.dtype).eps), 0.004)
        wide = np.result_type(expected.dtype, np.float64)
        scale = np.abs(expected.astype(wide)).max(initial=1, where=np.isfinite(expected))
        np.testing.assert_allclose(
            values.astype(wide), expected.astype(wide), rtol=0, atol=tolerance * scale
        )


def check(case, place, mesh, xp=mnp):
    with warnings.catch_warnings(action="ignore"):
        expected = eval(case, {"xp": np, **VALUES})
    with mrt.set_mesh(mesh), mrt.transfer_guard("disallow"):
        placed = {name: place(x, mesh) for name, x in VALUES.items()}
        found = eval(case, {"xp": xp, **placed})
    assert_same(found, expected)
