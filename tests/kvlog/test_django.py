"""The outbox on Django's connection, and callbacks that use it. Each runs in a new interpreter."""

import subprocess
import textwrap
import urllib.parse

import pytest

from kvlog import LogManager, dead_letter_log
from tests.cli.verbs import COMMAND
from tests.support.logs import contents, numbered
from tests.support.outbox import database as database
from tests.support.outbox import only_postgres, only_sqlite
from tests.support.postgres import postgres as postgres
from tests.support.processes import process_group, run, running
from tests.support.waiting import wait_for

SET_UP = """
import asyncio, contextlib, django, kvlog
sys.path.insert(0, os.getcwd())
{before}
django.setup()
from django.db import connection, connections, transaction
log = LogManager("data").open_log("orders")
"""
TASKS = """
from asgiref.sync import sync_to_async
from django.contrib.contenttypes.models import ContentType  # which needs django.setup()
from django.db import connection

def save(message):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO orders VALUES (%s)", [int(message.content)])

async def save_awaited(message):
    await sync_to_async(save)(message)

class Batches:
    def read_batch(self, messages):
        for message in messages:
            save(message)

batches = Batches()

def fail(message):
    raise KeyError("broken")
"""


@pytest.fixture
def settings(database, tmp_path, monkeypatch):
    def write(extra="", **options):
        default = {"ENGINE": "django.db.backends.sqlite3", "NAME": database.address}
        if database.kind == "postgres":
            url = urllib.parse.urlsplit(database.address)
            default = {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:]}
            default |= {"HOST": url.hostname, "PORT": url.port, "USER": url.username}
            query = dict(urllib.parse.parse_qsl(url.query))
            default["OPTIONS"] = {**query, "application_name": "django"}
        (tmp_path / "settings.py").write_text(
            f"DATABASES = { ({'default': default | options})!r}\n"
            f"INSTALLED_APPS = ['django.contrib.contenttypes']\n{extra}"
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    (tmp_path / "tasks.py").write_text(TASKS)
    database.query("CREATE TABLE orders (n integer)")
    write()
    return write


@pytest.fixture
def log(settings, tmp_path):
    with LogManager(tmp_path / "data") as manager:
        yield manager.open_log("orders")


def in_django(code, before=""):
    return run(SET_UP.format(before=before) + textwrap.dedent(code)).stdout


def saved(database):
    return sorted(n for [n] in database.query("SELECT n FROM orders"))


@pytest.mark.parametrize(
    ("database", "before"),
    [("sqlite", ""), ("postgres", ""), ("postgres", "sys.modules['psycopg'] = None")],
    ids=["sqlite3", "psycopg", "psycopg2"],
    indirect=["database"],
)
def test_messages_share_the_fate_of_rows(database, before, log):
    code = """
        outbox = Outbox(connection)
        def order(number):
            outbox.stage("orders", b"%d" % number, b"\\0%s", {"%s": ":a"}, event_time=1e9)
            connection.cursor().execute(f"INSERT INTO orders VALUES ({number})")
        @contextlib.contextmanager
        def failing():
            with contextlib.suppress(KeyError), transaction.atomic():
                yield
                raise KeyError
        with failing():
            order(1)  # which makes the table
        with transaction.atomic():
            with failing():
                order(2)  # and so does this
            order(3)
            with transaction.atomic():
                order(4)
            try:
                outbox.relay(log)
            except kvlog.ConfigError as error:
                print("has one open" in str(error))
        with failing(), transaction.atomic():
            order(5)
        order(6)
        log.configure(max_bytes=100_000, ttl="1d")
        log.add(bytes(60_000)).result()
        outbox.stage("orders", bytes(60_000))
        with contextlib.suppress(kvlog.LogFullError):
            outbox.relay(log)
        log.configure(max_bytes=None)
        print(Outbox(connections["default"]).relay(log), outbox.log_names())
    """
    assert in_django(code, before).split() == ["True", "1", "[]"]
    _, *orders, large = log.read()
    assert list(map(int, contents(orders))) == saved(database) == [3, 4, 6]
    assert {(m.key, m.headers["%s"], m.event_time.year) for m in orders} == {(b"\0%s", ":a", 2001)}
    assert large.content == bytes(60_000)


def test_asyncio(log):
    code = """
        async def main():
            outbox = kvlog.aio.Outbox(connection)
            async with kvlog.aio.LogManager("data") as manager:
                log = await manager.open_log("orders")
                await asyncio.gather(outbox.stage("orders", b"1"), log.add(b"2", persistor=outbox))
                print(await outbox.relay(log))
        asyncio.run(main())
    """
    assert (in_django(code), sorted(contents(log.read()))) == ("2\n", [b"1", b"2"])


def survives_a_dropped_connection(database, log):
    def lag():
        return (marker := log.status().markers.get("m")) and marker.lag + marker.waiting

    log.add(b"0").result()
    wait_for(lambda: saved(database) and lag() == 0)
    database.query(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
        "WHERE application_name = 'django'"
    )
    log.add_many(numbered(20, 1)).result()
    wait_for(lambda: lag() == 0)
    with LogManager("data") as manager:
        assert dead_letter_log("orders", "m") not in manager.log_names()
    assert saved(database) == list(range(21))


@only_postgres
@pytest.mark.parametrize(
    ("function", "age"), [("save", 0), ("save", None), ("save_awaited", None), ("batches", None)]
)
def test_a_dropped_connection_costs_a_worker_no_attempt(database, settings, log, function, age):
    settings(CONN_MAX_AGE=age)
    work = f"work data orders tasks:{function} --marker m --max-attempts 1"
    with process_group([*COMMAND, *work.split()]):
        survives_a_dropped_connection(database, log)


@only_postgres
@pytest.mark.parametrize(
    "start",
    [
        "log.register_reader(marker, tasks.save, **options).wait()",
        "async def main():\n"
        "    log = await kvlog.aio.LogManager('data').open_log('orders')\n"
        "    await (await log.register_reader(marker, tasks.save_awaited, **options)).wait()\n"
        "asyncio.run(main())",
    ],
    ids=["threads", "asyncio"],
)
def test_any_subscription_reconnects_for_its_retry(database, log, start):
    code = SET_UP.format(before="") + (
        "import tasks\nmarker = ReadMarker.from_identifier_or_start('m')\n"
        f"options = dict(max_attempts=2, backoff=(0.01, 0.01))\n{start}"
    )
    with running(code):
        survives_a_dropped_connection(database, log)


@only_sqlite
def test_djangos_logging_settings_do_not_silence_failures(settings, log):
    settings("LOGGING = {'version': 1}")
    log.add(b"0")
    work = [*COMMAND, "work", "data", "orders", "tasks:fail", "--marker", "m"]
    with process_group(work, stderr=subprocess.PIPE) as worker:
        assert any(b"broken" in line for line in worker.stderr)


@only_sqlite
def test_missing_settings_are_named(log, monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
    work = [*COMMAND, "work", "data", "orders", "tasks:save", "--marker", "m"]
    done = subprocess.run(work, capture_output=True, text=True)
    assert done.returncode == 1
    assert "DJANGO_SETTINGS_MODULE is set, but there is no module 'shop.settings'" in done.stderr
