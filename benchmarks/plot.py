"""The README's plot: all-reduce against size and against the device count, and a launch."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.cases import Case, bytes_text
from benchmarks.report import time_text
from benchmarks.results import Results
from benchmarks.sections import DEVICE_COUNTS, LAUNCHES, SIZES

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


def _launch_bars(axes: Axes, results: Results) -> None:
    cases = [Case(work, devices, 8) for work in LAUNCHES for devices in (2, 8)]
    for shift, name in ((-0.2, "minirt"), (0.2, "jax")):
        for row, case in enumerate(cases):
            if time := results.seconds(name, case):
                bar = axes.barh(row + shift, time * 1e6, 0.4, color=_STYLES[name][0])
                axes.bar_label(bar, [time_text(time)], padding=3, fontsize=9)
    labels = [f"{case.work.replace('_', ' ')}\n{case.devices} devices" for case in cases]
    axes.set_yticks(range(len(cases)), labels)
    axes.set(xticks=[], title="Launching x + 1")
    axes.margins(x=0.25)
    axes.invert_yaxis()


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    by_size, by_devices, launches = figure.subplots(1, 3, width_ratios=[5, 4, 3])
    sizes = {size: Case("all_reduce", 2, size) for size in SIZES}
    _curves(by_size, results, sizes, list(map(bytes_text, sizes)))
    by_size.set(title="All-reduce on 2 devices", ylabel="time (lower is better)")
    if by_size.lines:
        by_size.legend(frameon=False)
    counts = {count: Case("all_reduce", count, 8) for count in DEVICE_COUNTS}
    _curves(by_devices, results, counts, list(map(str, counts)))
    by_devices.set(title="All-reduce of 8 bytes", xlabel="devices")
    _launch_bars(launches, results)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(results.machine, fontsize=8, color="#555555")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
