"""Samples, and what they say about the targets."""

from statistics import median, quantiles

import attrs

RATE = "messages/s"
WRITES = "written/s"
READS = "read/s"
BARE = "bare loop"


def percentiles(seconds, prefix=""):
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


@attrs.frozen
class Verdict:
    value: float
    """The median of `rounds`."""
    rounds: list[float]
    """The subject's figure in each round, over the peer's in that round if there is one."""
    peer: str | None
    met: bool


@attrs.frozen
class Result:
    name: str
    title: str
    targets: list[Target]
    samples: dict[str, dict[str, list[float]]]
    """By measure and contender, one for each round."""

    def judge(self, target):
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

    def against_best_rival(self):
        """A verdict for each rate that a rival has too, whether or not a target names it."""
        return {
            measure: self.judge(Target(1, rivals, measure=measure))
            for measure, samples in self.samples.items()
            if (rivals := tuple(n for n in samples if n != BARE and not n.startswith("kvlog")))
        }
