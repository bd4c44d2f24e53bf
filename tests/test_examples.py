"""The recipes and examples keep their promises under kills, races and failing servers."""

import collections
import contextlib
import http.server
import itertools
import json
import os
import random
import sqlite3
import subprocess
import sys
import threading
import time

import httpx
import pytest

from kvlog import JsonCodec
from tests.support.manual import DOCS, recipes, save_files
from tests.support.nats_cluster import free_ports
from tests.support.processes import running, start_together
from tests.support.servers import host, wait_until_listening
from tests.support.waiting import wait_for

PROJECTION = DOCS / "examples" / "projection.py"


@pytest.fixture
def location(folder):
    """The examples' "./data"."""
    return str(folder)


@pytest.fixture(autouse=True)
def _programs(tmp_path):
    for recipe in recipes().values():
        save_files(recipe, tmp_path)


@contextlib.contextmanager
def in_background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    yield
    thread.join()


def events(client, last_id, count, **params):
    """The ids and values of one connection's first events."""
    with client.stream(
        "GET", "/events", params=params, headers={"Last-Event-ID": last_id}
    ) as reply:
        assert reply.status_code == 200
        lines = (line.partition(": ")[2] for line in reply.iter_lines() if line)
        return [(next(lines), json.loads(json.loads(next(lines)))) for _ in range(count)]


