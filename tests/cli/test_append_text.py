import csv
import gzip
import io
import random

import pytest

from kvlog.cli import append, lines
from tests.cli.verbs import finish, stored

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize(
    "text",
    ["a\n", '{"id": 1}\r\n' * 9, "no line end", "привет мир", "上海的订单\n已付款\n", "😀\n"],
)
def test_wide_text_without_a_mark_is_refused_by_name(cli, folder, file_of, encoding, text):
    data = text.encode(encoding)
    for file in file_of(data), file_of(gzip.compress(data), "input.gz"):
        assert "UTF-16 or UTF-32" in cli("append", folder, "log", file, status=1).complaint
    assert not folder.exists()


def test_so_it_is_on_standard_input(spawn, folder):
    said = finish(spawn("append", folder, "log"), 1, input="ab\ncd\n".encode("utf-16-le"))
    assert "UTF-16 or UTF-32" in said.complaint


@pytest.mark.parametrize(
    "data", [b"hello\0\nworld\0\n", b"./one\0./two\0", b"\0\0\0\0\n", b"\x01\0\x02\0\n\0"]
)
def test_other_lines_with_zero_bytes_are_stored(cli, folder, file_of, data):
    cli("append", folder, "log", file_of(data))
    assert b"\n".join(stored(folder)) == data.removesuffix(b"\n")


@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "separator"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.csv.gz", ",")]
)
def test_a_row_is_one_message(file_of, monkeypatch, name, separator, ending, block_bytes):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", block_bytes)
    choices, rows = random.Random(0), []
    for _ in range(200):
        pieces = ["a", " ", '"', "\n", "\r\n", ",", ";", "\t", "|"]
        fields = ["".join(choices.choices(pieces, k=choices.randrange(5))) for _ in range(3)]
        csv.writer(text := io.StringIO(), delimiter=separator).writerow(fields)
        rows.append(text.getvalue().removesuffix("\r\n").encode())
    data = ending.encode().join([*rows, b""])
    path = str(file_of(gzip.compress(data) if name.endswith(".gz") else data, name))
    runs = lines.runs_of_lines(path, table=lines.is_table(path))
    assert [row for run, _ in runs for row in run] == rows


def test_only_a_quote_at_the_start_of_a_field_in_a_table_joins_lines(cli, folder, file_of):
    data = b'5" nail,1\n2, "a\nb"\n3" nail,3\n'
    assert len(cli("append", folder, "log", file_of(data, "a.csv"), "--ack").records) == 3
    assert stored(folder) == [b'5" nail,1', b'2, "a\nb"', b'3" nail,3']
    cli("append", folder, "text", file_of(data, "a.txt"))
    assert stored(folder, "text") == data.splitlines()


@pytest.mark.parametrize("options", [[], ["--ack"]])
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (b'"open\nmore\n', "never closed"),
        (b'"open\n"next",1\n', "in the middle of a later field"),
        (b'"open\n' + b"more\n" * 50, "a row of over 100 bytes"),
    ],
)
def test_a_stray_quote_is_named_by_its_line(
    cli, folder, file_of, monkeypatch, rest, cause, options
):
    monkeypatch.setattr(append, "MAX_CONTENT_BYTES", 100)
    file = file_of(b'"a\nb",1\n' + rest, "a.csv")
    said = cli("append", folder, "log", file, *options, status=1).complaint
    assert said.startswith("line 3 of")
    assert cause in said
    assert stored(folder) == [b'"a\nb",1']


def test_rows_that_end_in_cr_alone_are_refused_also_beside_a_quoted_lf(cli, folder, file_of):
    file = file_of(b'id,note\r1,"a\nb"\r', "a.csv")
    assert "end in CR alone" in cli("append", folder, "log", file, status=1).complaint
