"""Adds jobs for the recipes' worker.py, whether or not it is running."""

from kvlog import JsonCodec, LogManager

with LogManager("./data") as manager:
    jobs = manager.open_log("jobs", codec=JsonCodec(), delete_when_read=True)
    jobs.add({"task": "report"}, key="ada")
    jobs.add({"task": "mail"}, key="ada")
    jobs.add({"task": "fax"}, key="grace")
    jobs.add({"task": "mail"}, key="grace")
    jobs.add({"task": "mail"}, key="edsger")
    jobs.flush()
