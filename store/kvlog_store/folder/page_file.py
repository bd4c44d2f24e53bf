"""Writes a whole page file at once, as a repair and a rewrite do."""

import os
from collections.abc import Iterable, Iterator

from kvlog_store.folder import layout
from kvlog_store.format import fragments, metadata
from kvlog_store.format.frames import Frame
from kvlog_store.format.metadata import Header, State, Watermark
from kvlog_store.format.pages import EMPTY_PAGE, page_offset
from kvlog_store.fs import disk, permissions

_WRITE_BYTES = 1024 * 1024


def write_sealed(
    path: str, header: Header, frames: Iterable[Frame], merged: Iterable[str] = ()
) -> Watermark:
    """Create and sync it. Its name is safe only once its folder is synced.

    It is as private as the file of its number, or as the most private of those `merged` into it.
    """
    page, watermark = bytearray(EMPTY_PAGE), header.start
    replaced = layout.page_file(os.path.dirname(path), header.number)
    like = min([replaced, *merged], key=permissions.openness)
    with disk.opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, like) as fd:
        for batch in _batches(frames):
            at = page_offset(watermark.page)
            data, watermark = fragments.pack(page, watermark, batch)
            disk.write_all(fd, data, at)
        state = State(watermark, watermark, generation=0, sealed=True)
        disk.write_all(fd, metadata.encode_metadata_page(header, state) + page, 0)
        disk.sync(fd, "whole file")
    return watermark


def _batches(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    batch: list[Frame] = []
    size = 0
    for frame in frames:
        batch.append(frame)
        size += frame.weight
        if size >= _WRITE_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
