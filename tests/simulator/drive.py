"""What a drive may hold after a power cut, given the file operations so far. No I/O.

Nothing is certain until it is synced. Each 512-byte sector then holds any one of the contents it
had since, each file has any one of its sizes, and each change to a folder has landed or not, all
independently. A sync of a file says nothing about its name, nor one of a folder about its files.
As on macOS, a sync passes by what was stored into a mapping, unless `msync` came in between.

An image is a dict from names to bytes or to further dicts. Events name files by inode number.
"""

from typing import NamedTuple

SECTOR = 512
PAGE = 4096


class Found(NamedTuple):
    """A file, or with no content a folder, that is new or was on the drive from the start."""

    inode: int
    content: bytes | None


class Wrote(NamedTuple):
    inode: int
    offset: int
    data: bytes


class Stored(NamedTuple):
    """A write through a mapping."""

    inode: int
    offset: int
    data: bytes


class Msynced(NamedTuple):
    inode: int


class Resized(NamedTuple):
    inode: int
    size: int


class Named(NamedTuple):
    """One atomic change to a folder. A name that goes has None."""

    inode: int
    entries: dict


class Synced(NamedTuple):
    inode: int


class SyncFailed(NamedTuple):
    """The dirty pages stay in the cache, marked clean. No later sync writes them."""

    inode: int


EVENTS = (Found, Wrote, Stored, Msynced, Resized, Named, Synced, SyncFailed)


class _File:
    def __init__(self, content):
        self.cache = bytearray(content)
        self.safe = bytearray(content)
        self.sizes = [len(content)]
        self.versions = {}  # for each sector, the contents it has had since it was safe
        self.dirty_pages = set()
        self.stored_pages = set()

    def msync(self):
        self.dirty_pages |= self.stored_pages
        self.stored_pages.clear()

    def write(self, offset, data, mapped=False):
        end = offset + len(data)
        if end > len(self.cache):
            self.resize(end)
        pages = self.stored_pages if mapped else self.dirty_pages
        pages.update(range(offset // PAGE, -(-end // PAGE)))
        if self.cache[offset:end] == data:
            return
        first = offset - offset % SECTOR
        before = self.cache[first : end + SECTOR]
        self.cache[offset:end] = data
        for start in range(first, end, SECTOR):
            sector = self.cache[start : start + SECTOR]
            if sector != before[start - first : start - first + SECTOR]:
                self.versions.setdefault(start, []).append(bytes(sector).ljust(SECTOR, b"\0"))

    def resize(self, size):
        if size < len(self.cache):
            self.write(size, bytes(len(self.cache) - size))
        self.cache = self.cache[:size].ljust(size, b"\0")
        self.sizes.append(size)

    def sync(self):
        size = len(self.cache)
        self.safe = self.safe[:size].ljust(size, b"\0")
        self.sizes = [size]
        for start in list(self.versions):
            if start // PAGE in self.dirty_pages or start >= size:
                self.safe[start : start + SECTOR] = self.cache[start : start + SECTOR]
                del self.versions[start]
        self.dirty_pages.clear()

    def image(self, luck):
        size = self.sizes[luck.pick("size", len(self.sizes) - 1)]
        content = self.safe[:size].ljust(size, b"\0")
        for start, versions in sorted(self.versions.items()):
            if start < size and (landed := luck.pick((self, start // PAGE), len(versions))):
                content[start : start + SECTOR] = versions[landed - 1]
        return bytes(content[:size])


class _Folder:
    def __init__(self):
        self.safe = {}
        self.changes = []

    def sync(self):
        for change in self.changes:
            self.safe.update(change)
        self.changes = []

    def image(self, luck):
        entries = dict(self.safe)
        for change in self.changes:
            if luck.pick("name", 1, is_last=change is self.changes[-1]):
                entries.update(change)
        return {name: node.image(luck) for name, node in entries.items() if node}


class Drive:
    def __init__(self):
        self._nodes = {}
        self._root = None

    def apply(self, event):
        match event:
            case Found(inode, content):
                self._nodes[inode] = _Folder() if content is None else _File(content)
                self._root = self._root or self._nodes[inode]
            case Wrote(inode, offset, data):
                self._nodes[inode].write(offset, data)
            case Stored(inode, offset, data):
                self._nodes[inode].write(offset, data, mapped=True)
            case Msynced(inode):
                self._nodes[inode].msync()
            case Resized(inode, size):
                self._nodes[inode].resize(size)
            case Named(inode, entries):
                change = {name: child and self._nodes[child] for name, child in entries.items()}
                self._nodes[inode].changes.append(change)
            case Synced(inode):
                self._nodes[inode].sync()
            case SyncFailed(inode):
                self._nodes[inode].dirty_pages.clear()

    def image(self, luck):
        return self._root.image(luck)


class Luck:
    """Decides what has landed in one image. Fair coins alone would rarely build the images that
    hurt most, in which all but one thing has landed, or all the names and none of the data."""

    STYLES = ("none", "all", "coins", "most", "pages", "few", "names", "data", "last name")

    def __init__(self, style, chance):
        self._style = style
        self._chance = chance
        self._pages = {}

    def pick(self, what, newest, *, is_last=True):
        """Which version of a name, a size or a sector of a page has landed: 0 to `newest`."""
        if not newest:
            return 0
        any_version = self._chance.randint(0, newest)
        match self._style:
            case "none":
                return 0
            case "all":
                return newest
            case "coins":
                return any_version
            case "most":
                return newest if self._chance.random() < 0.8 else any_version
            case "few":
                return 0 if self._chance.random() < 0.7 else any_version
            case "names":
                return newest if what == "name" else 0
            case "last name":
                return newest * is_last
            case "data":
                return any_version if what == "name" else newest
        if what in ("name", "size"):
            return newest
        return newest * self._pages.setdefault(what, self._chance.randint(0, 1))
