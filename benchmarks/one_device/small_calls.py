"""Everyday calls on 1,000 elements with their results read back, and loops over elements.

Each is text that is compiled into the timing loop, as calling a function around it would take as
long as some of them do.
"""

import textwrap
from typing import Any

import numpy as np

from benchmarks.cases import Trial

_ARRAYS = """
    x + y; x * 2; 1 - x; x / y; x**2; -x; x > y; i % 7; a + a[0]; mask & mask
    xp.add(x, y); xp.sqrt(y); xp.exp(x); xp.sin(x); xp.abs(x); xp.maximum(x, 0); xp.isnan(x)
    xp.where(mask, x, y); xp.clip(x, -1, 1); xp.round(x, 2); xp.interp(x, y, y)
    a.sum(axis=0); xp.mean(a, axis=1); xp.cumsum(x); x.cumprod(); xp.diff(x); xp.bincount(i)
    xp.histogram(x)[0]; xp.percentile(x, [5, 95]); xp.maximum.accumulate(x)
    a.T; x.reshape(25, 40); a.ravel(); a.flatten(); x.copy(); x.astype('f4'); x.repeat(2)
    xp.transpose(a); xp.expand_dims(x, 0); xp.flip(x); xp.asarray(x); xp.diag(a)
    x[1:-1]; x[::2]; a[3]; a[:, 3]; a[1:, :-1]; x[:, None]; x[mask]; x[i]; xp.take(x, i)
    xp.zeros(1000); xp.ones((25, 40)); xp.full(1000, 2.5); xp.zeros_like(x); xp.arange(1000)
    xp.linspace(0, 1, 1000); xp.eye(32); xp.array(x); xp.array([1.0, 2.0, 3.0]); xp.copy(x)
    xp.concatenate([x, y]); xp.stack([x, y]); xp.append(x, 1.0); xp.split(x, 4)[1]; xp.roll(x, 1)
    xp.tile(x, 2); xp.pad(x, 1); xp.meshgrid(a[0], a[1])[0]
    xp.sort(x); x.argsort(); xp.unique(i); xp.searchsorted(y, x); xp.nonzero(mask)[0]
    a @ a[0]; m @ m; xp.outer(a[0], a[1]); xp.einsum('ij,ij->i', a, a); xp.cross(a[0, :3], x[:3])
    xp.linalg.solve(m, m[0]); xp.linalg.inv(m); xp.linalg.eigh(m)[0]; xp.fft.rfft(x)
    rng.random(1000); rng.normal(size=1000); rng.integers(0, 9, 1000); xp.random.rand(1000)
"""
_SCALARS = """
    x.sum(); xp.sum(x); x.mean(); x.max(); xp.std(x); x.argmax(); mask.any(); xp.median(x)
    xp.count_nonzero(mask); xp.allclose(x, y); x @ y; xp.dot(x, y); xp.linalg.norm(x); m.trace()
    x[5]; a[3, 4]; x[5] * y[6] + 1; xp.sqrt(y[5]); len(x); a.shape[1]; x.size
"""
_WRITES = """
    z[5] = 1.5; z[1:-1] = 0; z[:] = x; z[mask] = 0; z[i] = x; z *= 1.0; z[1:] *= 1.0; z.fill(2)
    xp.add(x, y, out=z); xp.copyto(z, x)
"""
_LOOPS = {
    "a recurrence": "for k in range(1, 1000): z[k] = z[k - 1] * 0.5 + x[k]",
    "a running sum": "s = 0.0\nfor k in range(1000): s += x[k]\nz[0] = s",
    "a search": "for k in range(1000):\n  if x[k] > y[k]: z[k] = 1",
    "a histogram": "z[:] = 0\nfor k in i: z[k] += 1",
    "a function of each": "for k, v in enumerate(y): z[k] = xp.sqrt(v) - v**2",
    "rows and columns": "for r in range(25):\n  for c in range(40): z[c] = a[r][c] - 1",
}


def _each(text: str) -> list[str]:
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


READ_BACK, LOOP = ", read back", ", a loop over elements"
STATEMENTS = {
    **{call + READ_BACK: f"result = asarray({call})" for call in _each(_ARRAYS)},
    **{call + READ_BACK: f"result = float({call})" for call in _each(_SCALARS)},
    **{call + READ_BACK: f"{call}; result = float(z[5])" for call in _each(_WRITES)},
    **{name + LOOP: f"{loop}\nresult = asarray(z)" for name, loop in _LOOPS.items()},
}
_TIMED = """
def advance(start, stop, xp=xp, asarray=asarray, rng=rng, x=x, y=y, z=z, i=i, mask=mask, a=a, m=m):
    global latest
    for _ in range(start, stop):
{}
    latest = result
"""


def trial(work: str, xp: Any) -> Trial:
    draw = np.random.default_rng(0)
    x, square = draw.normal(size=1000), draw.normal(size=(32, 32))
    arrays = {
        "x": x,
        "y": np.sort(draw.uniform(1, 2, 1000)),
        "z": np.ones(1000),
        "i": draw.integers(0, 1000, 1000),
        "mask": x > 0,
        "a": x.reshape(25, 40),
        "m": square @ square.T + np.eye(32),
    }

    def compiled() -> dict[str, Any]:
        names = {name: xp.array(value) for name, value in arrays.items()}
        names |= {"xp": xp, "asarray": np.asarray, "rng": xp.random.default_rng(0)}
        exec(_TIMED.format(textwrap.indent(STATEMENTS[work], " " * 8)), names)
        return names

    def answer() -> dict[int, np.ndarray]:
        """Of one call on fresh operands, as the contestants have made different numbers of them."""
        names = compiled()
        xp.random.seed(0)
        names["advance"](0, 1)
        return {0: np.array(names["latest"])}

    return Trial(compiled()["advance"], answer)
