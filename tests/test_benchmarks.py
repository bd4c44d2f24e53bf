import itertools
import json
import shutil
import subprocess
import sys

import pytest

from benchmarks import (
    followers,
    harness,
    machine,
    page,
    report,
    service,
    slow_disk,
    throughput,
    trees,
    workers,
)
from benchmarks.data import ReadBackError, check_interleaved
from benchmarks.harness import Case, Run, Unavailable, run_case
from benchmarks.results import BARE, OTHER_TREE, RATE, Result, Target, is_kvlog
from benchmarks.saved import SavedRun
from benchmarks.stores import Kvlog

RESULT = Result(
    "case",
    "A case",
    [Target(3, ("slow", "fast")), Target(3, ("slow",))],
    {RATE: {"kvlog": [30, 60, 900], "slow": [10, 20, 99], "fast": [30, 30, 30], BARE: [999] * 3}},
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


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
    [comparison] = RESULT.comparisons()
    assert (list(comparison.rivals), comparison.rounds) == (["fast", "slow"], [1, 2, 30])


def test_a_time_is_compared_with_the_shortest_of_the_same_variant():
    times = {"kvlog, big": [4], "a, big": [8], "b, big": [2], "a, small": [1]}
    [comparison] = Result("case", "A case", [], {"p99 ms": times}).comparisons()
    assert (comparison.label, comparison.best, comparison.speedup) == (
        "A case (big, p99)",
        "b",
        0.5,
    )


def last_column(table):
    return [row.split("|")[-2].strip() for row in table.splitlines()[2:]]


def test_either_way_meets_a_target_that_has_two():
    targets = [Target(100, otherwise=Target(3, (peer,))) for peer in ("slow", "fast")]
    result = Result("case", "A case", targets, RESULT.samples)
    assert last_column(report.targets([result])) == ["met", "**missed**"]


def test_against_another_tree_a_higher_rate_and_a_lower_cost_are_gains():
    def pair(ours, theirs):
        return {"kvlog": ours, f"kvlog{OTHER_TREE}": theirs}

    samples = {RATE: pair([2], [1]), "ms": pair([2], [1]), "MB": pair([2, 2, 0], [1, 1, 1])}
    table = report.against_other_tree([Result("case", "A case", [], samples)])
    assert last_column(table) == ["met", "**missed**", "missed, but not in every round"]


def test_targets_are_printed_as_met_or_missed():
    assert last_column(report.targets([RESULT])) == ["**missed**", "met"]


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


def test_a_slow_case_stops_after_its_least_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "CASE_SECONDS", 0)
    case = Case("case", "A case", {"kvlog": lambda run: 1})
    assert run_case(case, tmp_path, quick=False).rounds == case.least_rounds < case.most_rounds


A1, A2, B1 = (b"1", "a", ()), (b"2", "a", ()), (b"3", "b", ())


@pytest.mark.parametrize(
    "handled",
    [[[A1], [B1]], [[A1, A2, A2], [B1]], [[A2, A1], [B1]], [[A1], [A2, B1]]],
    ids=["lost", "repeated", "reordered", "split"],
)
def test_a_service_fails_unless_each_key_arrives_once_in_order_at_one_worker(handled):
    service.check_delivery([[A1, B1, A2]], [[A1, A2], [B1]])
    with pytest.raises(ReadBackError):
        service.check_delivery([[A1, B1, A2]], handled)


@pytest.mark.parametrize("opener", [service.KvlogService, service.SqliteService])
def test_the_paced_service_reports_both_delays(tmp_path, monkeypatch, opener):
    monkeypatch.setattr(service, "PRODUCERS", 2)
    figures = service.service(opener, 0.5, rate=200)(Run(tmp_path, False, tmp_path))
    assert set(figures) == {measure for case, measure in page.HEADLINES if case == "service-paced"}
    assert min(figures.values()) > 0


@on_linux
@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
@pytest.mark.parametrize("opener", [service.KvlogService, service.SqliteService])
def test_a_slow_disk_holds_a_producer_under_one_event_a_millisecond(tmp_path, monkeypatch, opener):
    monkeypatch.setattr(service, "PRODUCERS", 1)
    with slow_disk.library(tmp_path) as library:
        assert 0 < service.service(opener, 1)(Run(tmp_path, False, tmp_path, library)) < 1000


def test_without_a_compiler_there_is_no_slow_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="C compiler"), slow_disk.library(tmp_path):
        pass


@pytest.mark.parametrize("name", ["KvlogJobs", "HueyJobs"])
def test_each_durable_job_runs_once(tmp_path, name):
    queues = pytest.importorskip("benchmarks.queues", reason="it needs the bench extra")
    assert queues.durable_jobs(getattr(queues, name), 20)(Run(tmp_path, False, tmp_path)) > 0


