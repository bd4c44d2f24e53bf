"""A pytest plugin. Name it in `conftest.py`: `pytest_plugins = ["kvlog.kafka.testing"]`."""

from collections.abc import Iterator

import pytest

from kvlog.kafka.broker import Broker

__all__ = ["kafka_broker"]


@pytest.fixture
def kafka_broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Broker]:
    """A Kafka broker for this test alone, on an empty folder and a free port."""
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker
