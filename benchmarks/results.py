"""Samples, and what they say about the targets."""

import math
from collections.abc import Iterable, Iterator
from statistics import median, quantiles

import attrs

RATE = "messages/s"
WRITES = "written/s"
READS = "read/s"
BARE = "bare loop"
OTHER_TREE = ", other tree"
"""Ends the name of a contender that runs on another tree's kvlog."""
_MEASURE_WORDS = {RATE: "", WRITES: "write", READS: "read"}


def is_kvlog(contender: str) -> bool:
    return contender.partition(", ")[0] == "kvlog"


def is_rate(measure: str) -> bool:
    """More of a rate is better. Every other measure is a cost."""
    return measure.endswith("/s")


def speedups(measure: str, ours: list[float], theirs: list[float]) -> list[float]:
    """One for each round. More is better, for a cost too."""
    pairs = zip(ours, theirs, strict=True) if is_rate(measure) else zip(theirs, ours, strict=True)
    return [above / below if below else math.inf if above else 1.0 for above, below in pairs]


def percentiles(seconds: Iterable[float], prefix: str = "") -> dict[str, float]:
    cuts = quantiles(seconds, n=100, method="inclusive")
    return {f"{prefix}p50 ms": 1000 * cuts[49], f"{prefix}p99 ms": 1000 * cuts[98]}


@attrs.frozen
class Target:
    """`subject` reaches `bound` times the best of `peers`; without peers, `bound` itself."""

    bound: float
    peers: tuple[str, ...] = ()
    subject: str = "kvlog"
    measure: str = RATE
    under: bool = False
    """The measure is a cost, and must stay under the bound."""
    otherwise: "Target | None" = None
    """Meeting this one is enough too."""


@attrs.frozen
class Verdict:
    value: float
    """The median of `rounds`."""
    rounds: list[float]
    """The subject's figure in each round, over the peer's in that round if there is one."""
    peer: str | None
    met: bool


@attrs.frozen
class Comparison:
    case: str
    label: str
    measure: str
    figure: float
    rivals: dict[str, float]
    """Their medians, the best first."""
    rounds: list[float]
    """kvlog's speed over the best rival's in each, so more is better for a time too."""

    @property
    def best(self) -> str:
        return next(iter(self.rivals))

    @property
    def speedup(self) -> float:
        return median(self.rounds)


@attrs.frozen
class Result:
    name: str
    title: str
    targets: list[Target]
    samples: dict[str, dict[str, list[float]]]
    """By measure and contender, one for each round."""

    def judge(self, target: Target) -> Verdict:
        samples = self.samples[target.measure]
        rounds = samples[target.subject]
        peer = None
        if target.peers:
            best = min if target.under else max
            peer = best(target.peers, key=lambda name: median(samples[name]))
            rounds = [ours / theirs for ours, theirs in zip(rounds, samples[peer], strict=True)]
        value = median(rounds)
        met = value < target.bound if target.under else value >= target.bound
        return Verdict(value, rounds, peer, met)

    @property
    def rounds(self) -> int:
        return max(len(values) for each in self.samples.values() for values in each.values())

    def comparisons(self) -> Iterator[Comparison]:
        """One for each figure of kvlog's that a rival has for the same work.

        A contender is named "library" or "library, variant". The same variant is the same work.
        """
        for measure, samples in self.samples.items():
            by_variant = {}
            for name, values in samples.items():
                library, _, variant = name.partition(", ")
                if library != BARE:
                    by_variant.setdefault(variant, {})[library] = values
            for variant, libraries in by_variant.items():
                if (ours := libraries.pop("kvlog", None)) and libraries:
                    yield self._compare(measure, variant, ours, libraries)

    def _compare(
        self, measure: str, variant: str, ours: list[float], rivals: dict[str, list[float]]
    ) -> Comparison:
        ranked = sorted(rivals, key=lambda name: median(rivals[name]), reverse=is_rate(measure))
        words = _MEASURE_WORDS.get(measure, measure.removesuffix(" ms"))
        details = ", ".join(filter(None, (variant, words)))
        return Comparison(
            self.name,
            f"{self.title} ({details})" if details else self.title,
            measure,
            median(ours),
            {name: median(rivals[name]) for name in ranked},
            speedups(measure, ours, rivals[ranked[0]]),
        )
