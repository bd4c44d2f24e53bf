"""A server that speaks Kafka's wire protocol over kvlog's logs."""

try:
    from kvlog.kafka.broker import Broker
except ModuleNotFoundError as error:
    raise ImportError("the Kafka server needs kvlog's extra 'kafka' installed") from error

__all__ = ["Broker"]
