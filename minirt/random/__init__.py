"""Random numbers as in `jax.random`. They work eagerly, in a trace, and in a kernel.

Each element depends only on the key and on its flat index, and so never on the sharding. `offset`
is the index of the first element drawn: with it, a kernel draws its own block of a global array.
"""

from minirt.random.distributions import (
    bernoulli,
    bits,
    fold_in,
    key,
    normal,
    permutation,
    randint,
    split,
    uniform,
)  # fmt: skip

__all__ = [
    "bernoulli", "bits", "fold_in", "key", "normal", "permutation", "randint", "split", "uniform",
]  # fmt: skip

del globals()["distributions"], globals()["drawing"]
