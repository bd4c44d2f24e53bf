"""An order that cannot be billed is put aside, and handed back once it can."""

import logging

from kvlog import JsonCodec, LogManager, ReadMarker, dead_letter_log

logging.getLogger("kvlog").setLevel(logging.CRITICAL)  # each failure is logged with its traceback
prices = {"tea": 350}


def bill(message):
    print("billed", prices[message.value["item"]])


with LogManager("./data") as manager:
    orders = manager.open_log("orders", codec=JsonCodec())
    billing = ReadMarker.from_identifier_or_start("billing")
    subscription = orders.register_reader(billing, bill, max_attempts=3)
    orders.add_many([{"item": "cake"}, {"item": "tea"}])
    subscription.wait_until_caught_up(timeout=30)

    for letter in manager.open_log(dead_letter_log("orders", "billing")).read():
        print("dead:", letter.content, letter.headers["kvlog.error"])

    prices["cake"] = 420
    print("handed back:", orders.redrive("billing"))
    subscription.wait_until_caught_up(timeout=30)
