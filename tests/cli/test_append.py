import codecs
import json
import math
import re
import resource
import signal

import pytest

from kvlog import LogManager
from kvlog.cli import append, lines
from kvlog.validation import MAX_CONTENT_BYTES
from tests.cli.verbs import fill, finish, messages_in, stop, stored
from tests.support.logs import numbered
from tests.support.waiting import wait_for

BOM = codecs.BOM_UTF8


@pytest.mark.parametrize("block_bytes", [1, 2, 5, 1 << 20])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\nb\n", [b"a", b"b"]),
        (b"a\r\nb\r\n", [b"a", b"b"]),
        (b"a\nlast", [b"a", b"last"]),
        (b"\n\r\n a \n", [b"", b"", b" a "]),
        (b"a\rb\r\r\nc\r", [b"a\rb\r", b"c\r"]),
        (BOM + b"a\n" + BOM + b"b\n", [b"a", BOM + b"b"]),
        (b"\x00\xff\x1b\x0c\n", [b"\x00\xff\x1b\x0c"]),
        (BOM, []),
        (b"", []),
    ],
)
def test_lines_lose_only_their_endings(file_of, monkeypatch, data, expected, block_bytes):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", block_bytes)
    assert [line for run, _ in lines.runs_of_lines(str(file_of(data))) for line in run] == expected


def test_files_and_standard_input_in_the_order_given(spawn, shared_location, file_of):
    first, last = file_of(BOM + b"1\r\n\r\n2", "first"), file_of(BOM + b"4\n", "last")
    done = finish(spawn("append", shared_location, "log", first, "-", last), input=b"3\n")
    assert (done.out, done.err) == (b"", "")
    assert stored(shared_location) == [b"1", b"", b"2", b"3", b"4"]


def test_a_file_of_many_commits_keeps_its_order(cli, folder, file_of):
    sent = numbered(400_000)
    cli("append", folder, "log", file_of(b"\n".join(sent)))
    assert stored(folder) == sent


def test_key_and_shape(cli, folder, file_of):
    file = file_of(b"a\nb\n")
    cli("append", folder, "log", file, "--key", "clé", "--partitions", 4, "--buckets", 2)
    a, b = messages_in(folder)
    assert a.key == b.key == "clé".encode()
    assert (a.partition, a.bucket + b.bucket) == (b.partition, 1)
    cli("append", folder, "log", file)
    refusal = cli("append", folder, "log", file, "--partitions", 3, status=1).complaint
    assert "has partitions=4, not 3" in refusal
    assert len(stored(folder)) == 4


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["input", "missing"], 1, "cannot read missing: No such file"),
        (["input", "."], 1, "it is a folder"),
        (["input", "--partitions", "0"], 1, "partitions must be from 1"),
        (["input", "--buckets", "two"], 2, "--buckets"),
        (["input", "--key", "k" * 70_000], 1, "the key has 70000 bytes"),
        (["input", "--key", "k", "--key-field", "f"], 2, "not both"),
    ],
)
def test_bad_arguments_create_nothing(cli, folder, file_of, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(file_of(b"a\n").parent)
    assert cause in cli("append", folder, "log", *arguments, status=status).complaint
    assert not folder.exists()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_is_refused_by_name(cli, folder, file_of, encoding):
    file = file_of("\ufeffa\nb\n".encode(encoding))
    assert "save it as UTF-8" in cli("append", folder, "log", file, status=1).complaint
    assert stored(folder) == []


def test_a_slow_pipe_is_stored_as_it_comes(spawn, folder):
    process = spawn("append", folder, "log")
    process.stdin.write(b"one\ntw")
    wait_for(lambda: stored(folder) == [b"one"])
    process.stdin.write(b"o\r")
    process.stdin.write(b"\n")
    wait_for(lambda: stored(folder) == [b"one", b"two"])
    finish(process)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_says_how_far_it_came(spawn, folder, number):
    process = spawn("append", folder, "log")
    process.stdin.write(b"a\nb\nhalf a li")
    wait_for(lambda: stored(folder))
    said = stop(process, number).complaint
    assert said == f"stopped by {number.name} before line 3 of standard input; 2 messages stored"
    assert stored(folder) == [b"a", b"b"]


def test_a_signal_ends_a_wait_for_room(spawn, folder, file_of):
    fill(folder, [], max_bytes=64 * 1024, when_full="block")
    process = spawn("append", folder, "log", file_of(b"x" * 99 + b"\n"), "-")
    process.stdin.write((b"x" * 99 + b"\n") * 640)
    wait_for(lambda: len(stored(folder)) > 1)
    process.terminate()
    assert b"stopped by SIGTERM" in process.stderr.readline()
    # Closing waits for room too, and a second signal does not.
    wait_for(lambda: process.terminate() or process.poll() is not None)
    assert process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)


