"""A real PostgreSQL on a free loopback port."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from tests.support.waiting import wait_for

NO_SERVER = "PostgreSQL's initdb was not found; install the package 'postgresql'"


def find_programs():
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, port):
        self.url = f"postgresql://kvlog@127.0.0.1:{port}/postgres"

    def answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
        return False

    def new_url(self):
        """A URL whose tables go to a new schema, which is much quicker to make than a database."""
        schema = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"


@contextlib.contextmanager
def running_postgres():
    programs = find_programs()
    if programs is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_SERVER)
    # Not under pytest's folder, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="kvlog-postgres-") as folder:
        how = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        options = ["--username=kvlog", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([programs / "initdb", *options, "data"], check=True, **how)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        options += ["-c", "dynamic_shared_memory_type=mmap"]  # a kill leaves nothing in /dev/shm
        with subprocess.Popen([programs / "postgres", *options], **how) as process:
            try:
                server = Postgres(port)
                wait_for(lambda: process.poll() is not None or server.answers())
                assert process.poll() is None, "PostgreSQL did not start"
                yield server
            finally:
                process.send_signal(signal.SIGINT)


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server
