"""Passwords and control characters in errors, in what is stored of them, and in log records."""

import asyncio
import logging

import pytest

from kvlog import LogManager, aio, dead_letter_log
from kvlog_readers.callbacks import describe
from kvlog_store.diagnostics import logger
from tests.support.logs import named
from tests.support.processes import run
from tests.support.waiting import wait_for

URL = "postgresql://app:s3cret@db/shop"
MASKED = "postgresql://app:***@db/shop"


def fail(message):
    raise ConnectionError(URL)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"no route to {URL}.", f"no route to {MASKED}."),
        ("postgresql+psycopg://app:p@ss/w:rd?#@db/shop", "postgresql+psycopg://app:***@db/shop"),
        ("postgresql://app:12/34@db/shop", MASKED),
        ("postgresql://app:two words@db/shop", MASKED),
        ("postgresql://app:a://b@db/shop", MASKED),
        ("redis://:s3cret@db:6379/0", "redis://:***@db:6379/0"),
        ("https://ghp_s3cret@example.com/a.git", "https://***@example.com/a.git"),
        ("https://s3cret:@example.com", "https://***@example.com"),
        ("https://ann:a/b@example.com", "https://ann:***@example.com"),
        ("smtp://ann@example.com:s3cret@mail", "smtp://***@mail"),
        ("nats://t1@a:4222,nats://u:p2@b:4222", "nats://***@a:4222,nats://u:***@b:4222"),
        ("nats:/u:s3cret@host:4222", "nats:***@host:4222"),
        ("dial app:s3cret@tcp(db)/shop", "dial app:***@tcp(db)/shop"),
        ("'app:s3cret@db/shop'", "'app:***@db/shop'"),
        ("host=db password=a&b;c user=app", "host=db password=*** user=app"),
        (r"password = 'it\'s two' user=app", "password = '***' user=app"),
        (r"'password=\'a b\' x=\"\"'", r"'password=\'***\' x=\"\"'"),
        ("pg://db?sslpassword=a&sslmode=require", "pg://db?sslpassword=***&sslmode=require"),
        ("Server=db;PWD={a;b c};UID=app", "Server=db;PWD={***};UID=app"),
        ("Server=db;Password=a b;User Id=app", "Server=db;Password=***;User Id=app"),
        ("Error('PGPASSWORD=s3cret')", "Error('PGPASSWORD=***')"),
        ("{'password': b'a b', \"api_key\":\"c\"}", "{'password': b'***', \"api_key\":\"***\"}"),
        ("wrong password: s3cret", "wrong password: ***"),
        (
            "https://a/b?access_token=c&X-Amz-Signature=d",
            "https://a/b?access_token=***&X-Amz-Signature=***",
        ),
        ("{'Authorization': 'Bearer a.b-c'}", "{'Authorization': 'Bearer ***'}"),
    ],
)
def test_a_secret_is_masked_and_the_rest_stays(text, expected):
    assert describe(ValueError(text)) == describe(ValueError(expected)) == f"ValueError: {expected}"


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com:8443/@ann?to=bob@example.com",
        "file:///home/ann@example.com/a",
        "nats://db:4222 refused ann@example.com",
        "no key user:ann@example.com",
        'password authentication failed for user "app"',
        "log 'secret': unexpected token: <",
        "write nats://HOST:PORT, and encode @ as %40",
    ],
)
def test_text_without_a_secret_stays(text):
    assert describe(ValueError(text)) == f"ValueError: {text}"


def test_masking_ends_on_long_text_that_nearly_matches():
    """A pattern that scanned on from every piece would outlast the child process's timeout."""
    code = """
        from kvlog_store.redaction import masked
        for piece in "a", "a:", "a://a:a", "pwd='", "pwd={":
            assert "x@c" not in masked(piece * (500_000 // len(piece)) + " a://a:x@c")
    """
    run(code)


@pytest.mark.parametrize("options", [{}, {"order": "key", "concurrency": 2}], ids=["lane", "jobs"])
def test_a_password_reaches_no_status_file_or_record(folder, caplog, options):
    with LogManager(folder) as manager:
        log = manager.open_log("log")
        log.add(b"a", "k")
        with log.register_reader(named(), fail, **options):
            wait_for(lambda: "ConnectionError" in repr(log.status()))
            assert MASKED in repr(log.status())
    assert MASKED.encode() in stored_bytes(folder)
    assert b"s3cret" not in stored_bytes(folder)
    assert MASKED in caplog.text
    assert "s3cret" not in caplog.text + repr([vars(record) for record in caplog.records])


def test_drain_raises_the_error_itself_and_stores_it_masked(manager):
    log = manager.open_log("log")
    log.add(b"a").result()
    with pytest.raises(ConnectionError, match="s3cret"):
        log.drain(named(), fail)
    assert MASKED in repr(log.status())


def test_a_dead_letters_error_is_masked_before_it_is_cut_short(folder):
    async def fail_at_length(message):
        raise ValueError(f"pg://app:{'s3cret' * 1000}@db")

    async def main():
        async with aio.LogManager(folder) as manager:
            log = await manager.open_log("log")
            await log.add(b"a")
            subscription = await log.register_reader(named("m"), fail_at_length, max_attempts=1)
            await subscription.wait_until_caught_up(timeout=60)

    asyncio.run(main())
    with LogManager(folder) as manager:
        [letter] = manager.open_log(dead_letter_log("log", "m")).read()
    assert letter.headers["kvlog.error"] == "ValueError: pg://app:***@db"
    assert b"s3cret" not in stored_bytes(folder)


def test_standard_error_gets_no_password_escape_code_or_forged_line(folder):
    code = r"""
        import kvlog
        def fail(message):
            try:
                raise OSError("pg://app:s3cret@db")
            except OSError as error:
                group = ExceptionGroup("all\nFORGED", [ValueError("\x9b pwd=s3cret")])
                error.add_note("note\nFORGED")
                raise RuntimeError(message.content.decode()) from group
        with LogManager(sys.argv[1], sender_id="a\x1b[2J\nFORGED") as manager:
            log = manager.open_log("log")
            log.add(b"\x1b[31m\rb\nFORGED", "a\x1b[2J\nFORGED")
            marker = kvlog.ReadMarker.from_identifier_or_start("m")
            log.register_reader(marker, fail, max_attempts=1).wait_until_caught_up(timeout=60)
    """
    said = run(code, folder).stderr
    assert said.count(r"offset 0, key 'a\x1b[2J\nFORGED") == 2
    assert "RuntimeError: \\x1b[31m\\rb\n" in said
    assert r"ValueError: \x9b pwd=***" in said
    assert not [bad for bad in ("\x1b", "\x9b", "s3cret", "\nFORGED") if bad in said]


def test_handlers_get_the_exception_itself_unless_it_has_something_to_hide(caplog):
    plain = ValueError("two\nlines")
    for error in plain, ValueError(URL):
        logger.error("failed: %s", error, exc_info=error)
    first, second = caplog.records
    assert (first.getMessage(), first.exc_info[1]) == (r"failed: two\nlines", plain)
    assert (second.getMessage(), second.exc_info) == (f"failed: {MASKED}", None)
    assert logging.Formatter().format(second).endswith(f"\nValueError: {MASKED}")


def test_an_argument_that_cannot_be_shown_does_not_fail_the_caller(caplog):
    class UnprintableError(Exception):
        def __str__(self):
            raise RuntimeError

    logger.error("100%% failed: %s", UnprintableError())
    assert "failed" in caplog.text
