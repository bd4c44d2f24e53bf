"""Has msgspec analyse a class at import, instead of in the first call that decodes it.

The analysis runs Python code for each `Annotated` or `Literal` field, and msgspec discards whatever
that code raises. In a call, it would swallow a KeyboardInterrupt.
"""

from typing import TypeVar

import msgspec

_T = TypeVar("_T")


def analysed(kind: type[_T]) -> type[_T]:
    msgspec.msgpack.Decoder(kind)  # the result is cached on the class, for `convert` and JSON too
    return kind
