"""Each host: what it needs, and which tests run there."""

import attrs


@attrs.frozen(kw_only=True)
class Host:
    tests: list[str]
    """Files, below tests/."""
    python: str | None = None
    """A version, with "t" for a free-threaded build. By default the running one."""
    packages: list[str] = attrs.Factory(list)
    nats: str = "oldest"
    floors: bool = False
    """Whether kvlog's dependencies are the oldest that it allows."""


_PROCESSES = [
    "hosts/test_forks.py",
    "hosts/test_loops.py",
    "hosts/test_signals.py",
    "keys/test_compression.py",
    "keys/test_processes.py",
    "kvlog/test_forks.py",
    "kvlog/test_processes.py",
    "soak/test_soak.py",
]
_SERVER = ["hosts/test_nats.py"]

HOSTS = {
    "gunicorn": Host(packages=["gunicorn", "gevent"], tests=["hosts/test_gunicorn.py"]),
    "uwsgi": Host(packages=["uwsgi"], tests=["hosts/test_uwsgi.py"]),
    "uvicorn": Host(packages=["uvicorn"], tests=["hosts/test_uvicorn.py"]),
    "celery": Host(packages=["celery"], tests=["hosts/test_celery.py"]),
    "gevent": Host(packages=["gevent"], tests=["hosts/test_gevent.py"]),
    **{
        f"python{version}": Host(python=version, tests=_PROCESSES)
        for version in ["3.11", "3.12", "3.13", "3.14", "3.14t"]
    },
    "frameworks": Host(  # the versions that Python 3.11 and the extra dev do not get
        python="3.14",
        packages=[
            "aiosqlite",
            "asyncpg",
            "django>=6",
            "fastapi",
            "httpx",
            "psycopg[binary]",
            "psycopg2-binary",
            "sqlalchemy[asyncio]<2.1",
            "uvicorn",
        ],
        tests=[
            "kvlog/test_django.py",
            "kvlog/test_outbox.py",
            "kvlog/test_outbox_sqlalchemy.py",
            "test_frameworks.py",
        ],
    ),
    "nats-oldest": Host(tests=_SERVER),
    "nats-newest": Host(nats="newest", tests=_SERVER),
    "full-disks": Host(tests=["hosts/test_full_disks.py"]),
    "mounts": Host(tests=["hosts/test_mounts.py"]),
    "floors": Host(
        floors=True,
        packages=[
            "aiokafka",
            "confluent-kafka",
            "kafka-python[crc32c,lz4,snappy,zstd]",
            "mypy",
            "polars",
            "trustme",
        ],
        tests=[
            "cli",
            "kafka/test_produce.py",
            "kafka/test_security.py",
            "kvlog/test_codecs.py",
            "kvlog/test_prometheus.py",
            "store/test_contract.py",
        ],
    ),
}
