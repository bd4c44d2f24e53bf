"""A lane's list of the files that have holes. No message rests on it."""

import msgspec

from kvlog_store.records import NONE_PURGED, Purged, SparseSpan


class SparseFile(msgspec.Struct, frozen=True, array_like=True):
    number: int
    start: int
    end: int
    holes: int
    freed_bytes: int
    """By how much it is smaller than the next file's header says."""


class Holes(msgspec.Struct, frozen=True, array_like=True):
    rewrite_id: int = 0
    """Random, and new after each rewrite."""
    files: tuple[SparseFile, ...] = ()
    """Oldest first. Retention leaves its files here until the next change."""
    pending: int | None = None
    """The file that is being replaced, and that may already stand for those before it too."""
    purged: Purged = NONE_PURGED
    rewrites: int = 0

    def of(self, number: int) -> SparseFile | None:
        return next((file for file in self.files if file.number == number), None)

    def touches(self, number: int) -> bool:
        return number == self.pending or self.of(number) is not None

    def with_file(self, file: SparseFile, oldest: int) -> "Holes":
        others = (old for old in self.files if oldest <= old.number != file.number)
        files = sorted([*others, file], key=lambda each: each.number)
        return msgspec.structs.replace(self, files=tuple(files))

    def spans(self, oldest: int) -> tuple[SparseSpan, ...]:
        kept = (file for file in self.files if file.number >= oldest and file.holes)
        return tuple(SparseSpan(file.start, file.end, file.holes) for file in kept)

    def freed_bytes(self, oldest: int) -> int:
        return sum(file.freed_bytes for file in self.files if file.number >= oldest)


NO_HOLES = Holes()
