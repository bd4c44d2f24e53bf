"""The back end behind `nats://`: logs in NATS JetStream. docs/cluster.md gives the mapping.

Below `store`, `log`, `cursor` and `markers`, everything runs on the store's one event loop.
"""
