import time

from kvlog_store.clock import Deadline


def wait_for(condition, timeout=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = Deadline(timeout)
    while not (value := condition()):
        assert not deadline.passed(), f"still waiting after {timeout} s"
        time.sleep(0.005)
    return value
