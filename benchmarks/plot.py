"""The README's plot: a kernel's all-reduce, and ten array programs in NumPy's style and in JAX."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.array_programs import PROGRAMS
from benchmarks.cases import Case, bytes_text
from benchmarks.report import time_text
from benchmarks.results import Results
from benchmarks.sections import ALTERNATING, ARRAY_PEERS, DEVICE_COUNTS, SIZES

_STYLES = {
    "minirt": ("#d55e00", "o"),
    "jax": ("#0072b2", "s"),
    "numba-mpi": ("#009e73", "^"),
    "mpi4py": ("#888888", "v"),
}


def _curves(axes: Axes, results: Results, cases: dict[int, Case], labels: list[str]) -> None:
    for name, (color, marker) in _STYLES.items():
        points = [(x, time) for x, case in cases.items() if (time := results.seconds(name, case))]
        if points:
            axes.plot(*zip(*points, strict=True), color=color, marker=marker, label=name)
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(list(cases), labels)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _round_time(y)))
    axes.grid(axis="y", alpha=0.3)


def _round_time(seconds: float) -> str:
    figure, unit = time_text(seconds * 1.0001).split()
    return f"{float(figure):g} {unit}"


def _speedups(axes: Axes, results: Results, contestant: str, peers: tuple[str, ...]) -> None:
    for row, name in enumerate(PROGRAMS):
        own, best = (
            results.seconds(contestant, Case(name, 2)),
            results.fastest(peers, Case(name, 2)),
        )
        if own and best:
            bar = axes.barh(row, best[0] / own, color=_STYLES["minirt"][0])
            axes.bar_label(bar, [f"{best[0] / own:.1f}"], padding=3, fontsize=9)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(PROGRAMS)), [name.replace("_", " ") for name in PROGRAMS])
    axes.set(xlabel="times as fast, on 2 devices")
    axes.margins(x=0.1)
    axes.invert_yaxis()


def has_figures(results: Results) -> bool:
    return bool(results.measurements) and not set(results.sections) <= set(ALTERNATING)


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    (by_size, by_devices), (arrays, as_backend) = figure.subplots(2, 2)
    sizes = {size: Case("all_reduce", 2, size) for size in SIZES}
    _curves(by_size, results, sizes, list(map(bytes_text, sizes)))
    by_size.set(title="A kernel's all-reduce on 2 devices", ylabel="time (lower is better)")
    if by_size.lines:
        by_size.legend(frameon=False)
    counts = {count: Case("all_reduce", count, 8) for count in DEVICE_COUNTS}
    _curves(by_devices, results, counts, list(map(str, counts)))
    by_devices.set(title="A kernel's all-reduce of 8 bytes", xlabel="devices")
    _speedups(arrays, results, "minirt", ARRAY_PEERS)
    arrays.set(title="minirt.numpy, against the best of NumPy and JAX")
    _speedups(as_backend, results, "jax-on-minirt", ("jax",))
    as_backend.set(title="JAX on minirt, against JAX on XLA")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(results.machine, fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
