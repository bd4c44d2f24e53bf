"""The back end behind `nats://`: logs in NATS JetStream, as docs/internals/nats.md specifies.

Below `store`, `log`, `cursor` and `markers`, everything runs on the store's one event loop.
"""
