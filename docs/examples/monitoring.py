"""A marker that is behind, as the status shows it and as Prometheus scrapes it."""

import http.client

import prometheus_client

from kvlog import LogManager, ReadMarker
from kvlog.prometheus import Collector

with LogManager("./data") as manager:
    log = manager.open_log("orders", partitions=2)
    log.add_many([b"order 1", b"order 2"])
    log.drain(ReadMarker.from_identifier_or_start("billing"), lambda message: None)
    log.add(b"order 3").result()

    status = log.status()
    for marker in status.markers.values():
        print(f"{marker.name} has {marker.lag} of {status.messages} messages to read")

# An exporter is these two lines, with a fixed port, in a program that keeps running.
prometheus_client.REGISTRY.register(Collector("./data"))
server, _ = prometheus_client.start_http_server(port=0, addr="127.0.0.1")

scraper = http.client.HTTPConnection("127.0.0.1", server.server_port)
scraper.request("GET", "/metrics")
for line in scraper.getresponse().read().decode().splitlines():
    if line.startswith("kvlog_"):
        print(line)
server.shutdown()
