import tracemalloc

import pytest

from kvlog.cli import append, entries, json_form, json_objects, lines
from tests.cli.test_append_compressed import PACK
from tests.cli.verbs import messages_in

MANY_VALUES = b"[" + b"[]," * 400_000 + b"0]"


def outcome_in_little_memory(parse, line):
    tracemalloc.start()
    try:
        try:
            outcome = parse(line)[1]
        except lines.BadLineError as error:
            outcome = str(error).encode()
        assert tracemalloc.get_traced_memory()[1] < 6 * len(line)
    finally:
        tracemalloc.stop()
    return outcome


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        (b'{"x": %b, "a": {"id": 7}}', b"7"),
        ('{"a": {"x": %b, "id": "é😀"}}'.encode(), "é😀".encode()),
        (b'{"a": {"id": 1}, "a.id": "own", "x": %b}', b"own"),
        (rb'{"x": [NaN, -Infinity, "\ud800", %b], "a.id": "NaN \ud83d\ude00"}', "NaN 😀".encode()),
        (b'{"x": %b, "a.id": NaN}', b"'a.id' is NaN"),
        (rb'{"x": %b, "a.id": "\ud800"}', b"half of a surrogate pair"),
        (b'{"a": {"id": %b}}', b"far longer than a key"),
        (b'{"a": %b}', b"no field 'a.id'"),
        (b'{"x": %b, "a.id": 1, "y": 1NaN}', b"not one whole JSON object"),
        (b'{"x": %b, "a.id": 1, "y": "\xe9"}', b"is not UTF-8"),
        (b" %b", b"jq -c"),
    ],
)
def test_the_key_of_a_long_line_is_found_without_parsing_the_rest(line, outcome):
    found = outcome_in_little_memory(
        lambda text: entries.keyed_by("a.id", text), line % MANY_VALUES
    )
    assert found == outcome or (found.startswith((b"it ", b"'a.id'")) and outcome in found)


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        (b'{"value": %b, "key": "the key"}', b"the key"),
        (b"%b", b"jq -c"),
        (b'{"rows": %b}', b"unknown field `rows`"),
        (b'{"content": %b}', b"got `array`"),
        (b'{"value": [%b, NaN]}', b"has no NaN"),
        (b'{"value": 1, "raw_headers": %b}', b"far longer than they may be"),
    ],
)
def test_nor_is_a_long_line_of_json_parsed_whole(monkeypatch, line, outcome):
    monkeypatch.setattr(json_form, "_DETAILS_BYTES", 1000)
    assert outcome in outcome_in_little_memory(json_form.entry_of, line % MANY_VALUES)


def test_a_character_may_lie_across_the_slices_that_are_checked(cli, folder, file_of, monkeypatch):
    monkeypatch.setattr(json_objects, "LONG_BYTES", 10)
    line = '{"x": "😀😀😀😀😀😀😀", "id": 1}'.encode()
    cli("append", folder, "log", file_of(line), "--key-field", "id")
    assert [(m.key, m.content) for m in messages_in(folder)] == [(b"1", line)]


@pytest.mark.parametrize("suffix", PACK)
def test_unpacking_stops_at_a_line_that_is_too_long(cli, folder, file_of, monkeypatch, suffix):
    monkeypatch.setattr(lines, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(append, "MAX_CONTENT_BYTES", 1000)
    data = PACK[suffix](b"a\n" + b"x" * 5000) + b"damage that is never reached"
    said = cli("append", folder, "log", file_of(data, f"a.{suffix}"), status=1).complaint
    assert "line 2 is refused: it is longer than" in said
    assert not folder.exists()
