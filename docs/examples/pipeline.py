"""Makes one invoice for each order, from one log to another: python pipeline.py [--follow]

The marker moves only after the invoices are confirmed, so none is lost. After a crash some orders
come again. An invoice's idempotency key is its order's identity, so none is stored twice.
"""

import sys

from kvlog import JsonCodec, LogManager, ReadMarker


def invoice_for(order):
    return {"order": order["number"], "cents": order["quantity"] * order["unit_cents"]}


def run(orders, invoices, timeout):
    """Handle orders until none has come for `timeout` seconds."""
    with orders.consumer(ReadMarker.from_identifier_or_start("invoicing")) as consumer:
        while messages := consumer.poll(max_messages=100, timeout=timeout):
            for order in messages:
                identity = f"{order.sender_id}:{order.id}"
                invoices.add(invoice_for(order.value), order.key, idempotency_key=identity)
            invoices.flush()
            consumer.commit()


if __name__ == "__main__":
    with LogManager("./data") as manager:
        orders = manager.open_log("orders", partitions=4, codec=JsonCodec())
        invoices = manager.open_log("invoices", partitions=4, codec=JsonCodec())
        run(orders, invoices, timeout=None if "--follow" in sys.argv else 0)
        print(invoices.status().messages, "invoices")
