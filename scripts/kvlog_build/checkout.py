"""Makes an editable install import compiled modules, and never stale ones.

The extensions lie outside the source tree, each named by a hash of its sources. A process chooses
them all at its first import of kvlog, and builds those that are missing.
"""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from kvlog_build import modules


def build_paths() -> dict[str, str]:
    default = os.path.join(modules.PROJECT, ".tools", "compiled")
    return modules.build_paths(modules.cache_folder() or default)


def extensions() -> dict[str, str]:
    """The path of each compiled module: all of them, or none."""
    wanted = modules.wanted()
    if wanted is False:
        return {}
    paths = build_paths()
    if not all(map(os.path.exists, paths.values())):
        from kvlog_build import compiler

        if reason := compiler.obstacle():
            if wanted:
                raise compiler.BuildError(f"KVLOG_COMPILE is 1, but {reason}")
            return {}
        compiler.build(paths)
    return paths


class Finder:
    def __init__(self) -> None:
        self._extensions: dict[str, str] | None = None

    def find_spec(self, name: str, path: list[str] | None, target: object = None) -> object:
        if not path or name.partition(".")[0] not in modules.ROOTS:
            return None
        ours = os.path.dirname(modules.path_of(name, ".py"))
        if path[0] != ours and os.path.realpath(path[0]) != os.path.realpath(ours):
            return None  # another copy of kvlog comes first on the path
        if self._extensions is None:
            self._extensions = extensions()
        if (extension := self._extensions.get(name)) is None:
            return None
        spec = ModuleSpec(name, ExtensionFileLoader(name, extension), origin=extension)
        spec.has_location = True
        return spec


def install() -> None:
    """The editable install's .pth file calls this, in some Pythons twice."""
    if not any(isinstance(finder, Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, Finder())
