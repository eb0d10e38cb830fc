"""Draw which devices hold which block of an array, in a terminal or as HTML."""

import collections
import dataclasses
import html
import itertools
import math

import numpy as np

from minirt.arrays.view import View
from minirt.errors import ArgumentTypeError
from minirt.sharding.partition import edges

_COLOURS = ["#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99", "#8dd3c7", "#d9d9d9"]
_MOST_ROWS, _MOST_COLUMNS, _MOST_IDS = 32, 8, 8


@dataclasses.dataclass(frozen=True)
class _Tile:
    devices: str
    index: str
    colour: str


def _picture(array: View) -> tuple[str, list[list[_Tile]]]:
    """A title, and rows of tiles. The last dimension goes across, and all others go down."""
    tiling, lengths = array.array_type.tiling, array.block_lengths()
    holders = collections.defaultdict(list)
    for block, device_id in zip(tiling.blocks, tiling.mesh.flat_ids, strict=True):
        holders[block].append(device_id)
    spans = [[f"{a}:{b}" for a, b in itertools.pairwise(edges(along))] for along in lengths]

    def tile(block: tuple[int, ...]) -> _Tile:
        ids = holders[block]
        names = ", ".join(map(str, ids[:_MOST_IDS])) + ", ..." * (len(ids) > _MOST_IDS)
        index = ", ".join(map(list.__getitem__, spans, block))
        colour = _COLOURS[tiling.holders[block] % len(_COLOURS)]
        return _Tile(f"device{'s' * (len(ids) > 1)} {names}", f"[{index or '()'}]", colour)

    blocks, width = list(np.ndindex(tiling.counts)), math.prod(tiling.counts[-1:])
    starts = range(0, len(blocks), width)[:_MOST_ROWS]
    rows = [list(map(tile, blocks[at : at + min(width, _MOST_COLUMNS)])) for at in starts]
    hidden = len(blocks) - sum(map(len, rows))
    dtype, spec = array.array_type.dtype, array.array_type.sharding.spec
    title = f"{dtype}{list(map(sum, lengths))} as {spec} on {tiling.mesh}"
    return title + f" ({hidden} more blocks are not shown)" * (hidden > 0), rows


def visualize_sharding(array: View) -> None:
    """Print a picture of the array's blocks, with the devices that hold each."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not isinstance(array, View):
        raise ArgumentTypeError(
            f"visualize_sharding takes an Array, but got a {type(array).__name__}. Use device_put."
        )
    title, rows = _picture(array)
    table = Table(show_header=False, show_lines=True, box=box.SQUARE)
    for _ in rows[0]:
        table.add_column(justify="center", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{t.devices}\n{t.index}", f"black on {t.colour}") for t in row))
    console = Console()
    console.print(Text(title), soft_wrap=True)  # a Text is never read as markup
    console.print(table)


def as_html(array: View) -> str:
    title, rows = _picture(array)
    style = "background:{0.colour};color:black;text-align:center"
    cell = '<td style="' + style + '">{0.devices}<br>{0.index}</td>'
    body = "".join(f"<tr>{''.join(map(cell.format, row))}</tr>" for row in rows)
    return f"<pre>{html.escape(repr(array))}\n{html.escape(title)}</pre><table>{body}</table>"
