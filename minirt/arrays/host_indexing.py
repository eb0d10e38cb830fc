"""Find the smallest box of an array that an index reads, so that only that is copied."""

import numbers
from typing import Any

from minirt.errors import OutOfRangeError


def bounding_box(key: Any, shape: tuple[int, ...]) -> tuple[list[range], Any]:
    """The box, and the index into it. Only integers and slices narrow it."""
    entries = list(key) if isinstance(key, tuple) else [key]
    box = list(map(range, shape))
    indexed = sum(entry is not None and entry is not ... for entry in entries)
    if indexed > len(shape) or not all(map(_is_basic, entries)) or entries.count(...) > 1:
        return box, key
    dim = 0
    for at, entry in enumerate(entries):
        if entry is None or entry is ...:
            dim += 0 if entry is None else len(shape) - indexed
            continue
        if isinstance(entry, slice):
            chosen = box[dim][entry]
            ends = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
            box[dim], entries[at] = range(ends[0], ends[1] + 1), slice(None, None, chosen.step)
        elif -shape[dim] <= entry < shape[dim]:
            box[dim], entries[at] = range(box[dim][entry], box[dim][entry] + 1), 0
        else:
            raise OutOfRangeError(
                f"Index {entry} is out of bounds for axis {dim} of shape {shape}."
            )
        dim += 1
    return box, tuple(entries)


def _is_basic(entry: Any) -> bool:
    is_integer = isinstance(entry, numbers.Integral) and not isinstance(entry, bool)
    return is_integer or entry is None or entry is ... or isinstance(entry, slice)
