"""Posts a log to a server in batches, however long that is down: python uploader.py URL"""

import contextlib
import http.client
import json
import sys
import time
import urllib.request

from kvlog import JsonCodec, LogManager, ReadMarker


def upload(url, messages):
    records = [{"id": f"{m.sender_id}/{m.id}", "value": m.value} for m in messages]
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(records).encode(), headers)
    pause = 0.05
    while True:
        try:
            return urllib.request.urlopen(request, timeout=10).close()
        except (OSError, http.client.HTTPException) as error:
            print(f"trying again in {pause} s: {error}", file=sys.stderr)
            time.sleep(pause)
            pause = min(2 * pause, 30)


with contextlib.suppress(KeyboardInterrupt), LogManager("./data") as manager:
    log = manager.open_log("readings", create=False, codec=JsonCodec())
    with log.consumer(ReadMarker.from_identifier_or_start("uploader")) as consumer:
        while True:
            if messages := consumer.poll(max_messages=100, min_messages=100, timeout=2):
                upload(sys.argv[1], messages)
                consumer.commit()
                print("uploaded", len(messages))
