"""Celery tasks with a module-level log. The broker is a folder."""

import os
from pathlib import Path

import celery

import kvlog

WORK = Path(os.environ["WORK"])
app = celery.Celery(broker="filesystem://")
app.conf.broker_transport_options = {
    "data_folder_in": WORK / "queue",
    "data_folder_out": WORK / "queue",
    "control_folder": WORK / "control",
    "polling_interval": 0.05,
}
app.conf.worker_prefetch_multiplier = 0
OPTIONS = {} if os.environ.get("DEFAULT_OPTIONS") else {"send_delay": 600}
log = kvlog.LogManager(os.environ["LOCATION"]).open_log("log", partitions=2, **OPTIONS)


@app.task(name="add")
def add(verb, content):
    future = log.add(content.encode(), key=content)
    reply = str(os.getpid())
    if verb == "wait":
        reply += f" {future.result().sender_id} {future.result().id}"
    (WORK / "replies" / content).write_text(reply)
