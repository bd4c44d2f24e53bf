import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from demo import files, main
from kvlog import LogManager


def counted(output):
    return {name: int(n) for name, n in re.findall(r"^  (sent|lost|wrong) +(\d+)", output, re.M)}


def test_odd_files_arrive_whole_and_nothing_is_left_behind(tmp_path):
    odd = {"empty": b"", "binary": bytes(range(256)) * 20, "unended": b"same\r\nsame\r\n\nend"}
    for name, data in odd.items():
        (tmp_path / name).write_bytes(data)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    output = subprocess.check_output(
        [sys.executable, "-m", "demo", *(tmp_path / name for name in odd)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "TMPDIR": str(scratch)},
        text=True,
    )
    assert "forks the other 3 while it writes" in output
    assert "Confirmed: 7 + 6 + 6 + 6." in output
    assert "killed with SIGKILL after 12 messages" in output
    assert counted(output) == {"sent": 25, "lost": 0, "wrong": 0}
    assert list(scratch.iterdir()) == []


def test_a_difference_fails_it_and_other_logs_are_spared(tmp_path, folder, monkeypatch, capsys):
    def with_one_changed(*arguments, read=main._read_the_rest):
        *others, last = read(*arguments)
        return [*others, last + b"!"]

    monkeypatch.setattr(main, "_read_the_rest", with_one_changed)
    (tmp_path / "file").write_bytes(b"line\n" * 40)
    with LogManager(folder) as manager:
        manager.open_log("mine")
        assert main.main([str(tmp_path / "file"), "--location", str(folder)]) == 1
        assert manager.log_names() == ["mine"]
    output = capsys.readouterr().out
    assert "FAILED" in output
    assert counted(output)["wrong"] == 1


def test_equal_lines_do_not_stand_in_for_each_other(tmp_path):
    (tmp_path / "file").write_bytes(b"same\nsame\n")
    first, _ = files.numbered(0, 0, [b"same", b"same"])
    found = files.compare([tmp_path / "file"], [first, first])
    assert (found.lost, found.repeated, found.wrong, found.ok) == (1, 1, 0, False)


@pytest.mark.parametrize(("name", "cause"), [("missing", "not a file"), ("empty", "two lines")])
def test_unusable_input(tmp_path, capsys, name, cause):
    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit, match="2"):
        main.main([str(tmp_path / name)])
    assert cause in capsys.readouterr().err


def test_the_default_input_is_the_standard_library_alone():
    paths = files.standard_library()
    assert {Path(os.__file__), Path(re.__file__)} <= set(paths)
    assert not any("site-packages" in path.parts for path in paths)
