"""A transposed convolution as dense ones, which multiply none of the zeros in its dilated input.

Along an axis that is dilated by `s`, result `q * s + p` of the full convolution meets only every
`s`th tap, from tap `p`. So each phase `p` is a dense convolution with a short kernel. The phases
with equally many taps count as more output features of one convolution.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from minirt.compile import ir

Dense = Callable[[ir.Value, Sequence[tuple[int, int]], ir.Shape], ir.Value]
"""Convolves the undilated input, given a kernel, the padding and the result's shape."""


class _Phases(NamedTuple):
    first: int
    number: int
    taps: int


def by_phases(
    b: ir.Builder,
    x: ir.Value,
    kernel: ir.Value,
    shape: ir.Shape,
    padding: Sequence[Sequence[int]],
    dilations: Sequence[int],
    dense: Dense,
) -> ir.Value:
    """All lengths are constants, and the layouts are those of `Builder.convolution`."""
    *window, given, made = cast(tuple[int, ...], kernel.shape)
    sizes, results = (cast(tuple[int, ...], each[1:-1]) for each in (x.shape, shape))
    rank = len(window)
    starts = [
        divmod(k - 1 - pair[0], s) for k, pair, s in zip(window, padding, dilations, strict=True)
    ]
    counts = [-(-(p + n) // s) for (_, p), n, s in zip(starts, results, dilations, strict=True)]
    most_taps = [-(-k // s) for k, s in zip(window, dilations, strict=True)]
    extra = [t * s - k for t, s, k in zip(most_taps, dilations, window, strict=True)]

    kernel = b.reverse(kernel, range(rank))
    kernel = b.pad(kernel, b.constant(0, x.dtype), (0,) * (rank + 2), (*extra, 0, 0))
    kernel = b.reshape(kernel, (*_interleaved(most_taps, dilations), given, made))
    order = (*range(0, 2 * rank, 2), 2 * rank, *range(1, 2 * rank, 2), 2 * rank + 1)
    kernel = b.transpose(kernel, order)

    def convolved(chosen: Sequence[_Phases]) -> ir.Value:
        """With the axes: image, each `q`, each `p`, and feature."""
        if len(chosen) < rank:
            s = dilations[len(chosen)]
            taps, longer = divmod(window[len(chosen)], s)
            groups = _Phases(0, longer, taps + 1), _Phases(longer, s - longer, taps)
            parts = [convolved([*chosen, group]) for group in groups if group.number]
            return b.concatenate(parts, 1 + rank + len(chosen))
        firsts, numbers, lengths = zip(*chosen, strict=True)
        if not all(lengths):
            return b.full((shape[0], *counts, *numbers, made), 0, x.dtype)
        own = b.slice(kernel, (*(0,) * (rank + 1), *firsts, 0), (*lengths, given, *numbers, made))
        features = math.prod(numbers) * made
        own = b.reshape(b.reverse(own, range(rank)), (*lengths, given, features))
        edges = [
            (taps - 1 - q, q + count - n)
            for taps, (q, _), count, n in zip(lengths, starts, counts, sizes, strict=True)
        ]
        result = dense(own, edges, (shape[0], *counts, features))
        return b.reshape(result, (shape[0], *counts, *numbers, made))

    order = (0, *_interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), 2 * rank + 1)
    full = (shape[0], *(count * s for count, s in zip(counts, dilations, strict=True)), made)
    result = b.reshape(b.transpose(convolved([]), order), full)
    return b.slice(result, (0, *(p for _, p in starts), 0), shape)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
