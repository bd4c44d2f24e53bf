"""The short forms of `make kafka-ledger` and `make kafka-demo`."""

import re
import subprocess
import sys
from pathlib import Path

from tests.kafka import ledger


def test_kills_under_load_lose_and_repeat_nothing(tmp_path):
    records, faults = ledger.run(tmp_path, kills=1, seed=0)
    assert records > 6000
    assert faults == dict.fromkeys(faults, 0)


def test_the_ledger_sees_each_fault():
    stored = [(0, 0, b"p:1"), (0, 1, b"p:0"), (1, 0, b"p:0")]
    faults = ledger.compare(3, stored, [stored[0], (0, 2, b"p:2")], [*stored[1:], (1, 1, b"p:3")])
    assert faults == dict.fromkeys(faults, 1)


def test_the_demo(tmp_path):
    (tmp_path / "odd").write_bytes(b"same\r\nsame\r\n\n" + bytes(range(256)) * 20)
    output = subprocess.check_output(
        [sys.executable, "-m", "demo.kafka", tmp_path / "odd"],
        cwd=Path(__file__).parents[2],
        text=True,
    )
    assert "killed with SIGKILL" in output
    assert (
        re.findall(r"(\d+) read, (\d+) lost, (\d+) stored twice", output) == [("24", "0", "0")] * 2
    )
