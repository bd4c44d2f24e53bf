"""The whole service of docs/recipes.md, on real processes, with parts of it killed."""

import collections
import contextlib
import os
import random
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvlog import JsonCodec, LogManager
from tests.support.manual import recipes, save_files
from tests.support.processes import process_group
from tests.support.waiting import wait_for


class Shop:
    def __init__(self, home, stack):
        self.home, self._stack = home, stack
        self.accepted = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{self._port}", trust_env=False, timeout=30)
        )

    def _start(self, *module):
        env = {**os.environ, "SHOP_HOME": str(self.home), "PYTHONPATH": str(self.home)}
        env.pop("SHOP_LOCATION", None)
        command = [sys.executable, "-m", *module]
        return self._stack.enter_context(process_group(command, env=env, stdout=subprocess.DEVNULL))

    def start_service(self):
        where = ["--host", "127.0.0.1", "--port", str(self._port)]
        process = self._start("uvicorn", "api:app", "--workers=2", "--no-access-log", *where)
        wait_for(self.status, timeout=60)
        return process

    def start_billing(self):
        process = self._start("billing")
        wait_for(lambda: any(f"-{process.pid}-" in owner for owner in self.owners()), timeout=60)
        return process

    def owners(self):
        with LogManager(self.home / "logs") as manager:
            markers = manager.open_log("orders", partitions=8).status().markers
        return markers["billing"].owners if markers else ()

    def status(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/status").json()

    def order_until(self, stop, seed):
        rng = random.Random(seed)
        while not stop.wait(0.01):
            order = {"customer": f"c{rng.randrange(20)}", "cents": rng.randrange(1, 10_000)}
            with contextlib.suppress(httpx.TransportError):
                answer = self.client.post("/orders", json=order).raise_for_status().json()
                self.accepted.append(((answer["sender_id"], answer["id"]), order))

    def take_more_orders(self):
        goal = len(self.accepted) + 60
        wait_for(lambda: len(self.accepted) >= goal, timeout=60)

    def wait_until_billed(self):
        wait_for(lambda: (status := self.status()) and status["unbilled"] == 0, timeout=60)

    def balances(self):
        with contextlib.closing(sqlite3.connect(self.home / "billing.db", timeout=30)) as db:
            return dict(db.execute("SELECT * FROM balances"))


@pytest.fixture
def shop(tmp_path):
    save_files(recipes()["A whole service"], tmp_path)
    with contextlib.ExitStack() as stack:
        yield Shop(tmp_path, stack)


def test_each_order_is_billed_once_whatever_is_killed(shop):
    workers = [shop.start_billing(), shop.start_billing()]
    service = shop.start_service()
    assert shop.client.post("/orders", json={"customer": "c", "cents": -1}).status_code == 422
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        customers = [pool.submit(shop.order_until, stop, seed) for seed in range(3)]
        try:
            for _ in range(2):
                shop.take_more_orders()
                workers.pop(0).kill()
                serving = wait_for(shop.status)["process"]
                assert os.getpgid(serving) == service.pid
                os.kill(serving, signal.SIGKILL)
                shop.take_more_orders()
                workers.append(shop.start_billing())
            shop.take_more_orders()
        finally:
            stop.set()
        for customer in customers:
            customer.result()
    shop.wait_until_billed()
    for worker in workers:
        worker.terminate()
    assert [worker.wait(60) for worker in workers] == [0, 0]

    with LogManager(shop.home / "logs") as manager:
        log = manager.open_log("orders", codec=JsonCodec())
        stored = {(message.sender_id, message.id): message.value for message in log.read()}
        log.reset_marker("billing", "start")
    assert [stored.get(identity) for identity, _ in shop.accepted] == [o for _, o in shop.accepted]
    owed = collections.Counter()
    for order in stored.values():
        owed[order["customer"]] += order["cents"]
    assert shop.balances() == owed

    # The kills may have repeated nothing, so repeat everything.
    assert wait_for(shop.status)["unbilled"] == len(stored)
    shop.start_billing()
    shop.wait_until_billed()
    assert shop.balances() == owed
    service.terminate()
    service.wait(60)
