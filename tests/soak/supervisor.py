"""One round of the soak: start the actors, signal them at random, stop them and read the rest."""

import collections
import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import kvlog
from tests.soak.actors import ACTORS, actor_of
from tests.soak.checks import faults
from tests.soak.ledger import Ledger, read_ledger
from tests.soak.user import EXPIRING_KEYS, GROUP, JOBS, KEYED, KEYS, LOGS, PATIENCE, User
from tests.support.forks import FORKS
from tests.support.logs import named

_LONGEST_PAUSE = 0.5
_MAIN = "import sys, tests.soak.actors; tests.soak.actors.main(*sys.argv[1:])"


class Slot:
    """The process that plays an actor now. It is replaced when it ends."""

    def __init__(self, name, actor, seed, launch, record):
        self.name = name
        self._actor = actor
        self._random = random.Random(f"{seed} {name}")
        self._launch = launch
        self._record = record
        self._start()

    def _start(self):
        self._process = self._launch(self.name, self._random.getrandbits(32))
        self._sent = None
        self._due = None  # until its signal handlers are set

    @property
    def ready(self):
        if self._due is None and select.select([self._process.stdout], [], [], 0)[0]:
            self._wait(2 * self._actor.interval)
        return self._due is not None

    def _wait(self, longest):
        self._due = time.monotonic() + self._random.uniform(0, longest)

    def _send(self, name):
        self._sent = name
        self._process.send_signal(signal.Signals[name])

    def step(self):
        if self._process.poll() is not None:
            self.reap()
            self._start()
        elif not self.ready or time.monotonic() < self._due:
            return
        elif self._sent == "SIGSTOP":
            self._send("SIGCONT")
            self._wait(2 * self._actor.interval)
        elif self._sent in (None, "SIGCONT"):
            self._send(self._random.choice(self._actor.signals))
            self._record("did", what=f"signals: {self._sent}")
            self._wait(_LONGEST_PAUSE)

    def resume(self):
        if self._sent == "SIGSTOP":
            self._send("SIGCONT")

    def ask_to_stop(self):
        if not self.ready:
            self._send("SIGKILL")
        elif self._sent != "SIGKILL":
            self._send("SIGCONT")
            self._send("SIGTERM")

    def reap(self):
        try:
            self._process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            self._send("SIGALRM")
            self._process.wait()
        self._process.stdout.close()
        # A signal can also come as the interpreter ends, when its handlers are gone.
        allowed = [0, -signal.SIGTERM] if self._sent else []
        if self._sent == "SIGKILL":
            allowed.append(-signal.SIGKILL)
        if (status := self._process.returncode) not in allowed:
            why = "was stuck" if self._sent == "SIGALRM" else f"ended with status {status}"
            self._record("failed", why=f"{self.name}, process {self._process.pid}, {why}")

    def kill(self):
        self._process.kill()
        self._process.wait()


def run_round(folder, location, seed, seconds, actors=ACTORS, needed=()):
    """The counts of what happened, and the faults that each check found.

    The round goes on beyond `seconds` while one of the `needed` counts is 0.
    """
    path = folder / "ledger"
    with contextlib.closing(Ledger(path)) as ledger:
        user = User(location, ledger, "supervisor", seed)
        actors = {n: each for n, each in actors.items() if user.in_folder or not each.needs_folder}
        with user.manager:
            for log in map(user.open, LOGS):
                user.create_marker(log, GROUP)
            for marker, (name, _) in JOBS.items():
                user.create_marker(user.open(name), marker)
        with user.reporting():
            _play(folder, location, seed, seconds, actors, ledger, needed)
        ledger.record("over")
        user = User(location, ledger, "supervisor", seed)
        with user.reporting(), user.manager:
            for log in map(user.open, LOGS):
                for marker in log.marker_names():
                    user.catch_up(log, marker)
            for log in map(user.open, ["kept", *KEYED]):
                user.create_marker(log, "latecomer")
            for key in KEYS:
                user.get(user.open("compacted"), key)
            for key in EXPIRING_KEYS:
                user.get(user.open("expiring"), key)
            user.read_key(user.open("conditional"), "counter")
        if user.in_folder:
            for finding in kvlog.verify(location).damage:
                ledger.record("failed", why=f"verify found {finding}")
    entries = read_ledger(path)
    return _counts(entries), faults(entries)


def _counts(entries):
    counts = collections.Counter(entry.what for entry in entries["did"])
    counts["messages confirmed"] = sum(len(entry.names) for entry in entries["confirmed"])
    counts["messages safe on return"] = sum(len(entry.names) for entry in entries["returned"])
    counts["messages delivered"] = sum(len(e.rows) for e in entries["seen"] if e.marker)
    counts["messages scheduled"] = sum(len(entry.names) for entry in entries["scheduled"])
    counts["retries put off to a time"] = len(entries["put_off"])
    return counts


def _play(folder, location, seed, seconds, actors, ledger, needed):
    # Every actor and forked child inherits the pipe, so it ends when the last of them has.
    all_gone, inherited = os.pipe()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, all_gone)
        holder = cleanup.enter_context(open(inherited, "wb"))
        errors = cleanup.enter_context(open(folder / "stderr", "ab"))

        def launch(name, seed):
            arguments = [location, folder / "ledger", name, str(seed)]
            return subprocess.Popen(
                [sys.executable, "-c", FORKS[actor_of(name).forks] + _MAIN, *arguments],
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                stderr=errors,
                pass_fds=[inherited],
                process_group=0,  # out of reach of the terminal's Ctrl-C
            )

        slots = []
        for name, actor in actors.items():
            for number in range(actor.processes):
                slots.append(Slot(f"{name}#{number}", actor, seed, launch, ledger.record))
                cleanup.callback(slots[-1].kill)
        while not all(slot.ready for slot in slots):
            time.sleep(0.01)
        for stretch in [seconds, *[1] * PATIENCE]:
            end = time.monotonic() + stretch
            while time.monotonic() < end:
                for slot in slots:
                    slot.step()
                time.sleep(0.005)
            if not needed or all(map(_counts(read_ledger(folder / "ledger")).get, needed)):
                break

        for slot in slots:
            slot.resume()  # a stopped process may hold the lock that joining needs
        # A producer may be waiting for room, and the group's members may all have been killed.
        with _reading(location, ledger):
            for slot in slots:
                slot.ask_to_stop()
            for slot in slots:
                slot.reap()
            holder.close()
            if not select.select([all_gone], [], [], 2 * PATIENCE)[0]:
                ledger.record("failed", why="a forked child never ended")


@contextlib.contextmanager
def _reading(location, ledger):
    user = User(location, ledger, "supervisor", 0)
    log = user.open("blocking")
    log.register_reader(named(GROUP), user.reader(log, GROUP))
    try:
        yield
    finally:
        with user.reporting():
            user.close()