def test_a_client_that_keeps_reconnecting_gets_each_event_once(manager, tmp_path):
    log = manager.open_log("news", partitions=4, codec=JsonCodec())
    choices, got, last_id = random.Random(0), [], ""

    def publish():
        for number in range(300):
            future = log.add(number, key=f"topic-{number % 10}")
            if number % 7 == 0:  # the messages of one commit share their timestamp
                future.result()
                time.sleep(0.01)

    [port] = free_ports(1)
    options = f"--port {port} --workers 2 --no-access-log --timeout-worker-healthcheck 60".split()
    with (
        host("uvicorn", "stream:app", *options, cwd=tmp_path) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        wait_until_listening(server, port)
        assert 'new EventSource("/events")' in client.get("/").text
        for wrong in ("nonsense", str(manager.open_log("other", partitions=4).cursor("end"))):
            assert client.get("/events", headers={"Last-Event-ID": wrong}).status_code == 400
        with in_background(publish):
            while len(got) < 300:
                received = events(client, last_id, min(choices.randint(1, 15), 300 - len(got)))
                last_id = received[-1][0]
                got += [value for _, value in received]
        log.add("last").result()
        assert events(client, last_id, 1)[0][1] == "last"
        first = events(client, "", 10, key="topic-3")
        resumed = events(client, first[-1][0], 20, key="topic-3")
        assert [value for _, value in first + resumed] == list(range(3, 300, 10))
    assert sorted(got) == list(range(300))
    assert len({message.lane for message in log.read()}) == 4
    for topic in range(10):
        assert [number for number in got if number % 10 == topic] == list(range(topic, 300, 10))


class FlakyServer(http.server.HTTPServer):
    """Refuses a request, takes one but hangs up without a reply, takes one, and so on."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FlakyHandler)
        self.moods = itertools.cycle(["refuse", "hang up", "accept"])
        self.taken, self.accepted = {}, []


class FlakyHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        records = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (mood := next(self.server.moods)) == "refuse":
            self.send_error(503)
            return
        self.server.taken |= {record["id"]: record["value"] for record in records}
        if mood == "accept":
            self.server.accepted.append(len(records))
            self.send_response(204)
            self.end_headers()


@contextlib.contextmanager
def uploader(server, folder):
    command = [sys.executable, "uploader.py", f"http://127.0.0.1:{server.server_port}"]
    with subprocess.Popen(command, cwd=folder, env={**os.environ, "no_proxy": "*"}) as process:
        try:
            yield
        finally:
            process.kill()


def test_the_uploader_sends_100_messages_or_2_seconds_worth(manager, tmp_path):
    log = manager.open_log("readings", partitions=4, codec=JsonCodec())
    log.add_many(range(250)).result()

    def wait_until_uploaded():
        wait_for(lambda: (marker := log.status().markers.get("uploader")) and not marker.lag)

    with FlakyServer() as server, in_background(server.serve_forever):
        with uploader(server, tmp_path):
            wait_until_uploaded()
        assert server.accepted == [100, 100, 50]

        log.add_many(range(250, 350)).result()
        refusals = iter(["refuse"] * 2)
        server.moods = itertools.chain(refusals, itertools.repeat("refuse"))
        with uploader(server, tmp_path):  # killed with these 100 in hand
            wait_for(lambda: not refusals.__length_hint__())

        server.moods = itertools.repeat("accept")
        with uploader(server, tmp_path):
            wait_until_uploaded()
            started = time.monotonic()
            for number in range(350, 380):
                log.add(number).result()
            wait_until_uploaded()
            periods = (time.monotonic() - started) / 2
        server.shutdown()
    assert server.accepted[3] == 100
    assert len(server.accepted[4:]) <= periods + 1  # not a request for each message
    assert sorted(server.taken.values()) == list(range(380))


@contextlib.contextmanager
def killable(example, folder):
    """Gives a context manager that runs `example --follow`, and ends it with SIGKILL."""
    # Each run is forked from one new interpreter, which saves 50 imports.
    code = """
        import runpy, sqlite3
        os.chdir(sys.argv[1])
        for _ in sys.stdin:
            if (pid := os.fork()) == 0:
                signal.alarm(100)
                sys.argv.append("--follow")
                runpy.run_path(sys.argv[2], run_name="__main__")
            input()
            os.kill(pid, signal.SIGKILL)
            print(os.waitpid(pid, 0)[1], flush=True)
    """

    @contextlib.contextmanager
    def run_and_kill():
        print("start", file=parent.stdin, flush=True)
        try:
            yield
        finally:
            print("kill", file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "9\n"

    with running(code, folder, example) as parent:
        yield run_and_kill


def output_of(example, folder, *arguments):
    command = [sys.executable, example, *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).splitlines()


def test_the_projection_is_exact_after_50_sigkills(manager, tmp_path):
    log = manager.open_log("payments", partitions=4, codec=JsonCodec())
    choices, expected = random.Random(0), collections.Counter()

    def pay():
        for account in (f"account-{number}" for number in range(10)):
            payments = choices.choices(range(1, 10_000), k=500)
            log.add_many(payments, key=account)
            expected[account] += sum(payments)
        log.flush()

    def run_to_the_end():
        lines = output_of(PROJECTION, tmp_path)
        return {account: int(cents) for account, cents in map(str.split, lines)}

    path = tmp_path / "balances.db"
    pay()
    assert run_to_the_end() == expected
    with (
        contextlib.closing(sqlite3.connect(path)) as database,
        killable(PROJECTION, tmp_path) as run_and_kill,
    ):

        def query(sql):
            return database.execute(sql).fetchall()

        first_cursor = query("SELECT cursor FROM cursors")
        for _ in range(50):
            pay()  # several transactions' worth, so that the kill finds it at work
            before = path.stat().st_mtime_ns
            with run_and_kill():
                wait_for(lambda before=before: path.stat().st_mtime_ns != before)
                time.sleep(choices.uniform(0, 0.01))
        assert query("SELECT cursor FROM cursors") != first_cursor
        assert run_to_the_end() == expected
        tables = [name for [name] in query("SELECT name FROM sqlite_master WHERE type = 'table'")]
        sizes = {name: len(query(f"SELECT * FROM {name}")) for name in tables}
    assert sizes == {"balances": 10, "cursors": 1}


def test_the_pipeline_has_no_duplicate_and_no_loss_after_50_sigkills(manager, tmp_path):
    orders = manager.open_log("orders", partitions=4, codec=JsonCodec())
    invoices = manager.open_log("invoices", partitions=4, codec=JsonCodec())
    choices, expected = random.Random(0), collections.defaultdict(list)
    ordered = handled = kills = kills_before_commit = 0

    def invoiced():
        return sum(invoices.cursor("end").offsets)

    with killable("pipeline.py", tmp_path) as run_and_kill:
        while kills < 50:
            while ordered < handled + 2000:
                key, quantity = b"customer-%d" % choices.randrange(20), choices.randint(1, 9)
                orders.add({"number": ordered, "quantity": quantity, "unit_cents": 250}, key)
                expected[key].append({"order": ordered, "cents": quantity * 250})
                ordered += 1
            orders.flush()
            before = invoiced()
            with run_and_kill():
                wait_for(lambda before=before: invoiced() > before)
                time.sleep(choices.uniform(0, 0.005))
            handled = ordered - orders.status().markers["invoicing"].lag
            kills += handled < ordered  # one that found it idle does not count
            kills_before_commit += invoiced() > handled

    assert output_of("pipeline.py", tmp_path) == [f"{ordered} invoices"]
    stored = collections.defaultdict(list)
    for invoice in invoices.read():
        stored[invoice.key].append(invoice.value)
    assert stored == expected
    assert kills_before_commit >= 5  # these are the ones that could leave duplicates


def test_four_processes_cannot_overdraw_an_account_at_the_bank(manager, tmp_path):
    code = """
        import runpy
        with LogManager(sys.argv[1]) as manager:
            bank = runpy.run_path(sys.argv[2])["Bank"](manager)
            input("ready\\n")
            print(sum(bank.change("customer-7", -10) for _ in range(60)))
    """
    assert output_of("bank.py", tmp_path, "customer-7", "1505")[-1] == "balance 1505"
    with contextlib.ExitStack() as stack:
        arguments = tmp_path / "data", tmp_path / "bank.py"
        tellers = [stack.enter_context(running(code, *arguments)) for _ in range(4)]
        start_together(tellers)
        accepted = [int(teller.communicate()[0]) for teller in tellers]
    assert sum(accepted) == 150

    events = list(manager.open_log("accounts", codec=JsonCodec()).read())
    assert [event.value["cents"] for event in events] == [1505] + [-10] * 150
    turns = [sender for sender, _ in itertools.groupby(event.sender_id for event in events)]
    assert len(turns) > len(set(turns))  # they did run at the same time
    snapshots = [each.value for each in manager.open_log("snapshots", codec=JsonCodec()).read()]
    assert {each["cents"] + 10 * each["events"] for each in snapshots} == {1515}
    assert output_of("bank.py", tmp_path, "customer-7") == ["balance 5"]


def test_no_file_of_the_bank_has_an_erased_customer(manager, tmp_path, folder):
    def logs_with(text):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).parts[0] for path in files if text in path.read_bytes()}

    # The two customers share a lane, and each has snapshots.
    output_of("bank.py", tmp_path, "customer-7", *["1000003"] * 45)
    output_of("bank.py", tmp_path, "customer-14", *["5"] * 45)
    assert len({event.lane for event in manager.open_log("accounts").read()}) == 1
    assert logs_with(b"customer-7") == {"accounts.kvlog", "snapshots.kvlog"}
    traces = [b"customer-7", b"1000003", b"40000120"]  # the key, a deposit and a snapshot's balance
    assert all(map(logs_with, traces))

    erased = output_of("bank.py", tmp_path, "customer-7", "erase")
    assert erased == ["erased 45 events", "balance 0"]
    assert list(filter(logs_with, traces)) == []
    assert output_of("bank.py", tmp_path, "customer-14", "-25") == ["-25 accepted", "balance 200"]
