"""A job queue: jobs run side by side, wait out an outage, and are set aside if they cannot work."""

import threading
import time

from kvlog import JsonCodec, LogManager, ReadMarker, Retry, dead_letter_log

mail_server_is_up = threading.Event()
done = []


def run_job(message):
    """Runs on several threads at once, but never twice at once for one customer."""
    job = message.value
    if job["task"] == "report":
        time.sleep(1)  # only this customer's later jobs wait for it
    elif job["task"] == "mail":
        if not mail_server_is_up.is_set():
            raise Retry(after=0.2)
    else:
        raise ValueError(f"no such task: {job['task']}")
    done.append(f"{job['task']} for {message.key.decode()}")


with LogManager("./data") as manager:
    jobs = manager.open_log("jobs", codec=JsonCodec(), delete_when_read=True)
    worker = jobs.register_reader(
        ReadMarker.from_identifier_or_start("workers"),
        run_job,
        order="key",
        concurrency=8,
        max_attempts=8,
        backoff=(0.01, 0.1),  # in production, more like (1, 60)
    )

    # Any process can add jobs. The key says which of them must keep their order.
    jobs.add({"task": "report"}, key="ada")
    jobs.add({"task": "mail"}, key="ada")
    jobs.add({"task": "fax"}, key="grace")
    for customer in ("grace", "edsger", "barbara"):
        jobs.add({"task": "mail"}, key=customer)
    threading.Timer(0.3, mail_server_is_up.set).start()

    worker.wait_until_caught_up(timeout=30)  # a real worker calls worker.wait()
    print(*done, sep="\n")

    for letter in manager.open_log(dead_letter_log("jobs", "workers")).read():
        print("gave up on", letter.content.decode(), "after", letter.headers["kvlog.error"])