def test_a_full_log_holds_exactly_the_lines_before_the_one_named(cli, folder, file_of):
    fill(folder, [], max_bytes=256 * 1024)
    sent = [b"%0100d" % n for n in range(10_000)]
    said = cli("append", folder, "log", file_of(b"\n".join(sent)), status=1).complaint
    count = len(stored(folder))
    assert stored(folder) == sent[:count] != []
    assert re.fullmatch(rf"line {count + 1} of .* is full.*; {count:,} messages stored", said)


@pytest.mark.parametrize("sent", [b"a\n", b"a\nb\n"])
def test_lines_that_a_compacted_log_refuses_are_not_in_doubt(cli, folder, file_of, sent):
    fill(folder, [], compact=True)
    said = cli("append", folder, "log", file_of(sent), status=1).complaint
    assert re.fullmatch("line 1 of .* needs a key; give --key or .*; 0 messages stored", said)
    assert stored(folder) == []


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="prlimit is Linux's")
@pytest.mark.parametrize("options", [[], ["--key-field", "k"]])
def test_a_line_is_not_in_doubt_if_its_log_cannot_be_created(spawn, folder, options):
    process = spawn("append", folder, "log", *options)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
    assert finish(process, 1, input=b'{"k": 1}\n').complaint.endswith("; 0 messages stored")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="prlimit is Linux's")
def test_a_failed_write_is_an_error_that_says_what_is_in_doubt(spawn, folder):
    process = spawn("append", folder, "log")
    process.stdin.write(b"a\n")
    wait_for(lambda: stored(folder))
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
    said = finish(process, 1, input=b"b" * 10_000 + b"\n").complaint
    assert said.startswith("line 2 of standard input: ")
    assert said.endswith("; 1 message stored, and up to 1 more may be")


def test_an_endless_line_is_refused_without_reading_it_all(spawn, folder):
    process = spawn("append", folder, "log")

    def write_twice_the_limit():
        for _ in range(2 * MAX_CONTENT_BYTES >> 16):
            process.stdin.write(b"x" * (1 << 16))

    process.stdin.write(b"short\n")
    with pytest.raises(BrokenPipeError):
        write_twice_the_limit()
    said = finish(process, 1).complaint
    assert re.fullmatch(r"line 2 of standard input: it is longer .*; 1 message stored", said)
    assert stored(folder) == [b"short"]


def test_the_longest_line_passes_and_one_byte_more_does_not(cli, folder, file_of):
    longest = b"x" * MAX_CONTENT_BYTES
    file = file_of(longest + b"\r\n" + longest + b"y\n")
    assert cli("append", folder, "log", file, status=1).complaint.startswith("line 2 of")
    with LogManager(folder) as manager:
        assert [len(m.content) for m in manager.open_log("log").read()] == [MAX_CONTENT_BYTES]


