"""Has kafka-python's tests start `kvlog serve` wherever they would start a Kafka broker."""

import os
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import trustme

import kvlog
from kvlog.kafka.users import set_password
from tests.kafka.server import ServerProcess


def pytest_load_initial_conftests():
    """The distribution lacks `test.service`, which would run the broker's process."""
    sys.modules["test.service"] = types.SimpleNamespace(
        ExternalService=lambda *_: mock.Mock(), SpawnedService=None
    )
    from test.integration.fixtures import KafkaFixture

    def instance(_broker_id, transport="PLAINTEXT", sasl_mechanism=None, partitions=4, **_):
        folder = Path(tempfile.mkdtemp(dir=os.environ["KAFKA_ROOT"]))
        arguments = ["--partitions", partitions]
        if sasl_mechanism:
            set_password(folder / "users", KafkaFixture.broker_user, KafkaFixture.broker_password)
            arguments += ["--users", folder / "users"]
        if sasl_mechanism == "PLAIN":  # kvlog offers it over TLS only
            transport = "SASL_SSL"
        if "SSL" in transport:
            authority, pem = trustme.CA(), folder / "server.pem"
            authority.cert_pem.write_to_path(folder / "ca-cert")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
            arguments += ["--tls-cert", pem]
        server = ServerProcess(folder / "data", *arguments)
        host, port = server.address.split(":")
        options = {"transport": transport, "sasl_mechanism": sasl_mechanism, "external": True}
        fixture = KafkaFixture(host, int(port), 0, partitions=partitions, **options)
        fixture.ssl_dir, fixture.start, fixture.close = str(folder), bool, server.stop
        fixture.get_topic_names = kvlog.LogManager(folder / "data", read_only=True).log_names
        return fixture

    KafkaFixture.instance = instance
