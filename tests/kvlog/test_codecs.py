import dataclasses
import subprocess
import sys

import attrs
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
