"""Runs Cython and the C compiler. A change to this file rebuilds every module."""

import concurrent.futures
import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from kvlog_build import modules

_DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # annotations are for mypy; only a .pxd gives C types
    "auto_pickle": False,
    "binding": True,  # functions keep their signatures
    "boundscheck": True,
    "nonecheck": True,
    "overflowcheck": True,
}
_C_FLAGS = ["-O2", "-g0", "-DNDEBUG", "-fPIC", "-fwrapv", "-fno-strict-aliasing"]
_KEPT_SECONDS = 24 * 3600


class BuildError(Exception):
    """Cython or the C compiler refused a module."""


def obstacle() -> str | None:
    """Why nothing can be compiled here, if that is so."""
    if sys.implementation.name != "cpython":
        return "this is not CPython"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "compiled attributes need the GIL, and this Python is free-threaded"
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.c")
        probe.write_text("#include <Python.h>\n")
        try:
            _compile_c(probe, probe.with_suffix(".so"))
        except BuildError:
            return "there is no C compiler, or Python's headers are missing"
    return None


def build(paths: dict[str, str]) -> None:
    """Make those of `modules.build_paths` that are missing. Other processes wait for that."""
    [cache] = {Path(path).parent for path in paths.values()}
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = [module for module, path in paths.items() if not os.path.exists(path)]
        missing.sort(key=lambda module: -os.path.getsize(modules.path_of(module, ".py")))
        with (
            tempfile.TemporaryDirectory(dir=cache) as work,
            concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            built = {module: pool.submit(_compile, module, Path(work)) for module in missing}
            concurrent.futures.wait(built.values())
            now = modules.build_paths(str(cache))
            for module, future in built.items():
                if future.exception() is None and now.get(module) == paths[module]:
                    future.result().replace(paths[module])
            for future in built.values():
                future.result()
        if now != paths:
            raise BuildError("the sources changed while they were being compiled; try again")
        _remove_old(cache, paths)


def _compile(module: str, work: Path) -> Path:
    source, extension = work / f"{module}.c", work / f"{module}.so"
    root = modules.ROOTS[module.partition(".")[0]]
    command = [sys.executable, "-P", "-m", "cython", "--module-name", module, "-o", str(source)]
    command += [f"-X{name}={value}" for name, value in _DIRECTIVES.items()]
    command += [f"-I{folder}" for folder in modules.ROOTS.values()]
    _run([*command, os.path.relpath(modules.path_of(module, ".py"), root)], cwd=root)
    _compile_c(source, extension)
    return extension


def _compile_c(source: Path, extension: Path) -> None:
    usual = shlex.split(sysconfig.get_config_var("CC") or "cc")
    command = _words_of("CC") or (usual if shutil.which(usual[0]) else ["cc"])
    command += [*_C_FLAGS, *_words_of("ARCHFLAGS"), *_words_of("CFLAGS")]
    command += [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]
    macos = sys.platform == "darwin"
    command += ["-bundle", "-undefined", "dynamic_lookup"] if macos else ["-shared"]
    _run([*command, str(source), *_words_of("LDFLAGS"), "-o", str(extension)])


def _words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def _run(command: list[str], cwd: str | None = None) -> None:
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    except OSError as error:
        raise BuildError(f"{command[0]}: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")


def _remove_old(cache: Path, current: dict[str, str]) -> None:
    """Recent builds stay: a running process may yet import one, and an edit may be undone."""
    for path in set(cache.glob(f"kvlog*{modules.SUFFIX}")) - set(map(Path, current.values())):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()
