import datetime
import json
import random
import shutil
import subprocess

import pytest

from kvlog import LogManager
from kvlog.cli import append
from tests.cli.verbs import fill, finish, messages_in, stored
from tests.support.processes import run

PIECES = [b"", b"a", "é\u2028😀".encode(), b"\xff", b"\x00", b"\r\n", b'"\\', b"null", b"[1.50]"]
TIMES = [datetime.datetime.min, datetime.datetime.max, datetime.datetime(1969, 1, 2, 3, 4, 5)]


def fill_with_every_kind(location):
    choices = random.Random(0)

    def piece():
        return b"".join(choices.choices(PIECES, k=choices.randrange(3)))

    with LogManager(location) as manager:
        log = manager.open_log("log", partitions=2)
        for _ in range(500):
            names = choices.choices(["a", "b", "", "é"], k=choices.randrange(4))
            time = choices.choice([None, *TIMES])
            details = {
                "headers": [(name, choices.choice([None, piece(), "text"])) for name in names],
                "event_time": time and time.replace(tzinfo=datetime.UTC),
            }
            if choices.random() < 0.2:
                log.delete(piece(), **details)
            else:
                log.add(piece(), choices.choice([None, piece()]), **details)


def carried(location):
    return [
        (m.content, m.key, m.raw_headers, m.event_time, m.deleted) for m in messages_in(location)
    ]


def test_a_pipe_from_read_to_append_carries_everything(spawn, folder, tmp_path, nats_location):
    fill_with_every_kind(folder)
    for source, target in (folder, nats_location), (nats_location, tmp_path / "copy"):
        reader = spawn("read", source, "log", "--json")
        finish(spawn("append", target, "log", "--json", "--partitions", 3, stdin=reader.stdout))
    assert len(carried(folder)) == 500
    assert carried(tmp_path / "copy") == carried(folder)


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_so_does_a_way_through_jq(cli, folder, tmp_path, file_of):
    fill_with_every_kind(folder)
    printed = cli("read", folder, "log", "--show-cursor").out
    rewritten = subprocess.check_output(["jq", "-c", "."], input=printed)
    cli("append", tmp_path / "copy", "log", "--json", file_of(rewritten))
    assert carried(tmp_path / "copy") == carried(folder)


def test_a_line_may_be_longer_than_its_message(cli, folder, tmp_path, file_of, monkeypatch):
    monkeypatch.setattr(append, "MAX_CONTENT_BYTES", 1000)
    fill(folder, [bytes(1000)])
    cli(
        "append",
        tmp_path / "copy",
        "log",
        "--json",
        file_of(cli("read", folder, "log", "--json").out),
    )
    assert stored(tmp_path / "copy") == [bytes(1000)]


def test_json_values_keep_their_own_text_and_can_be_appended(cli, folder, tmp_path, file_of):
    exact = [
        b'{"n": 1.10, "big": 123456789012345678901234567890, "n": 1e999}',
        b"null",
        b'"\\u00e9"',
    ]
    no_json = [b"paid", b"", b"NaN cake", b"1 2", b'"\\u"', b"[" * 100_000, b'"\xff"']
    fill(folder, [b'{\r\n "a": 1\n}\n', *exact, *no_json])
    with LogManager(folder) as manager:
        manager.open_log("log").delete("k")
    done = cli("read", folder, "log", "--json-values")
    assert "offset 4 of lane 0 is not JSON" in done.complaint
    *records, tombstone = done.records
    assert [r["value"] for r in records] == [{"a": 1}, *map(json.loads, exact), *[None] * 7]
    assert [r.get("content") for r in records[:-1]] == [None] * 4 + [
        c.decode() for c in no_json[:-1]
    ]
    assert (tombstone["value"], tombstone["deleted"]) == (None, True)
    cli("append", tmp_path / "copy", "log", "--json", file_of(done.out))
    assert stored(tmp_path / "copy") == [b'{ "a": 1}', *exact, *no_json, b""]


@pytest.mark.parametrize("content", [b'{"a": [NaN]}', b"-Infinity", rb'["NaN", "\ud800"]'])
@pytest.mark.parametrize("options", [[], ["--marker", "m"], ["--marker=m", "-f", "--limit=2"]])
def test_a_value_that_json_cannot_hold_is_refused(cli, folder, content, options):
    fill(folder, [b'"NaN"', content])
    done = cli("read", folder, "log", "--json-values", *options, status=1)
    assert "offset 1 of lane 0 has NaN, Infinity or" in done.complaint
    assert [record["value"] for record in done.records] == ["NaN"]
    again = cli("read", folder, "log", "--json", "--marker", "m").records
    assert again[-1]["content"].encode() == content


