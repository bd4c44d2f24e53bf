"""Keeps the files that a repair replaces, in `damaged/N/` in the log's folder."""

import itertools
import os

from kvlog_store.folder.layout import ORIGINAL_SUFFIX, ORIGINALS
from kvlog_store.fs import disk


class Originals:
    def __init__(self, log_folder: str) -> None:
        self._log_folder = log_folder
        self.path: str | None = None
        """This repair's folder, once it has something to keep."""

    def keep(self, path: str) -> bool:
        """Give a file a second name, which takes no space. False if there is no such file."""
        if not disk.exists(path):
            return False
        place = self._place_for(path)
        disk.link(path, place)
        disk.sync_folder(os.path.dirname(place), "original")
        return True

    def replace(self, path: str, data: bytes) -> None:
        self.keep(path)
        disk.replace_file(path, data, "repaired file")

    def move(self, path: str) -> None:
        self.keep(path)
        disk.unlink(path)
        disk.sync_folder(os.path.dirname(path), "moved original")

    def _place_for(self, path: str) -> str:
        if self.path is None:
            folders = (
                os.path.join(self._log_folder, ORIGINALS, str(n)) for n in itertools.count(1)
            )
            self.path = next(folder for folder in folders if not disk.exists(folder))
        place = os.path.join(self.path, os.path.relpath(path, self._log_folder) + ORIGINAL_SUFFIX)
        disk.make_folders(os.path.dirname(place), "originals' folder")
        return place
