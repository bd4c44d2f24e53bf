"""Uploads a log to a server that sometimes fails: python uploader.py URL

Each request has 100 messages, or what came in 2 seconds. The marker moves only after the server
has taken them, so none is lost. A request can be repeated: the server can tell by the identities.
"""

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


def main(url):
    with LogManager("./data") as manager:
        log = manager.open_log("readings", create=False, codec=JsonCodec())
        with log.consumer(ReadMarker.from_identifier_or_start("uploader")) as consumer:
            while True:
                if messages := consumer.poll(max_messages=100, min_messages=100, timeout=2):
                    upload(url, messages)
                    consumer.commit()


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else print(__doc__)
