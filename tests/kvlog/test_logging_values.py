"""What `kvlog.logging.Handler` stores of the values in `extra`."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import logging
import math
import pathlib
import typing
import uuid

import attrs
import msgspec
import pydantic
import pytest

from kvlog import LogManager
from kvlog.logging import Handler


def stored(value):
    with LogManager("memory://") as manager:
        log, logger = manager.open_log("log"), logging.Logger("app")
        logger.addHandler(handler := Handler(log))
        logger.info("text", extra={"value": value})
        handler.flush()
        [message] = log.read()
    return json.loads(message.content)["extra"]["value"]


@dataclasses.dataclass(frozen=True)
class Data:
    user: object = "ann"
    password: str = dataclasses.field(default="s3cret", repr=False)


@attrs.frozen
class Attrs:
    user: str = "ann"
    password: str = attrs.field(default="s3cret", repr=False)


@attrs.frozen
class Starred:
    password: str = attrs.field(default="s3cret", repr=lambda _: "***")


class Model(pydantic.BaseModel):
    user: str = "ann"
    password: str = pydantic.Field(default="s3cret", repr=False)


class Struct(msgspec.Struct):
    user: object = "ann"


class Pair(typing.NamedTuple):
    user: str
    password: str


class Plain:
    def __str__(self):
        return "s3cret"


Word = enum.Enum("Word", {"PASS": "s3cret"})


def hiding(base):
    return type("Hiding", (base,), {"__repr__": lambda self: "<hidden>"})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Data(), {"user": "ann"}),
        (Attrs(), {"user": "ann"}),
        (Starred(), "Starred(password=***)"),
        (Model(), "user='ann'"),
        (Struct(Data(Attrs())), {"user": {"user": {"user": "ann"}}}),
        ({"a": [({Data()},)]}, {"a": [[[{"user": "ann"}]]]}),
        ({Data(): 1}, {"Data(user='ann')": 1}),
        (collections.OrderedDict(a=Data()), {"a": {"user": "ann"}}),
        ([Data(), "\udcff"], r"[{'user': 'ann'}, '\udcff']"),
        (hiding(Data)("s3cret"), "<hidden>"),
        (hiding(Attrs)("s3cret"), "<hidden>"),
        (hiding(Struct)("s3cret"), "<hidden>"),
        (hiding(Pair)("ann", "s3cret"), "<hidden>"),
        (hiding(Plain)(), "<hidden>"),
        (hiding(dict)(password="s3cret"), "<hidden>"),
        (hiding(list)(["s3cret"]), "<hidden>"),
        (hiding(str)("s3cret"), "<hidden>"),
        (hiding(bytes)(b"s3cret"), "<hidden>"),
        (enum.Enum("Word", {"PASS": "s3cret"}, type=hiding(str)).PASS, "<hidden>"),
    ],
)
def test_no_more_is_stored_than_the_repr_shows(value, expected):
    assert stored(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([math.inf, -math.inf, {"a": Data(math.nan)}], ["inf", "-inf", {"a": {"user": "nan"}}]),
        ({1: "number", "1": "text"}, "{1: 'number', '1': 'text'}"),
        ({1: 0.5, datetime.date(2026, 3, 1): None}, {"1": 0.5, "2026-03-01": None}),
        ([2**70, True, b"\xff", decimal.Decimal("1.10")], [2**70, True, "/w==", "1.10"]),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (pathlib.PurePosixPath("/a\\b"), "/a\\b"),
        (Pair("a", "b"), ["a", "b"]),
        (Word.PASS, "s3cret"),
        (Plain(), "s3cret"),
        (OSError(2, "gone", "a"), "[Errno 2] gone: 'a'"),
    ],
)
def test_what_is_not_hidden_keeps_its_meaning(value, expected):
    assert stored(value) == expected
