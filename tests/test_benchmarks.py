import itertools

import pytest

from benchmarks import report, throughput
from benchmarks.data import ReadBackError, check_interleaved
from benchmarks.harness import Case, Run, run_case
from benchmarks.results import BARE, RATE, Result, Target
from benchmarks.stores import Kvlog

RESULT = Result(
    "case",
    "A case",
    [Target(3, ("slow", "fast")), Target(3, ("slow",))],
    {RATE: {"kvlog": [30, 60, 900], "slow": [10, 20, 99], "fast": [30, 30, 30], BARE: [999] * 3}},
)


@pytest.fixture(autouse=True)
def _leave_the_disk_alone(monkeypatch):
    monkeypatch.setattr(Run, "settle", lambda run: None)


@pytest.mark.parametrize(
    ("target", "value", "peer", "met"),
    [
        (Target(3, ("slow", "fast")), 2, "fast", False),
        (Target(3, ("slow",)), 3, "slow", True),
        (Target(2.5, ("slow", "fast"), under=True), 3, "slow", False),
        (Target(61, under=True), 60, None, True),
        (Target(60, under=True), 60, None, False),
    ],
)
def test_a_target_compares_with_the_best_peer(target, value, peer, met):
    verdict = RESULT.judge(target)
    assert (verdict.value, verdict.peer, verdict.met) == (value, peer, met)


def test_a_ratio_pairs_the_figures_of_one_round():
    drifting = Result("case", "A case", [], {RATE: {"kvlog": [2, 4, 4], "peer": [1, 1, 4]}})
    assert drifting.judge(Target(1, ("peer",))).value == 2


def test_the_best_rival_is_neither_kvlog_nor_the_bare_loop():
    verdict = RESULT.against_best_rival()[RATE]
    assert (verdict.peer, verdict.rounds) == ("fast", [1, 2, 30])


def test_targets_are_printed_as_met_or_missed():
    rows = report.targets([RESULT]).splitlines()[2:]
    assert [row.split("|")[-2].strip() for row in rows] == ["**missed**", "met"]


def test_contenders_take_turns_and_leave_nothing(tmp_path):
    turn = itertools.count()

    def contender(run):
        (run.folder / "data").touch(exist_ok=False)
        return next(turn)

    case = Case("case", "A case", dict.fromkeys("abc", contender))
    result = run_case(case, tmp_path, rounds=3, quick=True)
    assert result.samples == {RATE: {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("measure", [throughput.write, throughput.scan])
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda batch: batch[:-1], "message 4 is missing"),
        (lambda batch: [*batch, b""], "message 5 is extra"),
        (lambda batch: batch[::-1], "message 0 is different"),
        (lambda batch: [*batch[:2], bytes(100), *batch[3:]], "message 2 is different"),
    ],
)
def test_a_run_fails_if_other_data_reads_back(tmp_path, measure, spoil, complaint):
    class Faulty(Kvlog):
        def write_batches(self, batches):
            super().write_batches(map(spoil, batches))

    contenders = {"sound": measure(Kvlog, 5, batch=5), "faulty": measure(Faulty, 5, batch=5)}
    with pytest.raises(ReadBackError, match=complaint) as raised:
        run_case(Case("case", "A case", contenders), tmp_path, rounds=1, quick=False)
    assert raised.value.__notes__ == ["in case case, contender faulty"]


@pytest.mark.parametrize("read", ["ba12", "a12", "a1b22", "a1b2x"])
def test_writers_may_interleave_but_each_keeps_its_order(read):
    check_interleaved("a12b", ["ab", "12"])
    with pytest.raises(ReadBackError):
        check_interleaved(read, ["ab", "12"])


def test_only_the_marked_part_of_the_page_is_replaced():
    page = f"before\n{report.BEGIN}\nold\n{report.END}\nafter\n"
    expected = f"before\n{report.BEGIN}\n\nnew\n\n{report.END}\nafter\n"
    assert report.replace_part(page, "new") == expected
    with pytest.raises(ValueError, match="the page needs"):
        report.replace_part("no markers", "new")
