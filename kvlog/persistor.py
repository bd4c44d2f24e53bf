"""Storing a message inside a transaction of the caller's own."""

from collections.abc import Mapping
from typing import Protocol


class ExternalPersistor(Protocol):
    """What `Log.add(..., persistor=...)` hands a message to, in place of the log."""

    def stage(
        self, log: str, content: bytes, key: bytes | None, headers: Mapping[str, str]
    ) -> tuple[str, int]:
        """Keep the message for the log of that name, and return its (sender_id, id).

        It is called in the thread that called `add`, and its exception passes through `add`.
        """
