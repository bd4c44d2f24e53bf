"""A codec of your own: JSON, compressed."""

import dataclasses
import zlib

from kvlog import JsonCodec, LogManager


@dataclasses.dataclass
class Page:
    url: str
    text: str


class CompressedPages:
    json = JsonCodec(Page)

    def encode(self, value: Page) -> bytes:
        return zlib.compress(self.json.encode(value))

    def decode(self, content: bytes) -> Page:
        return self.json.decode(zlib.decompress(content))


with LogManager("./data") as manager:
    pages = manager.open_log("pages", codec=CompressedPages())
    pages.add(Page("/about", "tea " * 1000))
    for message in pages.read():
        print(
            message.value.url,
            len(message.value.text),
            "characters in",
            len(message.content),
            "bytes",
        )
