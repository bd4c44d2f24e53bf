"""A server for uploader.py that refuses every second request, and recognises repeats."""

import http.server
import itertools
import json

statuses, readings = itertools.cycle([204, 503]), {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        records = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (status := next(statuses)) == 204:
            readings.update((record["id"], record["value"]) for record in records)
            print("holding", len(readings), "readings")
        self.send_response(status)
        self.end_headers()


http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
