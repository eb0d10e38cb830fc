"""The measurements of one run, and their JSON file."""

import dataclasses
import json
from pathlib import Path
from typing import Self

from benchmarks.cases import OUT_OF_TIME, Case, Measurement


def _pooled(old: Measurement, new: Measurement) -> Measurement:
    if failures := [each for each in (old, new) if not each.seconds and each.note != OUT_OF_TIME]:
        return failures[0]
    samples = old.samples + new.samples
    return dataclasses.replace(old, samples=samples, note="" if samples else OUT_OF_TIME)


@dataclasses.dataclass
class Results:
    machine: str
    sections: list[str]
    measurements: dict[tuple[str, Case], Measurement] = dataclasses.field(default_factory=dict)

    def add(self, measurement: Measurement) -> None:
        """The samples of several rounds are pooled. A wrong answer or a failure always stays."""
        key = measurement.contestant, measurement.case
        old = self.measurements.get(key)
        self.measurements[key] = _pooled(old, measurement) if old else measurement

    def seconds(self, contestant: str, case: Case) -> float | None:
        measurement = self.measurements.get((contestant, case))
        return measurement.seconds if measurement else None

    def fastest(self, contestants: tuple[str, ...], case: Case) -> tuple[float, str] | None:
        """The best time among those of `contestants` that have one, and whose it is."""
        times = [(time, name) for name in contestants if (time := self.seconds(name, case))]
        return min(times, default=None)

    def save(self, path: Path) -> None:
        rows = [
            dataclasses.asdict(measurement) | {"median": measurement.seconds}
            for measurement in self.measurements.values()
        ]
        document = {"machine": self.machine, "sections": self.sections, "measurements": rows}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        document = json.loads(path.read_text())
        results = cls(document["machine"], document["sections"])
        for row in document["measurements"]:
            case, samples = Case(**row["case"]), tuple(row["samples"])
            results.add(Measurement(row["contestant"], case, samples, row["wrong"], row["note"]))
        return results