def test_json_lines_with_a_mark_crlf_and_blank_lines(cli, folder, file_of):
    a, b, c = '{"id": "é", "n": 1}'.encode(), b'{"id": 7}', b' {"x": {"id": 1}, "id": ""}'
    file = file_of(BOM + a + b"\r\n\r\n \t\r\n" + b + b"\n" + BOM + c)
    cli("append", folder, "log", file, "--key-field", "id")
    found = [(message.key, message.content) for message in messages_in(folder)]
    assert found == [("é".encode(), a), (b"7", b), (b"", c)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1', "not one whole JSON object"),
        (b'{"id": 1} {"id": 2}', "not one whole JSON object"),
        (b"[" * 100_000, "not one whole JSON object"),
        (b'{"id": 1, "n": NaN, "m": nan}', "near ' nan}'"),
        (b'{"id": NaN}', "'id' is NaN"),
        (rb'{"id": "\ud800"}', "half of a surrogate pair"),
        (b'{"id": 1}\r{"id": 2}', r"near '\r{"),
        (b"[1]", "not an object; jq -c"),
        (b"[", "it starts an array; jq -c"),
        (b'{"ID": 1}', "no field 'id' (it has 'ID')"),
        (b'{"id": null}', "'id' is null"),
        (b'{"id": true}', "'id' is true"),
        (b'{"id": 1.5}', "'id' is 1.5"),
        (b'{"id": 1, "name": "\xe9"}', "not one whole JSON object"),
        (b'{"id": "%b"}' % (b"k" * 70_000), "key has 70,000 bytes"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_line_is_named_with_how_many_were_stored(cli, folder, file_of, line, cause):
    good = b'{"id": 1}\n'
    files = file_of(good, "first"), file_of(good + b"\n" + line + b"\n" + good, "second")
    said = cli("append", folder, "log", *files, "--key-field", "id", status=1).complaint
    assert said.startswith(f"line 3 of {files[1]}: ")
    assert cause in said
    assert said.endswith("; 2 messages stored")
    assert len(stored(folder)) == 2


def test_lines_are_counted_across_commits(cli, folder, file_of):
    file = file_of(b'{"id": 1, "pad": "%b"}\n\n' % (b"x" * 1000) * 3000 + b"oops")
    said = cli("append", folder, "log", file, "--key-field", "id", status=1).complaint
    assert re.fullmatch(r"line 6001 of .*; 3,000 messages stored", said)


def test_progress_shows_on_a_terminal(spawn, folder, terminal):
    process = spawn("append", folder, "log", stderr=terminal.device)
    process.stdin.write(b"a\nb\n")
    terminal.wait_for(b"2 messages")
    process.stdin.write(b"c\n")
    process.stdin.close()
    terminal.wait_for(b"stored 3 messages in 'log'")
    assert process.wait(60) == 0


def test_other_fields_may_hold_whatever_pythons_json_writes(cli, folder, file_of):
    values = math.nan, math.inf, -math.inf, "\ud800", 10**30
    sent = [json.dumps({"x": [value], "id": "é"}).encode() for value in values]
    cli("append", folder, "log", file_of(b"\n".join(sent)), "--key-field", "id")
    assert [(m.key, m.content) for m in messages_in(folder)] == [("é".encode(), s) for s in sent]


@pytest.mark.parametrize("data", [b"a\rb\r", b"a\rb", b"ab\r" * 2000])
def test_lines_that_end_in_cr_alone_are_refused_by_name(cli, folder, file_of, monkeypatch, data):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(append, "MAX_CONTENT_BYTES", 1000)
    assert "end in CR alone" in cli("append", folder, "log", file_of(data), status=1).complaint
    assert stored(folder) == []


@pytest.mark.parametrize(
    ("data", "status", "says"),
    [
        (b"", 0, "'log' was not created"),
        (b"\n \n", 0, "'log' was not created"),
        (b'\n\n{"ID": 1}\n{"id": 1}\n', 1, "line 3 of"),
        ("a\n".encode("utf-16"), 1, "line 1 of"),
    ],
)
def test_storing_nothing_leaves_no_log(cli, shared_location, file_of, data, status, says):
    append = "append", shared_location, "log", "--key-field", "id", "--partitions"
    assert says in cli(*append, 2, file_of(data), status=status).complaint
    cli(*append, 3, file_of(b'\n{"id": 1}\n'))
    assert stored(shared_location) == [b'{"id": 1}']


def test_options_are_checked_without_any_input(cli, folder, file_of):
    append = "append", folder, "log", file_of(b""), "--partitions"
    assert "partitions must be from 1" in cli(*append, 0, status=1).complaint
    fill(folder, [], partitions=2)
    assert "has partitions=2, not 3" in cli(*append, 3, status=1).complaint
    assert cli(*append, 2).err == ""


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"a": {"b": {"c": 7}}}, b"7"),
        ({"a": {"b": {"c": "nested"}}, "a.b.c": "own"}, b"own"),
        ({"a": {"b": {"c": "nested"}, "b.c": "own"}}, b"own"),
        ({"a": {"b": {"c": "nested"}}, "a.b": {"c": "own"}}, b"own"),
        ({"a": {"b": {"c": "nested"}}, "a.b": {"x": 1}}, b"nested"),
    ],
)
def test_a_key_field_may_be_nested_and_a_name_with_the_dot_wins(cli, folder, file_of, record, key):
    line = json.dumps(record).encode()
    cli("append", folder, "log", file_of(line), "--key-field", "a.b.c")
    assert [(m.key, m.content) for m in messages_in(folder)] == [(key, line)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"user": {"ID": 1}}', "no field 'user.id' ('user' has 'ID')"),
        (b'{"user": null}', "no field 'user.id' ('user' is null)"),
        (b'{"user": [{"id": 1}]}', """no field 'user.id' ('user' is [{"id": 1}])"""),
        (b'{"id": 1}', "no field 'user.id' (it has 'id')"),
        (b'{"user": {"id": 1}, "user.id": null}', "'user.id' is null"),
    ],
)
def test_a_missing_nested_field_says_what_is_there(cli, folder, file_of, line, cause):
    done = cli("append", folder, "log", file_of(line), "--key-field", "user.id", status=1)
    assert cause in done.complaint


def test_a_null_record_without_a_key_seeks_none_among_the_strays(cli, folder, file_of):
    with LogManager(folder) as manager:
        log = manager.open_log("log", partitions=2)
        for partition in 0, 1:
            log.add(b"v", "k", partition=partition)
        cli("append", folder, "log", file_of(b'{"key": null, "deleted": true}'), "--json")
        assert [(each.key, each.deleted) for each in log.read()][2:] == [(None, True)]
