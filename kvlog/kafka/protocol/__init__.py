"""Kafka's wire protocol, as pure functions with no I/O."""