@pytest.mark.parametrize("form", ["--json", "--json-values"])
def test_kafkas_null_record_without_a_key_goes_back_in(cli, folder, tmp_path, file_of, form):
    cli("append", folder, "log", "--json", file_of(b'{"key": null, "deleted": true}'))
    printed = cli("read", folder, "log", form).out
    cli("append", tmp_path / "copy", "log", "--json", file_of(printed))
    [message] = messages_in(tmp_path / "copy")
    assert (message.key, message.deleted) == (None, True)
    cli("verify", tmp_path / "copy")


def test_polars_makes_a_table_of_json_values_and_can_save_it(cli, folder):
    code = """
        import io, polars  # here, since its threads would stay with the tests that fork
        polars.read_ndjson(sys.argv[1].encode()).write_parquet(saved := io.BytesIO())
        print(polars.read_parquet(saved.getvalue())["value"].to_list())
    """
    values = [{"user": {"id": number}} for number in range(3)]
    fill(folder, [json.dumps(value).encode() for value in values])
    assert run(code, cli("read", folder, "log", "--json-values").text).stdout == f"{values}\n"


def test_a_line_written_by_hand_needs_only_a_content(cli, folder, file_of):
    lines = [
        b'\xef\xbb\xbf{"content": "a"}\r',
        b"",
        b'{"value": {"n": 1}, "key": 7, "content": null, "key_base64": null, "headers": null}',
        b'{"key": "k", "deleted": true, "event_time": "2026-03-01 14:30:00+01"}',
        b'{"content": "", "headers": {"h": "v"}, "timestamp": "2001-02-03T00:00:00Z", "lane": 9}',
    ]
    cli("append", folder, "log", "--json", file_of(b"\n".join(lines)))
    plain, value, tombstone, old = messages_in(folder)
    assert (plain.content, plain.key, plain.event_time) == (b"a", None, plain.timestamp)
    assert (value.content, value.key) == (b'{"n": 1}', b"7")
    assert (tombstone.deleted, str(tombstone.event_time)) == (True, "2026-03-01 13:30:00+00:00")
    assert (old.headers, old.event_time.year, old.lane) == ({"h": "v"}, 2001, 0)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": 1, "total": 5}', "the field 'total', which 'read --json' does not print"),
        ('{"key": "k"}', "no 'content'"),
        ('{"content": {"a": 1}}', "as 'value'"),
        ('{"content": "a", "value": 1}', "both a content and a 'value'"),
        ('{"content": "a", "key": "k", "key_base64": "aw=="}', "both 'key' and 'key_base64'"),
        ('{"content_base64": "a!"}', "$.content_base64"),
        ('{"content": "a", "key": 1.5}', "$.key"),
        ('{"content": "a", "headers": {"n": 1}}', "$.headers"),
        ('{"content": "a", "headers": {"a": "b"}, "raw_headers": []}', "differ"),
        ('{"content": "a", "event_time": "2026-03-01 14:30:00"}', "has no zone"),
        ('{"content": "a", "event_time": "01/02/2026"}', "is not a time"),
        ('{"content": "a", "event_time": "0001-01-01T00:00:00+01:00"}', "outside the years"),
        ('{"content": "a", "event_time": "2026-03-01T14.5Z"}', "is not a time"),
        ('{"deleted": true}', "needs a key"),
        ('{"content": "a:", "content": "b:"}', "twice"),
        ('{"content": "a", "key": null, "value": null, "key": "k"}', "twice"),
        ('{"value": 1, "headers": {"h": "a", "h": "b"}}', "twice"),
        ('{"deleted": true, "key": "k", "content": "a"}', "has no content"),
        ('{"content": "a", "key": "' + "k" * 70_000 + '"}', "the key has 70000 bytes"),
        ('{"value": NaN}', "has no NaN"),
        ('{"value": "\udce9"}', "not UTF-8"),
        ('{"content": "a"', "not one whole JSON object"),
        ('[{"content": "a"}]', "jq -c"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_a_bad_line_is_named_and_those_before_it_are_stored(cli, folder, file_of, line, cause):
    data = line.encode(errors="surrogateescape")
    assert cause in cli("append", folder, "log", "--json", file_of(data), status=1).complaint
    assert not folder.exists()
    file = file_of(b'{"content": "good"}\n%b\n{"content": "later"}' % data)
    said = cli("append", folder, "log", "--json", file, status=1).complaint
    assert said.startswith("line 2 of")
    assert said.endswith("; 1 message stored")
    assert stored(folder) == [b"good"]


def test_a_line_that_this_log_cannot_hold_is_named_too(cli, folder, file_of):
    fill(folder, [], compact=True)
    lines = b'{"content": "a", "key": "k"}\n{"key": null, "deleted": true}'
    said = cli("append", folder, "log", "--json", file_of(lines), status=1).complaint
    assert said.startswith("line 2 of")
    assert "needs a key" in said
    assert stored(folder) == [b"a"]
