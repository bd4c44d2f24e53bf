"""Three workers share a log's lanes. One is killed, and the others finish its work."""

import multiprocessing
import time

from kvlog import LogManager, ReadMarker

RESIZERS = ReadMarker.from_identifier_or_start("resizers")


def work():
    with LogManager("./data") as manager:
        log = manager.open_log("photos", create=False)
        log.register_reader(RESIZERS, lambda message: time.sleep(0.002)).wait()


def wait_for(log, owners):
    while True:
        marker = log.status().markers.get("resizers")
        if marker and len(marker.owners) == owners and marker.lag == 0:
            print(f"{owners} workers own the lanes, and nothing is unread")
            return
        time.sleep(0.05)


if __name__ == "__main__":
    with LogManager("./data") as manager:
        log = manager.open_log("photos", partitions=6)
        workers = [multiprocessing.Process(target=work, daemon=True) for _ in range(3)]
        for worker in workers:
            worker.start()
        wait_for(log, owners=3)

        for number in range(600):
            log.add(b"resize", key=f"photo-{number}")
        log.flush()
        workers[0].kill()
        wait_for(log, owners=2)
