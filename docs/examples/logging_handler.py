"""Sends a program's log records to a log, and finds the errors among them.

Afterwards, try: kvlog read ./data app --json-values | jq '.value | select(.level == "ERROR")'
"""

import datetime
import logging

from kvlog import JsonCodec, LogManager
from kvlog.logging import Handler

with LogManager("./data") as manager:
    log = manager.open_log(
        "app",
        codec=JsonCodec(),  # only for reading the records below
        ttl=datetime.timedelta(days=7),
        max_bytes=500_000_000,
        when_full="drop_oldest",
        compression="zstd",
    )
    handler = Handler(log)
    logging.basicConfig(level=logging.INFO, handlers=[handler])

    logger = logging.getLogger("shop")
    for order, amount in enumerate(["12.50", "twelve", "8"]):
        try:
            logger.info("charged %.2f", float(amount), extra={"order": order})
        except ValueError:
            logger.exception("could not charge", extra={"order": order})

    handler.flush()  # only because this program reads its own records at once
    errors = [message.value for message in log.read() if message.value["level"] == "ERROR"]
    for record in errors:
        print(record["time"], record["message"], record["extra"])
        print(record["exception"])
    assert errors[-1]["extra"] == {"order": 1}
    assert handler.dropped == 0
