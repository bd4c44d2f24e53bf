"""Which modules are compiled, and the name of each one's build.

Every process in a checkout imports this, so it uses only what an interpreter has loaded already.
"""

import os
import sys
from _imp import extension_suffixes, source_hash

_HERE = os.path.dirname(os.path.abspath(__file__))
PROJECT = os.path.dirname(os.path.dirname(_HERE))
ROOTS = {
    "kvlog": PROJECT,
    "kvlog_readers": os.path.join(PROJECT, "readers"),
    "kvlog_store": os.path.join(PROJECT, "store"),
}
SUFFIX = extension_suffixes()[0]


def wanted() -> bool | None:
    """What KVLOG_COMPILE says. Without it, kvlog is compiled wherever it can be."""
    value = os.environ.get("KVLOG_COMPILE", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"KVLOG_COMPILE is 0 or 1, not {value!r}")
    return value == "1" if value else None


def cache_folder() -> str | None:
    folder = os.environ.get("KVLOG_BUILD_CACHE")
    return os.path.abspath(folder) if folder else None


def path_of(module: str, suffix: str) -> str:
    return os.path.join(ROOTS[module.partition(".")[0]], *module.split(".")) + suffix


def compiled_modules() -> list[str]:
    """Those that have a .pxd beside them."""
    found = []
    for package, root in ROOTS.items():
        for folder, folders, names in os.walk(os.path.join(root, package)):
            folders[:] = [name for name in folders if name != "__pycache__"]
            prefix = folder[len(root) + 1 :].replace(os.sep, ".")
            found += [f"{prefix}.{name[:-4]}" for name in names if name.endswith(".pxd")]
    return sorted(found)


def build_paths(cache: str) -> dict[str, str]:
    """Where each module's extension belongs. The name changes with all that it is built from."""
    declarations = {module: _read(path_of(module, ".pxd")) for module in compiled_modules()}
    cimports = {
        module: [other for other in declarations if _cimports(text, other)]
        for module, text in declarations.items()
    }
    flags = [os.environ.get(name) for name in ("CC", "CFLAGS", "LDFLAGS", "ARCHFLAGS")]
    shared = repr((sys.version, flags)).encode() + _read(os.path.join(_HERE, "compiler.py"))
    paths = {}
    for module in declarations:
        needed = [module]
        for each in needed:
            needed += [other for other in cimports[each] if other not in needed]
        sources = [shared, _read(path_of(module, ".py")), *map(declarations.get, needed)]
        digest = source_hash(0, b"\0".join(sources)).hex()
        paths[module] = os.path.join(cache, f"{module}-{digest}{SUFFIX}")
    return paths


def _cimports(declarations: bytes, module: str) -> bool:
    """It may err towards yes, which costs only a rebuild."""
    package, _, name = module.encode().rpartition(b".")
    return package in declarations and name in declarations


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
