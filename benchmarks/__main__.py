"""Run minirt and its peers in turn, check every answer, and compare their times."""

import argparse
import re
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks import alternation, machine, plot, report, runner
from benchmarks.cases import OUT_OF_TIME
from benchmarks.contestants import CONTESTANTS
from benchmarks.results import Results
from benchmarks.sections import ALTERNATING, Section, sections


def _some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        given = [] if text == "none" else text.split(",")
        if unknown := [name for name in given if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return given

    return names


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names, peers = parser.add_argument, list(sections()), list(CONTESTANTS)[1:]
    add("--only", type=_some_of(names), default=names, help=f"some of {','.join(names)}")
    add("--peers", type=_some_of(peers), default=peers, help=f"none, or some of {','.join(peers)}")
    add("--match", type=re.compile, default="", help="only the rows whose name has this regex")
    add("--quick", action="store_true", help="a smoke run: one short sample, small collectives")
    add("--seconds", type=float, default=0.03, help="the length of a sample (%(default)s)")
    add("--repeats", type=int, default=5, help="samples for each median (%(default)s)")
    add("--rounds", type=int, default=1, help="runs of everything, whose samples are pooled (1)")
    add("--patience", type=float, default=25, help="seconds for MPI on too few cores (%(default)s)")
    add("--json", type=Path, default="build/benchmark.json", help="where to save (%(default)s)")
    add("--plot", type=Path, default="build/benchmark.png", help="where to draw (%(default)s)")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--load", type=Path, metavar="JSON", help="report a saved run, and measure nothing")
    options = parser.parse_args(argv)
    if min(options.seconds, options.repeats, options.rounds, options.patience) <= 0:
        parser.error("--seconds, --repeats, --rounds and --patience must be above 0")
    if options.load and not options.load.is_file():
        parser.error(f"there is no file {options.load}")
    return options


def _alternate(
    section: Section, options: argparse.Namespace, settings: runner.Settings, results: Results
) -> None:
    """The peer always runs, as its answer is the right one."""
    cases = [case for case in section if options.match.search(str(case))]
    for measurements in alternation.run(next(iter(section.values())), cases, settings):
        own, peer = measurements
        outcome = f"{peer.seconds / own.seconds:.2f}x" if own.seconds and peer.seconds else own.note
        print(f"{own.case}: {outcome or 'WRONG'}", file=sys.stderr)
        for measurement in measurements:
            results.add(measurement)
        results.save(options.json)


def _measure(options: argparse.Namespace) -> Results:
    settings = runner.Settings(options.seconds, options.repeats, options.patience)
    if options.quick:
        settings = runner.Settings(0.002, 1, options.patience)
    jobs = (
        runner.jobs(
            (name, case)
            for section in options.only
            if section not in ALTERNATING
            for case, names in sections(options.quick)[section].items()
            for name in names
            if name in ("minirt", *options.peers) and options.match.search(str(case))
        )
        * options.rounds
    )
    results = Results(machine.describe(), options.only)
    for section in [name for name in options.only if name in ALTERNATING] * options.rounds:
        _alternate(ALTERNATING[section], options, settings, results)
    for number, job in enumerate(jobs, 1):
        what = f"{job.contestant} on {job.cases[0].devices}, {len(job.cases)} case(s)"
        print(f"[{number}/{len(jobs)}] {what}: ", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        measurements = runner.run(job, settings)
        print(f"{time.perf_counter() - start:.1f} s {measurements[-1].note}", file=sys.stderr)
        for measurement in measurements:
            results.add(measurement)
        results.save(options.json)
    return results


def main(argv: list[str] | None = None) -> int:
    """The status is 1 if an answer was wrong or a contestant failed. A missed target is not."""
    options = _parse(argv)
    results = Results.load(options.load) if options.load else _measure(options)
    if options.markdown:
        print(report.markdown(results))
    else:
        report.show(results)
    if plot.has_figures(results):
        plot.draw(results, options.plot)
    return any(
        measurement.seconds is None and measurement.note != OUT_OF_TIME
        for measurement in results.measurements.values()
    )


if __name__ == "__main__":
    sys.exit(main())
