"""The Django and FastAPI examples on PostgreSQL, with the commands of docs/frameworks.md."""

import contextlib
import itertools
import os
import random
import shlex
import shutil
import subprocess
import sysconfig
import threading
import time
import urllib.parse
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from kvlog import JsonCodec, LogManager
from tests.support.manual import DOCS
from tests.support.nats_cluster import free_ports
from tests.support.postgres import postgres as postgres
from tests.support.processes import process_group
from tests.support.waiting import wait_for

KILLS = 20
RELAY = "kvlog relay ./data postgresql:// --create"
WORK = "kvlog work ./data orders {} --marker billing --codec json --create"
TASKS = (
    "kvlog work ./data tasks.default kvlog_tasks.backend:work --marker tasks --order none --create"
)
COMMANDS = {
    "django_shop": {
        "set-up": "python manage.py migrate",
        "web": "python manage.py runserver --noreload 127.0.0.1:8000",
        "worker": WORK.format("shop.worker:bill"),
    },
    "fastapi_shop": {
        "set-up": "python shop.py",
        "web": "uvicorn shop:app --port 8000",
        "worker": WORK.format("shop:bill"),
    },
}


class Shop:
    def __init__(self, name, folder, server):
        self.folder, self.commands = folder / name, COMMANDS[name]
        shutil.copytree(DOCS / "examples" / name, self.folder)
        url, database = urllib.parse.urlsplit(server.url), f"shop_{uuid.uuid4().hex}"
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {database}")
        self.url = server.url.removesuffix("postgres") + database
        [self.port] = free_ports(1)
        self.variables = {
            **os.environ,
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "PGHOST": url.hostname,
            "PGPORT": str(url.port),
            "PGUSER": url.username,
            "PGDATABASE": database,
            "DJANGO_SETTINGS_MODULE": "settings" if name == "django_shop" else "",
        }
        with self.start(self.commands["set-up"]) as process:
            assert process.wait(100) == 0

    def start(self, command, **options):
        arguments = shlex.split(command.replace("8000", str(self.port)))
        return process_group(arguments, cwd=self.folder, env=self.variables, **options)

    def query(self, statement):
        with psycopg.connect(self.url) as connection:
            return connection.execute(statement).fetchall()

    def count(self, table):
        return self.query(f"SELECT count(*) FROM {table}")[0][0]


def test_the_page_shows_these_commands():
    page = (DOCS / "frameworks.md").read_text()
    commands = [RELAY, TASKS, *(each for shop in COMMANDS.values() for each in shop.values())]
    assert [command for command in commands if command not in page] == []


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", COMMANDS)
def test_kills_lose_and_invent_nothing(name, tmp_path, postgres):
    shop, done = Shop(name, tmp_path, postgres), threading.Event()
    sent, taken, unanswered = {}, [], []

    def order(client):
        choices = random.Random(client)
        with httpx.Client(base_url=f"http://127.0.0.1:{shop.port}", trust_env=False) as web:
            for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                id = f"{client}-{number - (choices.random() < 0.1)}"  # some are repeats
                cents = sent.setdefault(id, choices.randint(-100, 900))  # and some are refused
                try:
                    status = web.put(f"/orders/{id}", json={"cents": cents}).status_code
                except httpx.ConnectError:
                    time.sleep(0.02)
                except httpx.TransportError:
                    unanswered.append(id)
                else:
                    assert status in (201, 409)
                    taken.extend([id] * (status == 201))

    def keep_killing(command, progress, kills):
        """Each kill comes just after the process has shown that it is at work."""
        choices, quiet = random.Random(command), subprocess.DEVNULL
        while not done.is_set():
            before = progress()
            with shop.start(command, stdout=quiet, stderr=quiet) as process:
                wait_for(lambda before=before: done.is_set() or progress() > before + 20, 100)
                time.sleep(choices.uniform(0, 0.05))
                assert process.poll() is None
            kills.append(command)

    with LogManager(shop.folder / "data") as manager, ThreadPoolExecutor(7) as pool:
        log = manager.open_log("orders", partitions=4, codec=JsonCodec())
        parts = [
            (shop.commands["web"], lambda: len(taken), []),
            (RELAY, lambda: sum(log.cursor("end").offsets), []),
            (shop.commands["worker"], lambda: shop.count("shop_invoice"), []),
        ]
        jobs = [pool.submit(order, client) for client in range(4)]
        jobs += [pool.submit(keep_killing, *part) for part in parts]
        try:
            wait_for(
                lambda: all(len(part[2]) >= KILLS for part in parts) or any(j.done() for j in jobs),
                500,
            )
        finally:
            done.set()
        for job in jobs:
            job.result()

        others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        wait_for(lambda: not shop.count(others))  # a killed process may have sent its commit
        with shop.start(RELAY), shop.start(shop.commands["worker"]):
            wait_for(lambda: not shop.count("kvlog_outbox"), 100)
            wait_for(lambda: not log.status().markers["billing"].lag, 100)
        messages = sorted((m.value["id"], m.value["cents"]) for m in log.read())

    orders = sorted(shop.query("SELECT id, cents FROM shop_order"))
    assert messages == orders == sorted(shop.query('SELECT "order", cents FROM shop_invoice'))
    assert set(taken) <= dict(orders).keys() <= {*taken, *unanswered}
    assert all(sent[id] == cents for id, cents in orders)
    assert len(unanswered) >= KILLS / 2  # the kills did meet requests
    print(f"{len(orders)} orders, {len(unanswered)} cut off, kills {[len(p[2]) for p in parts]}")


