"""A fuzzer's input as edits of a sound file, since a shifted page would be refused at once."""

import struct

from kvlog_store.format.pages import PAGE_BYTES

_EDIT = struct.Struct("<BBHB")  # page, part of the page, offset, and how many bytes follow
_MOST_EDITS = 6
_CUT = 255


def edited(original, script):
    """Two of three edits go near an end of a page, where its heads and slots are."""
    data = bytearray(original)
    for _ in range(_MOST_EDITS):
        if len(script) < _EDIT.size or not data:
            break
        page, part, offset, size = _EDIT.unpack_from(script)
        offset = (offset % 96, PAGE_BYTES - 1 - offset % 32, offset % PAGE_BYTES)[part % 3]
        at = (page * PAGE_BYTES + offset) % len(data)
        noise, script = script[_EDIT.size :][: 1 + size % 8], script[_EDIT.size + 1 + size % 8 :]
        if size == _CUT:
            del data[at:]
        else:
            data[at : at + len(noise)] = noise[: len(data) - at]
    return bytes(data)


def scripts():
    """Seeds for a target whose first byte chooses a sample, and whose others are edits."""
    edit = [_EDIT.pack(page, part, 3, 0) + b"\1" for page in (0, 1, 2) for part in (0, 1)]
    return [bytes([choice]) + each for choice in range(4) for each in (b"", *edit)]
