"""The results as tables, for a terminal or as Markdown."""

import dataclasses
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from benchmarks import targets
from benchmarks.cases import COLLECTIVES, IN_PIECES, OUT_OF_TIME, Case, Measurement
from benchmarks.results import Results
from benchmarks.sections import Section, sections


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def time_text(seconds: float) -> str:
    for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if seconds >= unit:
            return f"{_figure(seconds / unit)} {name}"
    return f"{_figure(seconds * 1e9)} ns"


def _cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    if measurement.seconds:
        return time_text(measurement.seconds)
    if measurement.wrong:
        return f"{measurement.wrong} WRONG"
    return OUT_OF_TIME if measurement.note == OUT_OF_TIME else "FAILED"


def _outcome(verdict: targets.Verdict) -> str:
    return "met" if verdict.is_met else "MISSED"


def _bandwidths(results: Results, case: Case) -> list[str]:
    """algbw, busbw and the rate of memcpy, in GB/s. The factors are those of nccl-tests."""
    own = results.seconds("minirt", case)
    if not own or case.work not in COLLECTIVES:
        return ["", "", ""]
    others = (case.devices - 1) / case.devices
    factors = {"all_reduce": 2 * others, "halo_exchange": 2} | dict.fromkeys(IN_PIECES, others)
    copy = results.seconds("memcpy", Case("copy", 1, case.size))
    algbw = case.size / own / 1e9
    busbw = algbw * factors.get(case.work, 1)
    return [_figure(algbw), _figure(busbw), _figure(case.size / copy / 1e9) if copy else ""]


def _section_table(results: Results, title: str, section: Section) -> Table:
    section = {case: names for case, names in section.items() if case.work != "copy"}
    entries = [(name, case) for case, names in section.items() for name in names]
    measured = [entry for entry in entries if entry in results.measurements]
    names = list(dict.fromkeys(name for name, _ in measured))
    has_rates = title == "collectives"
    rows = []
    for case in dict.fromkeys(case for _, case in measured):
        verdict = targets.against_fastest_peer(results, case, names)
        row = [str(case), *(_cell(results.measurements.get((name, case))) for name in names)]
        row.append(f"{_figure(verdict.ratio)}x" if verdict else "")
        if has_rates:
            row += [_outcome(verdict) if verdict else "", *_bandwidths(results, case)]
        rows.append(row)
    rates = ["Target 1x", "algbw GB/s", "busbw GB/s", "memcpy GB/s"] * has_rates
    return Table(title, ["Work", *names, "Against the best peer", *rates], rows)


def tables(results: Results) -> Iterator[Table]:
    for name in results.sections:
        yield _section_table(results, name, sections()[name])
    rows = [
        [
            str(verdict.case),
            time_text(verdict.seconds),
            verdict.against,
            time_text(verdict.reference),
            f"{_figure(verdict.ratio)}x",
            f"{verdict.at_least:g}x",
            _outcome(verdict),
        ]
        for verdict in targets.verdicts(results)
    ]
    if rows:
        yield Table("targets", ["Work", "minirt", "Against", "Time", "Ratio", "Target", ""], rows)


def markdown(results: Results) -> str:
    lines = [f"{results.machine}."]
    for table in tables(results):
        title = table.title.upper() if table.title in ("cg", "mpi") else table.title.capitalize()
        rule = ["---", *["---:"] * (len(table.header) - 1)]
        lines += [
            "",
            f"### {title}",
            "",
        ]
        lines += [f"| {' | '.join(row)} |" for row in (table.header, rule, *table.rows)]
    return "\n".join(lines)


def show(results: Results) -> None:
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 200
    console.print(results.machine)
    for table in tables(results):
        drawn = RichTable(title=table.title, title_justify="left", box=box.SIMPLE_HEAD)
        for index, name in enumerate(table.header):
            drawn.add_column(name, justify="right" if index else "left")
        for row in table.rows:
            drawn.add_row(*row)
        console.print(drawn)