MORE_TASKS = """
from django.db import connection

@tasks.task(takes_context=True)
async def greet(context, name, *, times):
    return [name] * times, context.attempt

@tasks.task(takes_context=True)
def drop_the_connection(context):
    if context.attempt == 1:
        connection.cursor().execute("SELECT pg_terminate_backend(pg_backend_pid())")
    return context.attempt
"""
ENQUEUE = """
import contextlib, datetime, time
from django.db import transaction
from django.utils import timezone
from kvlog_tasks.api import exceptions
from shop.models import Invoice
from shop.tasks import *

def finished(result):
    while not result.is_finished:
        time.sleep(0.02)
        result.refresh()
    return result

never = greet.using(run_after=timezone.now() + datetime.timedelta(days=9)).enqueue("", times=1)
with contextlib.suppress(KeyError), transaction.atomic():
    undone = greet.enqueue("", times=1)
    raise KeyError
failed = finished(average_invoice.enqueue())
print(failed.status, failed.errors[0].exception_class.__name__)
Invoice.objects.create(order="a", cents=5)
then = timezone.now() + datetime.timedelta(seconds=0.5)
later = finished(average_invoice.using(run_after=then).enqueue())
print(later.status, average_invoice.get_result(later.id).return_value, later.started_at >= then)
print(finished(greet.enqueue("ada", times=2)).return_value)
print(finished(drop_the_connection.enqueue()).return_value)
print(greet.get_result(never.id).status)
try:
    greet.get_result(undone.id)
except exceptions.TaskResultDoesNotExist:
    print("rolled back")
"""


def test_the_backend_of_djangos_tasks(tmp_path, postgres):
    shop = Shop("django_shop", tmp_path, postgres)
    with open(shop.folder / "shop" / "tasks.py", "a") as file:
        file.write(MORE_TASKS)
    (shop.folder / "enqueue.py").write_text(f"import django\ndjango.setup()\n{ENQUEUE}")
    with LogManager(shop.folder / "data") as manager, contextlib.ExitStack() as running:
        log = manager.open_log("tasks.default")
        for command in RELAY, TASKS:
            running.enter_context(shop.start(command))
        with shop.start("python enqueue.py", stdout=subprocess.PIPE, text=True) as client:
            assert client.communicate()[0].splitlines() == [
                "FAILED ZeroDivisionError",
                "SUCCESSFUL 5.0 True",
                "[['ada', 'ada'], 1]",
                "2",
                "READY",
                "rolled back",
            ]
        assert len(list(log.read())) == 5
