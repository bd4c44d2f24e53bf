"""A WSGI application with a module-level log."""

import os
import signal
import sys

import kvlog

# With so long a delay, a message that nobody waits for is only stored by its worker's exit.
OPTIONS = {} if os.environ.get("DEFAULT_OPTIONS") else {"send_delay": 600}
manager = kvlog.LogManager(os.environ["LOCATION"])
log = manager.open_log("log", partitions=2, **OPTIONS)
if os.environ.get("ADD_AT_IMPORT"):
    log.add(b"import: confirmed in %d" % os.getpid()).result()
    log.add(b"import: buffered in %d" % os.getpid())
THREADS_AT_IMPORT = len(sys._current_frames())


def application(environ, start_response):
    _, verb, content = environ["PATH_INFO"].split("/")
    reply = str(os.getpid())
    if verb == "wait":
        message = log.add(content.encode(), key=content).result()
        reply += f" {message.sender_id} {message.id}"
    elif verb == "forget":
        log.add(content.encode(), key=content)
    elif verb == "hang-up":  # during the worker's exit, which stores the later log's buffer first
        log.add(content.encode(), key=content)
        first = manager.open_log("opened-later", **OPTIONS).add(b"")
        first.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGHUP))
    elif verb == "threads":
        reply = str(THREADS_AT_IMPORT)
    start_response("200 OK", [("Content-Length", str(len(reply)))])
    return [reply.encode()]