@on_linux
@pytest.mark.parametrize(
    ("case", "contender"),
    [
        ("jobs-lanes", workers.empty_jobs(4, 100)),
        ("jobs-waiting", workers.beside_waiting(100, 100)),
        ("large-lanes", workers.large_messages(2, 2, 1000)),
        ("follow", followers.following(5, 1000, 0.2)),
    ],
)
def test_a_reader_case_gives_the_figures_that_the_page_names(tmp_path, case, contender):
    named = {m[2] for text in page.OWN_FIGURES for m in page._FIGURE.finditer(text) if m[1] == case}
    assert set(contender(Run(tmp_path, False, tmp_path))) == named


def test_saved_samples_count_until_the_case_has_other_contenders(tmp_path):
    case = Case("case", "A case", dict.fromkeys(RESULT.samples[RATE]), RESULT.targets)
    saved = SavedRun("a machine", quick=False)
    saved.record(case, RESULT)
    saved.record(case, Unavailable("no server"))
    saved.save(tmp_path / "samples")
    loaded = SavedRun.load(tmp_path / "samples")
    assert (loaded.results([case]), loaded.notes()) == ([RESULT], [])
    assert loaded.results([Case("case", "A case", {"kvlog": None})]) == []


def test_the_page_lists_the_worst_loss_of_each_kind_and_no_target():
    def loss(case, title, times):
        return Result(case, title, [], {RATE: {"kvlog": [1], "rival": [times]}})

    results = [RESULT, loss("64k", "Bad", 2), loss("other", "Other", 3), loss("16m", "Worse", 4)]
    parts = page.parts(results, "A machine.", [])
    losses = " ".join(parts[page.PERFORMANCE].partition("\n- ")[2].split())
    assert losses == (
        f"Worse: rival is 4{report.TIMES} as fast. {page.ADVICE['16m']} "
        f"- Other: rival is 3{report.TIMES} as fast."
    )
    assert all(f"| {each.title} " in parts[page.BENCHMARKS] for each in results)
    assert "missed" not in "".join(parts.values())


def test_only_the_marked_part_of_the_page_is_replaced():
    text = f"before\n{page.BEGIN}\nold\n{page.END}\nafter\n"
    assert page.replace_part(text, "new") == f"before\n{page.BEGIN}\n\nnew\n\n{page.END}\nafter\n"
    with pytest.raises(ValueError, match="the page needs"):
        page.replace_part("no markers", "new")


@pytest.mark.parametrize("name", page.PAGES)
def test_the_pages_have_a_place_for_the_results(name):
    assert "the results" in page.replace_part((trees.THIS / name).read_text(), "the results")


@pytest.fixture
def bench(tmp_path):
    """Runs the command, which needs the rivals and a disk."""
    cases = pytest.importorskip("benchmarks.cases", reason="it needs the bench extra").CASES
    if sys.platform != "linux" or machine.file_system(tmp_path) == "tmpfs":
        pytest.skip("it needs Linux, and temporary files on a disk")

    def bench(*arguments):
        command = [sys.executable, "-m", "benchmarks", "--quick", "--folder", tmp_path, *arguments]
        return subprocess.run(command, cwd=trees.THIS, capture_output=True, text=True)

    bench.cases = cases
    return bench


def test_the_pages_name_only_cases_and_contenders_that_exist(bench):
    known = {(case.name, name) for case in bench.cases for name in case.contenders}
    named = {
        (m[1], m[3] or "kvlog") for text in page.OWN_FIGURES for m in page._FIGURE.finditer(text)
    }
    assert named - known == set()
    assert {case for case, _ in page.HEADLINES} <= {case for case, name in known if is_kvlog(name)}
    assert set(page.README_HEADLINES) <= set(page.HEADLINES)
    assert set(page.ADVICE) <= {case for case, _ in known}


def test_parts_add_up_in_one_file_and_writing_needs_them_all(bench, tmp_path):
    samples = tmp_path / "samples.json"
    for name in ("disk", "loop"):
        assert bench("--samples", samples, "--only", name).returncode == 0
    assert list(json.loads(samples.read_text())["samples"]) == ["disk", "loop"]
    refused = bench("--samples", samples, "--only", "scan", "--write", tmp_path)
    assert "lacks service service-forked service-paced" in refused.stderr


def test_another_tree_runs_its_own_code_in_child_processes_too(bench, tmp_path):
    other, pids = tmp_path / "other", tmp_path / "pids"
    for package in trees.packages_in(trees.THIS):
        shutil.copytree(package, other / package.name)
    with open(other / "kvlog" / "__init__.py", "a") as source:
        source.write(f"import os\nprint(os.getpid(), file=open({str(pids)!r}, 'a'), flush=True)\n")
        source.write("Log.consumer = None\n")
    done = bench("--against", other, "--only", "two-batch", "poll")
    assert done.returncode == 0, done.stderr
    assert f"the other is {other} (not compiled)" in done.stdout
    assert done.stdout.count("| `two-batch` |") == 2
    assert "`poll` was left out: the other tree fails with TypeError" in done.stdout
    assert (
        len(set(pids.read_text().split())) == 1 + 1 + 2
    )  # the tree's, and those of two contenders
