"""The samples of a run, which a file keeps so that the run can be made in parts."""

import json
from pathlib import Path
from typing import Self

import attrs

from benchmarks.harness import Case, Unavailable
from benchmarks.results import Result


@attrs.define
class SavedRun:
    machine: str
    quick: bool
    samples: dict[str, dict[str, dict[str, list[float]]]] = attrs.Factory(dict)
    """By case, measure and contender."""
    left_out: dict[str, str] = attrs.Factory(dict)
    """The cases that this machine cannot run, and why."""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(**json.loads(path.read_text("utf-8")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} does not hold the benchmark's samples: {error}") from error

    def save(self, path: Path) -> None:
        """In one step, so that an interrupt loses no earlier case."""
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(json.dumps(attrs.asdict(self), indent=1), "utf-8")
        draft.replace(path)

    def record(self, case: Case, outcome: Result | Unavailable) -> None:
        if isinstance(outcome, Result):
            self.samples[case.name] = outcome.samples
            self.left_out.pop(case.name, None)
        elif not self.has(case):
            self.left_out[case.name] = str(outcome)

    def has(self, case: Case) -> bool:
        """Samples do not count if the case has had other contenders since."""
        measures = self.samples.get(case.name, {}).values()
        return bool(measures) and all(list(each) == list(case.contenders) for each in measures)

    def results(self, cases: list[Case]) -> list[Result]:
        return [
            Result(case.name, case.title, case.targets, self.samples[case.name])
            for case in cases
            if self.has(case)
        ]

    def notes(self) -> list[str]:
        return [f"`{name}` was left out: {reason}." for name, reason in self.left_out.items()]
