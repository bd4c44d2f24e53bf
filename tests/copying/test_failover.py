"""The pipeline of docs/recipes.md with its follower, on real processes, through every mishap."""

import collections
import contextlib
import datetime
import os
import random
import shutil
import subprocess
import sys
import time

import pytest

from kvlog import JsonCodec, LogManager, LogNotFoundError
from tests.copying.verbs import status
from tests.support.link import Link
from tests.support.manual import recipes, save_files
from tests.support.processes import process_group, running
from tests.support.waiting import wait_for

KILLS, CUTS = 20, 5
LOOK_SECONDS = 0.05
ORDERS = """
with LogManager(sys.argv[1]) as manager:
    log = manager.open_log("orders", partitions=4, codec=JsonCodec())
    for number in range(10**9):
        log.add({"number": number, "quantity": 1, "unit_cents": number}, str(number % 50))
        time.sleep(0.005)
"""


def messages(location, name):
    with LogManager(location, read_only=True) as manager:
        return list(manager.open_log(name, codec=JsonCodec()).read())


def by_lane(found):
    lanes = collections.defaultdict(list)
    for message in found:
        lanes[message.lane].append(message)
    return lanes


@pytest.mark.long
@pytest.mark.timeout(400)  # it starts over twenty interpreters, one after another
def test_a_pipeline_fails_over_exactly(tmp_path, nats_location):
    save_files(recipes()["A pipeline"], tmp_path)
    source, chance = tmp_path / "data", random.Random(21)
    pipeline = [sys.executable, "pipeline.py"]
    subprocess.run(pipeline, cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)

    def copied():
        time.sleep(LOOK_SECONDS)
        with contextlib.suppress(LogNotFoundError):
            return sum(standby.open_log("orders").cursor("end").offsets)
        return 0

    def wait_for_more():
        before = copied()
        wait_for(lambda: follower.poll() is not None or copied() > before)
        assert follower.poll() is None

    def lag():
        time.sleep(LOOK_SECONDS)
        logs = (status(source, name) for name in ("orders", "invoices"))
        holds = [each for log in logs for each in log.markers.values() if "kvlog" in each.name]
        return max(each.oldest_unread_age or 0 for each in holds)

    standby = LogManager(nats_location, read_only=True)
    with standby, Link(nats_location) as link, contextlib.ExitStack() as machine:

        def start_follower():
            command = [sys.executable, "-m", "kvlog", "copy", source, link.url, "--follow"]
            return machine.enter_context(process_group(command, stdout=subprocess.DEVNULL))

        machine.enter_context(running(ORDERS, source))
        machine.enter_context(process_group([*pipeline, "--follow"], cwd=tmp_path))
        link.mend()
        follower = start_follower()
        for mishap in chance.sample(["kill"] * KILLS + ["cut"] * CUTS, KILLS + CUTS):
            wait_for_more()
            time.sleep(chance.uniform(0, 0.2))  # so that it comes at any step
            if mishap == "kill":
                follower.kill()
                follower.wait()
                follower = start_follower()
            else:
                link.cut()
                wait_for(lambda: lag() > 0.5)
                link.mend()
        wait_for_more()
        wait_for(lambda: "invoicing" in status(nats_location, "orders").markers)
        last_second = wait_for(
            lambda: (now := datetime.datetime.now(datetime.UTC)) and lag() < 1 and now
        )
        last_second -= datetime.timedelta(seconds=1)
    truth = {name: messages(source, name) for name in ("orders", "invoices")}
    shutil.rmtree(source)

    for name, whole in truth.items():
        held = by_lane(messages(nats_location, name))
        for lane, wanted in by_lane(whole).items():
            assert held[lane] == wanted[: len(held[lane])]
            assert all(each.timestamp > last_second for each in wanted[len(held[lane]) :])
    assert status(nats_location, "orders").markers["invoicing"].lanes[0].handled
    with LogManager(nats_location) as manager:
        late = {"number": -1, "quantity": 1, "unit_cents": 1}
        manager.open_log("orders", codec=JsonCodec()).add(late, "late").result()
    environment = {**os.environ, "LOCATION": nats_location}
    subprocess.run(pipeline, cwd=tmp_path, env=environment, check=True, stdout=subprocess.DEVNULL)
    orders = {each.value["number"] for each in messages(nats_location, "orders")}
    invoices = collections.Counter(m.value["order"] for m in messages(nats_location, "invoices"))
    lost = {each.value["number"] for each in truth["orders"]} - orders
    assert set(invoices.values()) == {1}
    assert orders <= invoices.keys() <= orders | lost
