"""The server beside a log that has no shape yet."""

import pytest

from kvlog import ConfigError, LogManager
from kvlog.kafka import Broker
from kvlog.kafka.protocol import apis


def test_a_topic_keeps_the_shape_that_clients_were_told(folder, connect):
    with LogManager(folder) as manager, Broker(folder) as broker:
        manager.open_log("log")
        [topic] = connect(broker).ask(apis.METADATA, 4, topics=[{"name": "log"}]).topics
        assert len(topic.partitions) == 1
        with pytest.raises(ConfigError, match="shape is fixed"):
            manager.open_log("log", partitions=4)
