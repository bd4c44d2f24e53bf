import dataclasses
import datetime
import decimal
import math
import subprocess
import sys
import uuid
import zoneinfo
from typing import Any

import attrs
import msgspec
import pytest

from kvlog import ConfigError, JsonCodec, LogManager, MsgpackCodec, TextCodec
from tests.support.logs import named


@dataclasses.dataclass
class Order:
    item: str
    cents: int


@attrs.frozen
class Refund:
    cents: int


@dataclasses.dataclass
class Gift(Order):
    note: str


@dataclasses.dataclass
class Reading:
    level: float | None = dataclasses.field(compare=False)
    tags: frozenset[int] = frozenset()


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
REPEATED_HOUR = datetime.datetime(2025, 10, 26, 2, 30, tzinfo=PARIS, fold=1)


@pytest.fixture
def manager():
    with LogManager("memory://") as manager:
        yield manager


@pytest.mark.parametrize(
    ("codec", "value", "content"),
    [
        (JsonCodec(Order), Order("tea", 3), b'{"item":"tea","cents":3}'),
        (JsonCodec(), {"a": [1, None]}, b'{"a":[1,null]}'),
        (JsonCodec(list[int]), [1], b"[1]"),
        (MsgpackCodec(Refund), Refund(3), b"\x81\xa5cents\x03"),
        (MsgpackCodec(bytes), b"a", b"\xc4\x01a"),
        (TextCodec(), "é", b"\xc3\xa9"),
    ],
)
def test_values_go_in_and_come_out(manager, codec, value, content):
    log, got = manager.open_log("log", codec=codec), []
    assert log.add(value).result().value == value
    log.add_many([value])
    with log.transaction() as transaction:
        transaction.add(value)
    log.drain(named(), got.append)
    assert [(message.value, message.content) for message in got] == [(value, content)] * 3


@pytest.mark.parametrize(
    ("codec", "value"),
    [
        (JsonCodec(Order), Refund(3)),
        (JsonCodec(Order), Order("tea", "3")),
        (JsonCodec(), object()),
        (TextCodec(), b"bytes"),
    ],
)
def test_a_value_that_readers_could_not_decode_is_refused(manager, codec, value):
    log = manager.open_log("log", codec=codec)
    with pytest.raises(TypeError):
        log.add(value)
    assert list(log.read()) == []


@pytest.mark.parametrize(
    ("codec", "value", "cause"),
    [
        (JsonCodec(), math.inf, "inf at $ would be read as None"),
        (JsonCodec(), {"a": [None, (1, math.nan)]}, "nan at $['a'][1][1]"),
        (JsonCodec(), [None, -math.inf], "-inf at $[1]"),
        (JsonCodec(), {math.inf}, "inf at $[0]"),
        (JsonCodec(), Reading(math.nan), "nan at $['level']"),
        (JsonCodec(Reading), Reading(math.inf), "inf at $['level']"),
        (JsonCodec(list[float | None]), [math.nan], "nan at $[0]"),
        (JsonCodec(), {1: "a", "1": "b"}, "the key 1 at $ would become a string"),
        (JsonCodec(), {"a": b"a"}, "would be read as 'YQ=='"),
        (JsonCodec(bytes), "abcd", "'abcd' at $ would be read as b'"),
        (JsonCodec(Order), Gift("tea", 3, "for you"), "the key 'note' at $ would be dropped"),
        (JsonCodec(), datetime.datetime(1900, 1, 1, tzinfo=PARIS), "+00:09'"),
        (MsgpackCodec(float), 2**53 + 1, "would be read as 9007199254740992.0"),
        (MsgpackCodec(set[int]), [1, 1], "1 of the 2 items"),
    ],
)
def test_a_value_that_would_come_back_changed_is_refused(manager, codec, value, cause):
    log = manager.open_log("log", codec=codec)
    with pytest.raises(TypeError) as refusal:
        log.add(value)
    assert cause in str(refusal.value)
    assert list(log.read()) == []


@pytest.mark.parametrize("codec", [JsonCodec, MsgpackCodec])
@pytest.mark.parametrize(
    ("kind", "value", "back"),
    [
        (Any, {"a": (None, "null"), "b": {1}}, {"a": [None, "null"], "b": [1]}),
        (Any, Order("tea", 3), {"item": "tea", "cents": 3}),
        (Any, [uuid.UUID(int=0), decimal.Decimal("1.10")], [str(uuid.UUID(int=0)), "1.10"]),
        (Any, [msgspec.Raw(b"1")], None),
        (Any, [REPEATED_HOUR], None),
        (datetime.datetime, REPEATED_HOUR, REPEATED_HOUR.astimezone(datetime.UTC)),
        (Reading, {"level": 3}, Reading(3.0)),
        (Reading, Reading(None, frozenset([7, 15, 23])), Reading(None, frozenset([7, 15, 23]))),
        (set[frozenset[int]], [[23, 15, 7], [1]], {frozenset([7, 15, 23]), frozenset([1])}),
        (dict[int, bytes], {1: bytearray(b"a")}, {1: b"a"}),
        (decimal.Decimal, 0.1, decimal.Decimal("0.1")),
    ],
)
def test_another_form_of_the_same_value_is_taken(codec, kind, value, back):
    content = codec(kind).encode(value)
    assert back is None or codec(kind).decode(content) == back


def test_msgpack_keeps_what_json_cannot():
    codec, value = MsgpackCodec(), {1: [math.nan, -math.inf, b"a"]}
    assert repr(codec.decode(codec.encode(value))) == repr(value)


def test_an_open_log_has_one_codec(manager):
    log = manager.open_log("log", codec=JsonCodec(Order))
    assert manager.open_log("log", codec=JsonCodec(Order)) is log
    with pytest.raises(ConfigError, match=r"JsonCodec\(Order\)"):
        manager.open_log("log", codec=JsonCodec(Refund))


def test_mypy_checks_the_values(tmp_path):
    (tmp_path / "user.py").write_text(
        """
import dataclasses, typing, kvlog

@dataclasses.dataclass
class Order:
    cents: int

def on_bytes(message: kvlog.Message) -> None: ...
def on_order(message: kvlog.Message[Order]) -> None: ...

manager = kvlog.LogManager("memory://")
orders = manager.open_log("orders", codec=kvlog.JsonCodec(Order), partitions=2)
typing.assert_type(orders.add(Order(1)).result().value, Order)
typing.assert_type(next(orders.read()).value, Order)
orders.register_reader(kvlog.ReadMarker.from_start(), on_order)
orders.register_reader(kvlog.ReadMarker.from_start(), on_bytes)  # type: ignore[arg-type]
orders.add(b"bytes")  # type: ignore[arg-type]
plain = manager.open_log("plain")
plain.add(bytearray(1))
plain.drain(kvlog.ReadMarker.from_start(), on_bytes)
plain.add("text")  # type: ignore[call-overload]
"""
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
